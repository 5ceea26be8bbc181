"""Safetensors checkpoints for hookfit: stop anywhere, resume bit for bit."""

from hookfit_checkpoint.plugin import Checkpoint
from hookfit_checkpoint.weights import load_weights

__all__ = ["Checkpoint", "load_weights"]
