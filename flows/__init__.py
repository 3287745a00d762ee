"""The flows. They only chain the stages' tasks together."""
