"""Holds the checks that a build makes before it publishes, and that `verify` makes afterwards."""
