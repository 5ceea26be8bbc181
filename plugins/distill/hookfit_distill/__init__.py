"""Knowledge distillation for hookfit, from classifiers to language models."""

from hookfit_distill.losses import distillation_loss, soft_loss
from hookfit_distill.plugin import Distill

__all__ = ["Distill", "distillation_loss", "soft_loss"]
