"""Reads and writes the published format, tokenmill-v1, which docs/format.md describes."""
