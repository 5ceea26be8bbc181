"""A scaffold, a conformance check and a command line for hookfit plugins."""

from hookfit_devkit.check.rules import check_plugin

__all__ = ["check_plugin"]
