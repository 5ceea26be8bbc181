"""Mixed precision, compilation, fast batching and profiling for hookfit."""

from hookfit_speed.amp import AMP
from hookfit_speed.channels_last import ChannelsLast
from hookfit_speed.compile import Compile
from hookfit_speed.fast_batches import FastBatches
from hookfit_speed.prefetch import Prefetch
from hookfit_speed.profile import Profile

__all__ = ["AMP", "ChannelsLast", "Compile", "FastBatches", "Prefetch", "Profile"]
