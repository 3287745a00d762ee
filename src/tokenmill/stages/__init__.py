"""The eight stages of a build. Each module plans its jobs, defines them, and collects results."""
