"""Convolution weights in the layout that their kernels prefer."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit import State, UsageError, hookimpl

_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


class ChannelsLast:
    """Keep 4-D and 5-D parameters channels-last. Convolutions pass that on to their outputs.

    The model keeps the layout after `fit`, as does its optimizers' state. `evaluate` and `predict`
    leave it as they found it.

    Example:
        fit(cnn, data, plugins=[ChannelsLast()])
    """

    def __init__(self) -> None:
        self._to_undo: dict[object, list[tuple[nn.Parameter, tuple[int, ...]]]] = {}

    @hookimpl(tryfirst=True)  # Plugins that wrap or copy the model keep the strides they find.
    def transform_model(self, state: State, model: nn.Module) -> None:
        before = []
        for parameter in _convertible(model):
            data = parameter.data.to(memory_format=_LAYOUTS[parameter.ndim])
            if data.stride() != parameter.stride():
                before.append((parameter, parameter.stride()))
                _replace(parameter, data)
        # Until on_fit_setup, an optimizer that is not known here may hold state in the old layout.
        self._to_undo[state.hooks] = before
        state.add_cleanup(partial(self._undo, state.hooks))

    def _undo(self, run: object) -> None:
        for parameter, strides in self._to_undo.pop(run, ()):
            data = parameter.data
            _replace(parameter, data.new_empty_strided(data.shape, strides).copy_(data))

    @hookimpl(tryfirst=True)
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
        # Fused optimizers pair a parameter with its state by position in memory.
        for optimizer in state.optimizers:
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
    if any(hasattr(parameter, "placements") for parameter in found):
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
