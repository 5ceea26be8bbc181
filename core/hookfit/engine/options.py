"""The keyword arguments that `fit` and `init` share. `fit` documents them."""

import inspect
from collections.abc import Callable, Mapping
from typing import Literal, TypedDict, TypeVar

from hookfit.values.errors import did_you_mean
from hookfit.values.restore import Restore
from hookfit.values.state import State
from hookfit.values.types import (
    Data,
    DeviceLike,
    ForwardFunction,
    LossFunction,
    MetricsLike,
    OptimizerLike,
    PathLike,
    Plugins,
    PredictFunction,
    Tree,
    WeightFunction,
)

F = TypeVar("F", bound=Callable[..., object])


class Options(TypedDict, total=False):
    loss: LossFunction | None
    optimizer: OptimizerLike | None
    forward: ForwardFunction | None
    weight: WeightFunction | None
    val: Data | Mapping[str, Data] | float | None
    metrics: MetricsLike | None
    epochs: int | None
    steps: int | None
    batch_size: int | None
    accumulate: int
    val_every_steps: int | None
    log_every_steps: int | None
    plugins: Plugins
    run_dir: PathLike | None
    device: DeviceLike | None
    progress: bool
    check_finite: bool | Literal["gradients"]
    resume: State | Mapping[str, Tree] | None
    restore: Restore | None
    val_every_epochs: int
    val_batches: int | None
    val_metrics: MetricsLike | None
    val_predict: PredictFunction | None
    config: object


# Every other option is None by default.
_DEFAULTS = {
    "accumulate": 1,
    "log_every_steps": 50,
    "plugins": (),
    "progress": True,
    "check_finite": True,
    "val_every_epochs": 1,
}


def with_defaults(options: Options, caller: str) -> Options:
    """Every option, given or not. An unknown one is a TypeError, as for any function."""
    known = Options.__annotations__
    for name in options.keys() - known.keys():
        advice = did_you_mean(name, known)
        if name in ("lr", "learning_rate", "weight_decay"):
            advice = " Set it in the optimizer, and pass that as optimizer=."
        raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}.{advice}")
    return {name: options.get(name, _DEFAULTS.get(name)) for name in known}  # type: ignore[return-value]


def changed_options(options: Options) -> list[str]:
    """The names of the options that are not at their defaults."""
    return [name for name, value in options.items() if value is not _DEFAULTS.get(name)]


def takes_options(function: F) -> F:
    """Make `help` and `inspect.signature` list each option in place of `**options`."""
    signature = inspect.signature(function)
    *positional, _ = signature.parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, keyword, default=_DEFAULTS.get(name), annotation=annotation)
        for name, annotation in Options.__annotations__.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*positional, *options])
    return function
