"""Mixed precision: autocast, and for fp16 a loss scale."""

import inspect
import warnings
from collections.abc import Generator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from hookfit import (
    HookfitWarning,
    NonFiniteLossError,
    Output,
    Record,
    SkipStep,
    State,
    UsageError,
    hookimpl,
)
from hookfit.toolkit import check_number, local, records_arguments, warn_inexact

_DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
}
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_LEAST_SCALE = 2.0**-14  # The smallest normal fp16 number. Smaller ones lose precision.
_GREATEST_SCALE = 2.0**127  # The greatest power of two in float32.
_SCALING_HOOKS = ("run_backward", "on_gradients", "on_step_end", "transform_record")


@records_arguments
class AMP:
    """Run the forward pass and the loss under `torch.autocast`.

    With fp16 the loss is scaled as `torch.amp.GradScaler` does it: a step whose gradients overflow
    is skipped and halves the scale. Other hooks see unscaled gradients.

    Args:
        dtype: "bf16", "fp16", or either as a torch dtype.
        init_scale: The first loss scale, for fp16: a power of two. The default is 65536.
        growth_interval: How many steps without an overflow double the scale, for fp16. The
            default is 2000.

    Attributes:
        scale: The current loss scale. It is 1 for bf16.

    Example:
        fit(model, data, device="auto", plugins=[AMP("bf16")])
    """

    def __init__(
        self,
        dtype: str | torch.dtype = "bf16",
        *,
        init_scale: float | None = None,
        growth_interval: int | None = None,
    ) -> None:
        found = _DTYPES.get(dtype) if isinstance(dtype, str) else dtype
        if not isinstance(found, torch.dtype) or found not in _HALF_DTYPES:
            raise UsageError(
                f"AMP(dtype={dtype!r}) is not a mixed precision. Pass 'bf16' or 'fp16', "
                "or leave AMP out for full precision."
            )
        self.dtype = found
        self._uses_scale = found is torch.float16
        if not self._uses_scale:
            if init_scale is not None or growth_interval is not None:
                raise UsageError(
                    "AMP's init_scale= and growth_interval= would be ignored: bf16 needs no loss "
                    "scale. Leave them out, or pass dtype='fp16'."
                )
            # Setting these hooks to None unregisters them. They then cost no time, and another
            # plugin may replace run_backward.
            vars(self).update(dict.fromkeys(_SCALING_HOOKS))
            init_scale = 1.0
        self.init_scale = 2.0**16 if init_scale is None else init_scale
        if self.init_scale not in [2.0**power for power in range(-14, 128)]:
            raise UsageError(
                f"AMP(init_scale={init_scale!r}) cannot scale a loss exactly. "
                "Pass a power of two from 2**-14 to 2**127, such as 2**16."
            )
        interval = 2000 if growth_interval is None else growth_interval
        self.growth_interval = check_number(
            "growth_interval", interval, whole=True, at_least=1, owner="AMP"
        )
        self._reset()

    def _reset(self) -> None:
        self.scale = float(self.init_scale)
        self._clean_steps = 0  # Steps with finite gradients since the scale last changed.
        self._clean = False  # Whether this step's latest gradients were checked, and finite.

    @hookimpl
    def transform_model(self, state: State) -> None:
        try:
            torch.autocast(state.device.type, self.dtype)
        except RuntimeError as error:
            raise UsageError(
                f"AMP cannot use {self.dtype} on {state.device}: {error} "
                "Choose the other of 'bf16' and 'fp16', or leave AMP out."
            ) from error
        if self.dtype is torch.bfloat16 and emulates_bf16(state.device):
            warnings.warn(
                f"{state.device} has no bf16 hardware, so torch emulates bf16, which can be slower "
                "than float32. Use AMP('fp16'), or leave AMP out.",
                HookfitWarning,
                stacklevel=2,
            )

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self._reset()
        if self._uses_scale:
            _check_scalable(state)

    # Outermost, so that other plugins' wrappers, such as a teacher's, run under autocast too.
    @hookimpl(wrapper=True, tryfirst=True)
    def run_forward(self, state: State) -> Generator[None, Output, Output]:
        with torch.autocast(state.device.type, self.dtype):
            output = yield
        if state.training or not isinstance(output, Output):
            return output
        # Return float32: NumPy has no bf16, and metrics would lose precision in their sums.
        return output.replace(prediction=tree_map_only(Tensor, as_float32, output.prediction))

    @hookimpl
    def run_backward(self, loss: Tensor) -> None:
        self._clean = False
        (loss * _scalar(self.scale, loss.device)).backward()

    # The outermost wrapper, so that every other hook sees unscaled gradients.
    @hookimpl(wrapper=True, tryfirst=True)
    def on_gradients(self, state: State) -> Generator[None, Any, Any]:
        overflowed = _unscale(state, self.scale)
        if state.world.size > 1:  # Under FSDP each process sees only its own shard.
            flag = torch.tensor([overflowed], dtype=torch.float64, device="cpu")
            overflowed = bool(state.world.sum(flag))
        self._clean = not overflowed
        if not self._clean:
            self._lower_scale(state)
            raise SkipStep
        return (yield)

    def _lower_scale(self, state: State) -> None:
        if self.scale <= _LEAST_SCALE and state.settings["check_finite"]:
            raise NonFiniteLossError(
                f"The gradients are not finite at step {state.step} (epoch {state.epoch}), though "
                f"skipped steps have cut the loss scale to {self.scale:.1e}. So the loss is NaN or "
                "infinite, or the forward pass overflows fp16. Check the data, lower the learning "
                "rate or use AMP('bf16'); or pass check_finite=False to go on skipping."
            )
        self.scale, self._clean_steps = max(self.scale / 2, _LEAST_SCALE), 0

    # First, so that other hooks read the scale that the next step will use.
    @hookimpl(tryfirst=True)
    def on_step_end(self) -> None:
        self._clean_steps += self._clean
        self._clean = False
        if self._clean_steps >= self.growth_interval:
            self.scale, self._clean_steps = min(self.scale * 2, _GREATEST_SCALE), 0

    @hookimpl
    def transform_record(self, record: Record) -> Mapping[str, Any] | None:
        return {**record, "loss_scale": self.scale} if "lr" in record else None

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "clean_steps": self._clean_steps} if self._uses_scale else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if bool(saved) != self._uses_scale:
            change = "fp16 and is now bf16" if saved else "bf16 and is now fp16"
            warn_inexact(f"AMP's dtype was {change}.")
        elif saved:
            self.scale, self._clean_steps = saved["scale"], saved["clean_steps"]


