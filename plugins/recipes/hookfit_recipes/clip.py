"""Gradient clipping."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_value_, clip_grads_with_norm_, get_total_norm

from hookfit import State, UsageError, hookimpl


class Clip:
    """Clip each step's gradients, and log their norm before that as `train/grad_norm`.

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
        plain: list[Tensor] = []
        pieces: list[Tensor] = []  # This process's numbers, where torch's functions take none.
        to_measure: dict[Any, list[Tensor]] = {None: []}  # By device mesh.
        for parameter in state.parameters():
            gradient: Any = parameter.grad
            if gradient is None:
                continue
            if hasattr(gradient, "placements"):
                to_measure.setdefault(gradient.device_mesh, []).append(gradient)
                pieces.append(gradient.to_local())
            elif gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                pieces.append(parameter.grad.values())
                to_measure[None].append(pieces[-1])
            else:
                plain.append(parameter)
                to_measure[None].append(gradient)

        norm = self._norm([each for each in to_measure.values() if each], state.device)
        state.log("grad_norm", norm)
        if self.max_norm is not None and self.max_norm < math.inf:
            clip_grads_with_norm_(plain, self.max_norm, norm)
            if pieces:
                scale = (self.max_norm / (norm + 1e-6)).clamp(max=1.0)
                for piece in pieces:
                    piece.mul_(scale.to(piece.device))
        if self.value is not None:
            if plain:
                clip_grad_value_(plain, self.value)
            for piece in pieces:
                piece.clamp_(-self.value, self.value)

    def _norm(self, kinds: list[list[Tensor]], device: torch.device) -> Tensor:
        norms: list[Any] = [get_total_norm(each, self.norm_type) for each in kinds]
        norms = [each.full_tensor() if hasattr(each, "placements") else each for each in norms]
        if len(norms) == 1:
            return norms[0]  # type: ignore[no-any-return]
        return get_total_norm([each.to(device) for each in norms], self.norm_type)
