"""A small, exact training engine for PyTorch. Everything beyond the loop is a plugin.

The names below are the public API. So are those of `hookfit.toolkit`. Every other submodule is
private.
"""

from hookfit.engine.epoch import train_epoch
from hookfit.engine.lifecycle import finish
from hookfit.engine.snapshot import snapshot
from hookfit.engine.start import init
from hookfit.engine.step import train_step
from hookfit.entry.fit import fit
from hookfit.entry.inference import evaluate, predict
from hookfit.hooks import hookspecs
from hookfit.hooks.catalogue import InstalledPlugin, installed_plugins, plugin
from hookfit.hooks.dispatch import Hooks
from hookfit.hooks.hookspecs import hookimpl, hookspec
from hookfit.parts.accuracy import accuracy
from hookfit.parts.monitor import Monitor
from hookfit.parts.rng import preserve_rng
from hookfit.parts.trees import to_device
from hookfit.parts.weights import get_weights, set_weights
from hookfit.values.errors import (
    HookfitError,
    HookfitWarning,
    NonFiniteLossError,
    PluginError,
    ResumeError,
    ResumeWarning,
    SkipEpoch,
    SkipStep,
    UsageError,
)
from hookfit.values.output import Output
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.world import World

__version__ = "0.1.0"

__all__ = [
    "HookfitError",
    "HookfitWarning",
    "Hooks",
    "InstalledPlugin",
    "Monitor",
    "NonFiniteLossError",
    "Output",
    "PluginError",
    "Record",
    "ResumeError",
    "ResumeWarning",
    "SkipEpoch",
    "SkipStep",
    "State",
    "UsageError",
    "World",
    "accuracy",
    "evaluate",
    "finish",
    "fit",
    "get_weights",
    "hookimpl",
    "hookspec",
    "hookspecs",
    "init",
    "installed_plugins",
    "plugin",
    "predict",
    "preserve_rng",
    "set_weights",
    "snapshot",
    "to_device",
    "train_epoch",
    "train_step",
]