def emulates_bf16(device: torch.device) -> bool:
    """Only a device whose module can tell emulation from hardware, such as CUDA's, says so."""
    if device.type in ("cpu", "meta"):
        return False
    supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    if supported is None or "including_emulation" not in inspect.signature(supported).parameters:
        return False
    with torch.accelerator.device_index(device.index):  # The answer is for the current device.
        return not supported(including_emulation=False)


def _check_scalable(state: State) -> None:
    for optimizer in state.optimizers:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UsageError(
                f"AMP('fp16') cannot serve {type(optimizer).__name__}: it moves the weights while "
                "it asks for gradients, so a step that overflows could not be dropped. "
                "Use AMP('bf16')."
            )
    for parameter in state.parameters():
        if parameter.requires_grad and parameter.dtype in _HALF_DTYPES:
            raise UsageError(
                f"AMP('fp16') found {parameter.dtype} parameters to train, whose gradients cannot "
                "be unscaled. Keep them in float32, as with model.float(): autocast does the rest."
            )


@torch.no_grad()
def _unscale(state: State, scale: float) -> bool:
    """Divide the gradients by `scale`, and return whether any of them is not finite.

    The host waits for the answer once for each device, as it does with `GradScaler`.
    """
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for parameter in state.parameters():
        gradient: Any = parameter.grad
        if gradient is not None:
            gradient = local(gradient)
            if gradient.is_sparse:
                gradient = gradient._values()
            if gradient.is_complex():
                gradient = torch.view_as_real(gradient)
            groups.setdefault((gradient.device, gradient.dtype), []).append(gradient)
    overflows = {device: _scalar(0.0, device) for device, _ in groups}
    for (device, _), gradients in groups.items():
        torch._amp_foreach_non_finite_check_and_unscale_(
            gradients, overflows[device], _scalar(1 / scale, device)
        )
    return any(state.read_scalars(*overflows.values()))


def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, dtype=torch.float32, device=device)


def as_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in _HALF_DTYPES else tensor
