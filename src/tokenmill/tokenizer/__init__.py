"""Loads and trains tokenizers, and encodes text with them."""
