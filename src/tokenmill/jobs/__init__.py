"""Jobs, the receipts that cache their results, and the runner that reuses or runs them."""
