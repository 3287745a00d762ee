"""Prefect's side of a build: tasks, retries, executors and artifacts. The work is in the stages."""
