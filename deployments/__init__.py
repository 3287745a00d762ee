"""The deployments, and the demo that they build."""
