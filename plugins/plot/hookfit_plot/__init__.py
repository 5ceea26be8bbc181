"""Training curves for hookfit, as a picture that stays current."""

from hookfit_plot.history import plot_history
from hookfit_plot.live import Plot

__all__ = ["Plot", "plot_history"]
