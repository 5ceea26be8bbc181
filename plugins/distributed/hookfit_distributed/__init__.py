"""DDP and FSDP for hookfit, with the same answer as one process."""

from hookfit_distributed.ddp import DDP
from hookfit_distributed.fsdp import FSDP

__all__ = ["DDP", "FSDP"]
