"""Learning-rate schedules and a learning-rate finder for hookfit."""

from hookfit_schedulers.finder import LRCurve, find_lr
from hookfit_schedulers.log_rates import LogRates
from hookfit_schedulers.plateau import Plateau
from hookfit_schedulers.schedule import Schedule
from hookfit_schedulers.shapes import OneCycle, WarmupCosine, WarmupStableDecay

__all__ = [
    "LRCurve",
    "LogRates",
    "OneCycle",
    "Plateau",
    "Schedule",
    "WarmupCosine",
    "WarmupStableDecay",
    "find_lr",
]
