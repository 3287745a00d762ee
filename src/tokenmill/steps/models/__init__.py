"""Steps that ask a model, and the two kinds of model."""
