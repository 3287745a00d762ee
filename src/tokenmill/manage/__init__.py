"""Looks after published datasets: versions, leases, gc, verify, copy, export and find."""
