"""What users call: `fit`, `evaluate` and `predict`."""
