"""Loads the code of a `python` step, and finds all that its results depend on."""
