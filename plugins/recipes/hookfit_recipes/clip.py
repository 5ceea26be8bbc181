"""Gradient clipping."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm

from hookfit import State, UsageError, hookimpl
from hookfit.toolkit import is_sharded

# Below this share of the limit, torch would multiply by exactly 1, even with bf16's rounding.
_SURELY_WITHIN = 0.95


class Clip:
    """Clip each step's gradients, and log their norm before clipping as `train/grad_norm`.

    A NaN or infinite gradient raises `NonFiniteLossError` before the update, unless the run has
    `check_finite=False`.

    Args:
        max_norm: Scale the gradients of all optimizers together down to this norm. With
            `math.inf` the norm is only logged.
        value: Then clamp each element to this size.
        norm_type: The order of the norm, or `math.inf`.

    Example:
        fit(model, data, plugins=[Clip(1.0)])
    """

    def __init__(
        self, max_norm: float | None = None, *, value: float | None = None, norm_type: float = 2.0
    ) -> None:
        if max_norm is None and value is None:
            raise UsageError("Clip has no limit. Pass one, as in Clip(1.0) or Clip(value=0.5).")
        for name, given in (("max_norm", max_norm), ("value", value), ("norm_type", norm_type)):
            if given is not None and not (isinstance(given, (float, Real)) and given > 0):
                raise UsageError(f"Clip has {name}={given!r}. Pass a number above 0.")
        self.max_norm, self.value, self.norm_type = max_norm, value, norm_type

    @hookimpl
    def on_gradients(self, state: State) -> None:
        dense_parameters: list[Tensor] = []
        # torch's clipping takes neither sparse gradients nor a mix of sharded and whole ones.
        # For those, this list has the values that this process holds, to be clipped by hand.
        local_values: list[Tensor] = []
        # One norm is taken for each device mesh. Gradients that are not sharded are under None.
        by_mesh: dict[object, list[Tensor]] = {None: []}
        for parameter in state.parameters():
            gradient: Any = parameter.grad
            if gradient is None:
                continue
            if is_sharded(gradient):
                by_mesh.setdefault(gradient.device_mesh, []).append(gradient)
                local_values.append(gradient.to_local())
            elif gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                local_values.append(parameter.grad.values())
                by_mesh[None].append(local_values[-1])
            else:
                dense_parameters.append(parameter)
                by_mesh[None].append(gradient)

        norm = self._total_norm([each for each in by_mesh.values() if each], state.device)
        # Reading a norm on the CPU is free. On a device, the host would have to wait for it.
        known = norm.item() if norm.is_cpu else None
        state.log("grad_norm", norm if known is None else known)
        max_norm = self.max_norm or math.inf
        if known is None or not math.isfinite(known):
            # Clamping alone turns an infinite element into a finite one, but leaves NaN as it is.
            only_clamps = self.value is not None and max_norm == math.inf
            state.check_finite("gradient norm", norm.clamp(max=1) if only_clamps else norm)
        is_within_limit = known is not None and known + 1e-6 < _SURELY_WITHIN * max_norm
        if max_norm < math.inf and not is_within_limit:
            clip_grads_with_norm_(dense_parameters, max_norm, norm)
            if local_values:
                scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
                for values in local_values:
                    values.mul_(scale.to(values.device))
        if self.value is not None:
            if dense_parameters:
                clip_grad_value_(dense_parameters, self.value)
            for values in local_values:
                values.clamp_(-self.value, self.value)

    def _total_norm(self, groups: list[list[Tensor]], device: torch.device) -> Tensor:
        norms: list[Any] = [get_total_norm(each, self.norm_type) for each in groups]
        norms = [each.full_tensor() if is_sharded(each) else each for each in norms]
        if len(norms) == 1:
            return norms[0]  # type: ignore[no-any-return]
        return get_total_norm([each.to(device) for each in norms], self.norm_type)
