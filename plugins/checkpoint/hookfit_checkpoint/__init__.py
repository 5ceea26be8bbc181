"""Safetensors checkpoints for hookfit: stop anywhere, resume bit for bit."""

from hookfit_checkpoint.loading import load_weights
from hookfit_checkpoint.plugin import Checkpoint

__all__ = ["Checkpoint", "load_weights"]
