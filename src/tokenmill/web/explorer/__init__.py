"""The explorer: pages on a store, which are rendered on the server and change nothing."""
