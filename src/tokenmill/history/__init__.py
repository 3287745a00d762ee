"""Keeps a dataset's history: its log of versions, the leases of its writers, and gc."""
