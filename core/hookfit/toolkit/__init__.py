"""Helpers for plugin authors. Like the names in `hookfit` itself, these are public."""

from hookfit.tensors.insides import data_parts, find_generators, find_inside
from hookfit.tensors.modes import train_mode
from hookfit.tensors.weights import plain_name, uncompiled
from hookfit.toolkit.files import replace_file, unused_name
from hookfit.toolkit.plugins import check_listed_once
from hookfit.toolkit.runs import same_run
from hookfit.values.arguments import check_flag, check_number

__all__ = [
    "check_flag",
    "check_listed_once",
    "check_number",
    "data_parts",
    "find_generators",
    "find_inside",
    "plain_name",
    "replace_file",
    "same_run",
    "train_mode",
    "uncompiled",
    "unused_name",
]
