"""The one table of the keyword arguments that `fit` and `init` share. `fit` documents them."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, cast, get_args

from hookfit.conventions.batching import CollateFunction
from hookfit.conventions.other_trainers import advice_for_argument
from hookfit.values.arguments import check_flag, check_number, check_state_methods
from hookfit.values.errors import UsageError, did_you_mean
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


class Option(NamedTuple):
    """What there is to know about an option, beside its type.

    Attributes:
        check: `check(name, value)` returns the value to use, or raises. The default is not checked.
        is_setting: Whether plugins find it in `state.settings`.
        needs_val: Whether it would be ignored without `val=`.
    """

    check: Callable[[str, Any], object] | None = None
    default: object = None
    is_setting: bool = False
    needs_val: bool = False


def _count(name: str, value: object) -> int:
    return check_number(name, value, whole=True, at_least=1)


def _optional_count(name: str, value: object, at_least: int = 1) -> int | None:
    if value is None:
        return None
    try:
        return check_number(name, value, whole=True, at_least=at_least)
    except UsageError as error:
        raise UsageError(f"{str(error).removesuffix('.')}, or None.") from None


_total = partial(_optional_count, at_least=0)


def _function(parameters: str, name: str, value: object) -> object:
    if isinstance(value, type):
        raise UsageError(f"{name}= is a class. Pass an instance: {name}={value.__name__}().")
    if not callable(value):
        raise UsageError(f"{name}={value!r} cannot be called. Pass a function {parameters}.")
    check_state_methods(f"{name}=", value, UsageError)
    return value


def _flag_or_gradients(name: str, value: object) -> bool | str:
    return "gradients" if value == "gradients" else check_flag(name, value)


def _restore(name: str, value: object) -> Restore:
    if not isinstance(value, Restore):
        raise UsageError(
            f"{name}= got a {type(value).__name__}. Pass a hookfit.Restore, such as "
            "Restore(weights_only=True). The snapshot itself goes in resume=."
        )
    return value


class Options(TypedDict, total=False):
    loss: Annotated[LossFunction | None, Option(partial(_function, "(prediction, target)"))]
    optimizer: Annotated[OptimizerLike | None, Option()]
    forward: Annotated[ForwardFunction | None, Option(partial(_function, "(model, batch)"))]
    weight: Annotated[WeightFunction | None, Option(partial(_function, "(batch)"))]
    val: Annotated[Data | Mapping[str, Data] | float | None, Option()]
    metrics: Annotated[MetricsLike | None, Option()]
    epochs: Annotated[int | None, Option(_total, is_setting=True)]
    steps: Annotated[int | None, Option(_total, is_setting=True)]
    batch_size: Annotated[int | None, Option(_optional_count, is_setting=True)]
    accumulate: Annotated[int, Option(_count, default=1, is_setting=True)]
    val_every_steps: Annotated[int | None, Option(_optional_count, is_setting=True, needs_val=True)]
    log_every_steps: Annotated[int | None, Option(_optional_count, default=50, is_setting=True)]
    plugins: Annotated[Plugins, Option(default=())]
    run_dir: Annotated[PathLike | None, Option()]
    device: Annotated[DeviceLike | None, Option()]
    progress: Annotated[bool, Option(check_flag, default=True)]
    check_finite: Annotated[
        bool | Literal["gradients"], Option(_flag_or_gradients, default=True, is_setting=True)
    ]
    resume: Annotated[State | Mapping[str, Tree] | None, Option()]
    restore: Annotated[Restore | None, Option(_restore)]
    val_every_epochs: Annotated[int, Option(_count, default=1, is_setting=True, needs_val=True)]
    val_batches: Annotated[int | None, Option(_optional_count, is_setting=True, needs_val=True)]
    val_metrics: Annotated[MetricsLike | Mapping[str, MetricsLike] | None, Option(needs_val=True)]
    val_predict: Annotated[
        PredictFunction | None, Option(partial(_function, "(model, batch)"), needs_val=True)
    ]
    config: Annotated[object, Option()]
    collate_fn: Annotated[CollateFunction | None, Option(partial(_function, "(samples)"))]
    val_first: Annotated[bool, Option(check_flag, default=False, needs_val=True)]


_TYPES = {name: get_args(row)[0] for name, row in Options.__annotations__.items()}
_TABLE: dict[str, Option] = {
    name: get_args(row)[1] for name, row in Options.__annotations__.items()
}


def read_options(given: Mapping[str, object], caller: str) -> Options:
    """Every option, checked or at its default. An unknown one is a TypeError, as in any call."""
    for name in given.keys() - _TABLE.keys():
        advice = advice_for_argument(name) or did_you_mean(name, _TABLE)
        raise TypeError(f"{caller}() got an unexpected keyword argument {name!r}.{advice}")
    options = {}
    for name, option in _TABLE.items():
        value = given.get(name, option.default)
        if option.check and value is not option.default:
            value = option.check(name, value)
        options[name] = value
    if options["loss"] is not None and options["forward"] is not None:
        raise UsageError(
            "loss= would be ignored, because forward= computes the loss. "
            "Call the loss inside forward, and leave loss= out."
        )
    if options["collate_fn"] is not None and options["batch_size"] is None:
        raise UsageError(
            "collate_fn= would be ignored without batch_size=. Pass both with a dataset or a list "
            "of samples, or give collate_fn to your own DataLoader."
        )
    return cast(Options, options)


def refuse_options_for_val(options: Options) -> None:
    """Call this if there is no validation data."""
    for name, value in options.items():
        if _TABLE[name].needs_val and value is not _TABLE[name].default:
            raise UsageError(f"{name}= would be ignored without val=. Pass both, or neither.")


def settings_among(options: Options) -> dict[str, object]:
    return {name: value for name, value in options.items() if _TABLE[name].is_setting}


def takes_options(function: F) -> F:
    """Make `help` and `inspect.signature` list each option in place of `**options`."""
    signature = inspect.signature(function)
    *positional, _ = signature.parameters.values()
    keyword = inspect.Parameter.KEYWORD_ONLY
    options = [
        inspect.Parameter(name, keyword, default=option.default, annotation=_TYPES[name])
        for name, option in _TABLE.items()
    ]
    vars(function)["__signature__"] = signature.replace(parameters=[*positional, *options])
    return function
