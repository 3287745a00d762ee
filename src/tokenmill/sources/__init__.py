"""A recipe's sources: their settings, the files that they stand for, and the documents in those."""
