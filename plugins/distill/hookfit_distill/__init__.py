"""Knowledge distillation for hookfit, from classifiers to language models."""

from hookfit_distill.adapter_off import AdapterOff
from hookfit_distill.losses import distillation_loss, soft_loss
from hookfit_distill.plugin import Distill
from hookfit_distill.stored import StoredLogits
from hookfit_distill.writing import write_logits

__all__ = [
    "AdapterOff",
    "Distill",
    "StoredLogits",
    "distillation_loss",
    "soft_loss",
    "write_logits",
]
