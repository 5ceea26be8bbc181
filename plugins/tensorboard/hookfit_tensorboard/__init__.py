"""Every record of a run, as curves in TensorBoard."""

from hookfit_tensorboard.logger import TensorBoard

__all__ = ["TensorBoard"]
