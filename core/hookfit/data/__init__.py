"""Batching, and the position in the training data. Nothing here knows the model."""
