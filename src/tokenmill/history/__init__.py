"""A dataset's history: the log and its commit, leases, and the commands that work on them."""
