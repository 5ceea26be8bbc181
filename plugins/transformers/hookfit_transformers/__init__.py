"""Ends a hookfit run with a folder that `from_pretrained` loads."""

from hookfit_transformers.plugin import SavePretrained

__all__ = ["SavePretrained"]
