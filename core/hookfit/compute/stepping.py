"""`zero_grad` and `step` without the profiler labels that torch puts around them.

The labels add 23% or more to a small model's step. Each function here falls back to the
optimizer's own method whenever that method could do more than add a label.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch.autograd import profiler
from torch.optim import Optimizer

_GLOBAL_HOOKS = ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")
_OWN_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
# Every name that torch's wrapper around `step` is known to use. If a later torch uses another, its
# wrapper may do something new, and is not bypassed.
_KNOWN_NAMES = {
    *_GLOBAL_HOOKS,
    *_OWN_HOOKS,
    *("torch", "autograd", "profiler", "record_function", "_optimizer_step_code", "__class__"),
    *("__name__", "cast", "Optimizer", "chain", "values", "isinstance", "tuple", "len"),
    "RuntimeError",
}


def gradient_clearer(optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    plain = [each for each in optimizers if _inherits_zero_grad(each)]
    custom = [each for each in optimizers if not _inherits_zero_grad(each)]

    def clear() -> None:
        for optimizer in plain:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        for optimizer in custom:
            optimizer.zero_grad()

    return clear


def _inherits_zero_grad(optimizer: Optimizer) -> bool:
    return getattr(optimizer.zero_grad, "__func__", None) is Optimizer.zero_grad


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    """`optimizer.step()`, bypassing torch's wrapper while no hook or profiler needs it."""
    kind, own = type(optimizer), vars(optimizer)
    wrapper: Any = kind.step
    code = Optimizer.profile_hook_step(print).__code__
    if not (
        getattr(wrapper, "__code__", None) is code
        and set(code.co_names) <= _KNOWN_NAMES
        and all(name in own for name in _OWN_HOOKS)
        and hasattr(profiler, "_is_profiler_enabled")
    ):
        return lambda: optimizer.step()
    bare = wrapper.__wrapped__
    before, after = (getattr(sys.modules[Optimizer.__module__], name) for name in _GLOBAL_HOOKS)
    own_before, own_after = (own[name] for name in _OWN_HOOKS)
    # An LR scheduler patches `optimizer.step` only to note that it was called. Once it has seen
    # one call, that patch can be bypassed too.
    scheduler_patch = None

    def step() -> object:
        nonlocal scheduler_patch
        patched = own.get("step")
        hooked = before or after or own_before or own_after or profiler._is_profiler_enabled
        if patched is scheduler_patch and not hooked and kind.step is wrapper:
            return bare(optimizer)
        if hasattr(patched, "_wrapped_by_lr_sched") and vars(patched).get("__wrapped__") is wrapper:
            scheduler_patch = patched
        return optimizer.step()

    return step
