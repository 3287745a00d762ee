"""Tokenizers: loading, training, and the engines that encode with them."""
