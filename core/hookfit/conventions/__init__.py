"""How `fit`'s arguments are read: batches, losses, optimizers and metrics. None knows the Run."""
