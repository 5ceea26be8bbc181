"""Every record of a run, in a CSV file."""

from hookfit_csv.logger import CSV

__all__ = ["CSV"]
