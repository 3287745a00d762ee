"""Prefect's side of a build: each stage's tasks and their fan-out, the runner, and artifacts."""
