"""The published format, tokenmill-v1, as docs/format.md describes it."""
