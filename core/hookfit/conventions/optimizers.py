"""Building and checking optimizers."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from hookfit.engine.optimizer_state import parameters_of
from hookfit.values.errors import HookfitWarning, UsageError
from hookfit.values.types import OptimizerLike

# torch offers no public way to ask where its fused kernels exist.
_FUSING_DEVICES = ("cpu", "cuda", "xpu")
_FACTORY = "optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=1e-3)"


def build_optimizers(given: OptimizerLike | None, model: nn.Module) -> tuple[Optimizer, ...]:
    if given is None:
        parameters = list(model.parameters())
        fused = all(map(_can_fuse, parameters))
        return (torch.optim.Adam(parameters, lr=1e-3, fused=fused or None),)
    if callable(given) and not isinstance(given, (type, Optimizer)):
        given = given(model)
    optimizers = tuple(given) if isinstance(given, (list, tuple)) else (given,)
    if not optimizers or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise UsageError(
            f"optimizer= gave {given!r}. Pass an optimizer, a list of them, or a function that "
            f"builds either: {_FACTORY}"
        )
    if len(set(map(id, optimizers))) < len(optimizers):
        raise UsageError("optimizer= lists one optimizer twice. List each once.")
    return optimizers


def _can_fuse(parameter: Tensor) -> bool:
    if not parameter.is_floating_point() or parameter.device.type not in _FUSING_DEVICES:
        return False
    if is_lazy(parameter):
        return True
    # The fused kernels read raw memory, so the parameter must have no gaps.
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(parameter.is_contiguous(memory_format=layout) for layout in layouts)


def check_default_suffices(modules: Sequence[nn.Module], others: Mapping[str, nn.Module]) -> None:
    """Refuse the default optimizer if a loss or forward module has parameters of its own."""
    known = {id(p) for module in modules for p in module.parameters()}
    for name, owner in others.items():
        if any(p.requires_grad and id(p) not in known for p in owner.parameters()):
            raise UsageError(
                f"{name} has parameters that the default optimizer would not train. Pass an "
                "optimizer= that holds them, or freeze them with .requires_grad_(False)."
            )


def check_optimizers(
    optimizers: Sequence[Optimizer],
    modules: Sequence[nn.Module],
    others: Iterable[nn.Module],
    original: Iterable[Tensor],
) -> None:
    """Refuse optimizers that would train nothing.

    `modules` starts with the model, `others` may own parameters too, and `original` are the
    model's parameters before plugins saw it.
    """
    known = {id(p) for owner in (*modules, *others) for p in owner.parameters()}
    held = {id(p): p for p in parameters_of(optimizers)}
    if any(id(p) in held and id(p) not in known for p in original):
        raise UsageError(
            "optimizer= holds parameters that a plugin or the device move has since replaced, so "
            f"it would not train them. Pass a function, which is called afterwards: {_FACTORY}"
        )
    left_out = [
        n for n, p in modules[0].named_parameters() if p.requires_grad and id(p) not in held
    ]
    # An optimizer of other parameters is fine if the model's own are all trained beside it.
    is_model_trained = not left_out and bool(known & held.keys())
    for optimizer in optimizers:
        if not is_model_trained and not any(id(p) in known for p in parameters_of([optimizer])):
            raise UsageError(
                f"optimizer= has a {type(optimizer).__name__} with none of this model's "
                "parameters: it was built for another model or a copy. Build it from "
                "model.parameters(), or return the other module from a get_modules hook."
            )
    if not any(p.requires_grad for p in held.values()):
        raise UsageError(
            "optimizer= would train nothing: all its parameters have requires_grad=False. "
            "Thaw some, as with model.requires_grad_(True)."
        )
    if left_out and held.keys() - known:
        warnings.warn(
            f"optimizer= lacks {left_out[0]!r} and holds parameters that are not the model's. "
            "If a layer was replaced after the optimizer was built, build it again.",
            HookfitWarning,
            stacklevel=2,
        )


def add_plugin_parameters(
    optimizers: Sequence[Optimizer], modules: Mapping[str, nn.Module]
) -> Callable[[], None]:
    """Put parameters that no optimizer holds in the first group. Return a function to undo it."""
    held = set(map(id, parameters_of(optimizers)))
    extra = {
        n: p for n, p in nn.ModuleList(modules.values()).named_parameters() if id(p) not in held
    }
    # Not a new group: a scheduler that already exists would not know of it.
    optimizer, group = optimizers[0], optimizers[0].param_groups[0]
    count = len(group["params"])
    group["params"].extend(extra.values())
    group.get("param_names", []).extend(extra)

    def make_state(*_: object) -> None:
        if new := [p for p in extra.values() if p.grad is not None and not optimizer.state.get(p)]:
            optimizer.state.update(type(optimizer)(new, **optimizer.defaults).state)

    # Adagrad creates its state in __init__ only. Add the new parameters' state before a step, by
    # when lazy parameters have their shape.
    late = extra and isinstance(optimizer, torch.optim.Adagrad)
    handle = optimizer.register_step_pre_hook(make_state) if late else None

    def release() -> None:
        if handle is not None:
            handle.remove()
        first = optimizer.param_groups[0]
        for parameter in extra.values():
            optimizer.state.pop(parameter, None)
        del first["params"][count : count + len(extra)]
        del first.get("param_names", [])[count : count + len(extra)]

    return release
