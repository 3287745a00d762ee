"""A published dataset: its format, which docs/format.md describes, its layout and its loader."""
