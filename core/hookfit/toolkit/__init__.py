"""Helpers for plugin authors. Like the names in `hookfit` itself, these are public."""

from hookfit.compute.counting import count_samples
from hookfit.hooks.arguments import records_arguments
from hookfit.tensors.insides import data_parts, find_generators, find_inside
from hookfit.tensors.kernels import checked_indices, without_cudnn
from hookfit.tensors.modes import train_mode
from hookfit.tensors.rng import remember_rng
from hookfit.tensors.trees import map_children
from hookfit.tensors.weights import is_sharded, local, plain_name, uncompiled, whole
from hookfit.toolkit.command import run_command
from hookfit.toolkit.files import replace_file, unused_name
from hookfit.toolkit.locks import Claim, claim_path, is_claimed, try_lock
from hookfit.toolkit.plugins import check_listed_once
from hookfit.toolkit.runs import same_run
from hookfit.toolkit.sender import Sender
from hookfit.toolkit.stored_records import find_folders, read_records
from hookfit.toolkit.tracking.connection import TrackerConnection, TrackerNote, safe_key
from hookfit.toolkit.tracking.rows import TrackerRow
from hookfit.toolkit.tracking.tracker import Tracker
from hookfit.toolkit.trial import Trial
from hookfit.values.arguments import check_flag, check_number
from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import warn_inexact
from hookfit.values.plain import flatten

__all__ = [
    "Claim",
    "Sender",
    "Tracker",
    "TrackerConnection",
    "TrackerNote",
    "TrackerRow",
    "Trial",
    "check_flag",
    "check_listed_once",
    "check_number",
    "checked_indices",
    "claim_path",
    "count_samples",
    "data_parts",
    "find_folders",
    "find_generators",
    "find_inside",
    "flatten",
    "hide_secrets",
    "is_claimed",
    "is_sharded",
    "local",
    "map_children",
    "plain_name",
    "read_records",
    "records_arguments",
    "remember_rng",
    "replace_file",
    "run_command",
    "safe_key",
    "same_run",
    "train_mode",
    "try_lock",
    "uncompiled",
    "unused_name",
    "warn_inexact",
    "whole",
    "without_cudnn",
]
