"""A build: a module for each of the eight stages, and plan, preview and init, which share them."""
