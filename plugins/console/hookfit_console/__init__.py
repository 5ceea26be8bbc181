"""Tables, log lines and loss summaries for hookfit."""

from hookfit_console.log import Log
from hookfit_console.loss_summary import LossSummary
from hookfit_console.table import Table

__all__ = ["Log", "LossSummary", "Table"]
