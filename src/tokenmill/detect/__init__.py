"""Every guess about the input: which files are data, and how each of them is written."""
