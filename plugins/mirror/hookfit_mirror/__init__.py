"""A copy of a run's folder in object storage."""

from hookfit_mirror.errors import MirrorError
from hookfit_mirror.plugin import Mirror
from hookfit_mirror.restore import download

__all__ = ["Mirror", "MirrorError", "download"]
