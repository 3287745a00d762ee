"""Reads and writes the published formats, which docs/format.md describes."""
