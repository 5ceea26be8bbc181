"""The forward pass, batch weights, optimizers, and agreement between processes."""
