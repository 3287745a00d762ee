"""The stages of a build. Each plans its jobs and hands them to the `Build` to run or reuse."""
