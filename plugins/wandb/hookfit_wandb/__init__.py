"""A run's settings, records and best weights, in Weights & Biases."""

from hookfit_wandb.plugin import WandB

__all__ = ["WandB"]
