"""What a build needs around its stages: options, accounts, the commit, repair and the result."""
