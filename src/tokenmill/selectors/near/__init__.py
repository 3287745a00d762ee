"""Near-deduplication: MinHash finds candidates, which are verified and then settled in order."""
