"""The kernels of the quality rules. Steps import them late, since Numba is slow to load."""
