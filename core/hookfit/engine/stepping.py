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
# Every name that torch's `zero_grad` and its wrapper around `step` are known to use. If a later
# torch uses another, that function may do something new, and is not bypassed.
_NAMES_IN_ZERO_GRAD = {
    *("defaults", "get", "hasattr", "_patch_step_function", "defaultdict", "torch", "autograd"),
    *("profiler", "record_function", "_zero_grad_profile_name", "param_groups", "grad", "grad_fn"),
    *("detach_", "requires_grad_", "is_sparse", "zero_", "AssertionError", "device", "dtype"),
    *("append", "values", "_foreach_zero_"),
}
_NAMES_IN_STEP = {
    *_GLOBAL_HOOKS,
    *_OWN_HOOKS,
    *("torch", "autograd", "profiler", "record_function", "_optimizer_step_code", "__class__"),
    *("__name__", "cast", "Optimizer", "chain", "values", "isinstance", "tuple", "len"),
    "RuntimeError",
}


def gradient_clearer(optimizers: Sequence[Optimizer]) -> Callable[[], None]:
    plain = [optimizer for optimizer in optimizers if _has_known_zero_grad(optimizer)]
    custom = [optimizer for optimizer in optimizers if optimizer not in plain]

    def clear() -> None:
        for optimizer in plain:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        for optimizer in custom:
            optimizer.zero_grad()

    return clear


def _has_known_zero_grad(optimizer: Optimizer) -> bool:
    """Whether its `zero_grad()` is torch's, and that only sets each `grad` to None."""
    if getattr(optimizer.zero_grad, "__func__", None) is not Optimizer.zero_grad:
        return False
    is_patched = not Optimizer.zero_grad.__globals__["__name__"].startswith("torch.")
    function = inspect.unwrap(Optimizer.zero_grad)
    uses_known_names = set(function.__code__.co_names) <= _NAMES_IN_ZERO_GRAD
    return not is_patched and uses_known_names and function.__defaults__ == (True,)


def needs_closure(optimizer: Optimizer) -> bool:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def _has_known_step(optimizer: Optimizer) -> bool:
    """Whether its `step` is inside torch's wrapper, and all that the wrapper reads is there."""
    if not hasattr(Optimizer, "profile_hook_step"):
        return False
    code = Optimizer.profile_hook_step(lambda: None).__code__
    return (
        getattr(type(optimizer).step, "__code__", None) is code
        and set(code.co_names) <= _NAMES_IN_STEP
        and all(name in vars(optimizer) for name in _OWN_HOOKS)
        and all(hasattr(sys.modules[Optimizer.__module__], name) for name in _GLOBAL_HOOKS)
        and hasattr(profiler, "_is_profiler_enabled")
    )


def stepper(optimizer: Optimizer) -> Callable[[], object]:
    """`optimizer.step()`, bypassing torch's wrapper while no hook or profiler needs it."""
    kind, own = type(optimizer), vars(optimizer)
    wrapper: Any = kind.step
    if not _has_known_step(optimizer):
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
