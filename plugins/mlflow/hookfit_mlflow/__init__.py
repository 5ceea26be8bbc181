"""A run's settings, records and best weights, in MLflow."""

from hookfit_mlflow.plugin import MLflow

__all__ = ["MLflow"]
