"""The flows. They only wire stages and tasks together."""
