"""The place in the training data. Nothing here knows the model."""
