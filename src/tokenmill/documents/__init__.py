"""Documents in memory: batches of text, and the ledger of what was dropped."""
