"""Storing convolution weights in the channels-last memory format."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit import Hooks, State, UsageError, hookimpl
from hookfit.toolkit import is_sharded

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}
# Parameters whose layout was changed, each with its shape and its old strides.
Changed = list[tuple[nn.Parameter, torch.Size, tuple[int, ...]]]


class ChannelsLast:
    """Keep 4-D and 5-D parameters channels-last. Convolutions then output that layout too.

    The model keeps the layout after `fit`, as does its optimizers' state. `evaluate` and `predict`
    leave it as they found it.

    Example:
        fit(cnn, data, plugins=[ChannelsLast()])
    """

    stateless = True

    def __init__(self) -> None:
        self._to_undo: dict[Hooks, Changed] = {}  # For each run that is using this plugin.

    # First, so that plugins that wrap or copy the model get the new layout.
    @hookimpl(tryfirst=True)
    def transform_model(self, state: State, model: nn.Module) -> None:
        # The change is undone at the end, unless on_fit_setup converts the optimizers' state too.
        # evaluate and predict see no optimizer, and one may hold state in the old layout.
        self._to_undo[state.hooks] = lay_out(model)
        state.add_cleanup(partial(self._undo, state.hooks))

    def _undo(self, run: Hooks) -> None:
        put_back(self._to_undo.pop(run, []))

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        for optimizer in state.optimizers:
            if isinstance(optimizer, torch.optim.LBFGS) and not all(
                parameter.is_contiguous() for parameter in optimizer.param_groups[0]["params"]
            ):
                raise UsageError(
                    "ChannelsLast cannot serve LBFGS, which needs contiguous gradients. "
                    "Leave it out, or use another optimizer."
                )
        del self._to_undo[state.hooks]
        lay_out_state(state.optimizers)


def lay_out(model: nn.Module) -> Changed:
    """Make the model's parameters channels-last, and return those that were not."""
    changed = []
    for parameter in _convertible(model):
        data = parameter.data.to(memory_format=_LAYOUTS[parameter.ndim])
        if data.stride() != parameter.stride():
            changed.append((parameter, parameter.shape, parameter.stride()))
            _replace(parameter, data)
    return changed


def put_back(changed: Changed) -> None:
    for parameter, shape, strides in changed:
        data = parameter.data
        if data.shape == shape:  # Or else a hook has given it other data since.
            _replace(parameter, data.new_empty_strided(shape, strides).copy_(data))


def lay_out_state(optimizers: Sequence[Optimizer]) -> None:
    """Fused optimizers assume that a parameter and its state have the same strides."""
    for optimizer in optimizers:
        for parameter, values in optimizer.state.items():
            if isinstance(parameter, Tensor) and parameter.ndim in _LAYOUTS:
                for key, value in values.items():
                    if _differs_in_layout(value, parameter):
                        values[key] = _laid_out_like(parameter, value)


def _convertible(model: nn.Module) -> list[nn.Parameter]:
    for name, module in model.named_modules():
        if isinstance(module, nn.modules.conv._ConvNd) and is_lazy(module.weight):
            raise UsageError(
                f"ChannelsLast cannot lay out {name or 'the model'!r}, a lazy layer that has no "
                "shape yet. Call the model on one batch first."
            )
    found = [p for p in model.parameters() if not is_lazy(p) and p.ndim in _LAYOUTS]
    if any(map(is_sharded, found)):
        raise UsageError(
            "ChannelsLast cannot lay out sharded parameters: FSDP needs them contiguous. "
            "Leave it out, or use DDP."
        )
    return [parameter for parameter in found if parameter.layout == torch.strided]


def _replace(parameter: nn.Parameter, data: Tensor) -> None:
    parameter.data = data
    if parameter.grad is not None and _differs_in_layout(parameter.grad, parameter):
        parameter.grad = _laid_out_like(parameter, parameter.grad)


def _differs_in_layout(value: object, parameter: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and value.layout == torch.strided
        and value.shape == parameter.shape
        and value.stride() != parameter.stride()
    )


def _laid_out_like(parameter: Tensor, value: Tensor) -> Tensor:
    return value.new_empty_strided(parameter.shape, parameter.stride()).copy_(value.detach())
