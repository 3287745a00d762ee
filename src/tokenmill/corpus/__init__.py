"""The corpus as one table: its batches, its blocks, and the cached jobs that make them."""
