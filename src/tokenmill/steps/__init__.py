"""All that measures, drops or edits documents. See `step.py` for the model."""
