"""Mixed precision, compilation, fast batching, saving memory and profiling for hookfit."""

from hookfit_speed.amp import AMP
from hookfit_speed.autotune import Autotune
from hookfit_speed.channels_last import ChannelsLast
from hookfit_speed.compile import Compile
from hookfit_speed.fast_batches import FastBatches
from hookfit_speed.fused import FusedOptimizer
from hookfit_speed.lazy_logits import LazyLogits
from hookfit_speed.micro_batch import MicroBatch
from hookfit_speed.prefetch import Prefetch
from hookfit_speed.process_settings import KeepMemory, MatmulPrecision, Threads
from hookfit_speed.profile import Profile
from hookfit_speed.recompute import Recompute
from hookfit_speed.trim_padding import TrimPadding

__all__ = [
    "AMP",
    "Autotune",
    "ChannelsLast",
    "Compile",
    "FastBatches",
    "FusedOptimizer",
    "KeepMemory",
    "LazyLogits",
    "MatmulPrecision",
    "MicroBatch",
    "Prefetch",
    "Profile",
    "Recompute",
    "Threads",
    "TrimPadding",
]
