"""Which plugins could make this run faster, in the order in which they are tried."""

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hookfit import State
from hookfit_speed.amp import emulates_bf16
from hookfit_speed.fused import Fusion
from hookfit_speed.pinning import can_pin
from hookfit_speed.process_settings import has_default_precision
from hookfit_speed.tuning.choice import Choice


@dataclass(frozen=True)
class Candidate:
    """A plugin to try.

    Attributes:
        name: Its entry point.
        arguments: Its arguments.
        instead_of: The name of a plugin that it replaces, if that was kept.
        least_gain: The share of a step that it must save.
        only_updates: Whether it leaves the forward and backward pass as they are.
        changes_results: Whether its loss and gradients must be compared with the plain run's.
        warms_up: Whether the first step after each switch is slower than the later ones.
        start_s: How long its first step is expected to take, beyond an ordinary one.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    instead_of: str | None = None
    least_gain: float = 0.02
    only_updates: bool = False
    changes_results: bool = True
    warms_up: bool = False
    start_s: float = 0.0

    def added_to(self, choice: Choice) -> Choice:
        others = {name: each for name, each in choice.items() if name != self.instead_of}
        return others | {self.name: self.arguments}


def find_candidates(
    state: State, ruled_out: Collection[str], one_shape: bool, trimmings: Sequence[Candidate]
) -> list[Candidate]:
    """Those that apply in every process.

    Args:
        one_shape: Whether only a last batch can differ from the others.
        trimmings: Those for `TrimPadding`, which are timed once the precision is chosen.
    """
    mine = [each for each in _candidates(state, one_shape, trimmings) if each.name not in ruled_out]
    everyones = state.world.gather([(each.name, each.arguments) for each in mine])
    return [each for each in mine if all((each.name, each.arguments) in x for x in everyones)]


def _candidates(
    state: State, one_shape: bool, trimmings: Sequence[Candidate]
) -> Iterator[Candidate]:
    """The cheap and the promising come first, since the time may not suffice for all."""
    device, parameters = state.device, list(state.model.parameters())
    if Fusion(state.optimizers).has_work():
        yield Candidate(
            "fused-optimizer", least_gain=0.01, only_updates=True, changes_results=False
        )
    has_float32 = any(each.dtype is torch.float32 for each in parameters)
    # LBFGS needs contiguous gradients, and its line search needs a precise loss.
    searches_lines = any(isinstance(each, torch.optim.LBFGS) for each in state.optimizers)
    if not searches_lines:
        if any(isinstance(m, nn.modules.conv._ConvNd) for m in state.model.modules()) and any(
            each.ndim in (4, 5) and each.is_contiguous() for each in parameters
        ):
            yield Candidate("channels-last")
        if has_float32 and has_bf16(device) and not torch.is_autocast_enabled(device.type):
            yield Candidate("amp", {"dtype": "bf16"}, least_gain=0.05)
        if has_float32 and has_default_precision() and (precision := _lower_precision(device)):
            arguments = {"precision": precision}
            yield Candidate("matmul-precision", arguments, instead_of="amp", least_gain=0.03)
    yield from trimmings
    if device.type == "cpu":
        count = 1 if "OMP_NUM_THREADS" in os.environ else torch.get_num_threads()
        for fewer in sorted({count // 2, count // 4, 1} - {0, count}, reverse=True):
            yield Candidate("threads", {"count": fewer}, least_gain=0.05, warms_up=True)
    if can_pin(device):
        yield Candidate("prefetch", changes_results=False, warms_up=True)
    # With `dynamic` left open, the kernels would depend on the shapes seen before a resume.
    start_s = 60 + 0.5 * sum(1 for _ in state.model.modules())
    yield Candidate("compile", {"dynamic": not one_shape}, least_gain=0.05, start_s=start_s)


def _lower_precision(device: torch.device) -> str | None:
    if device.type in ("cuda", "xpu"):
        return "high"
    # On the CPU, "medium" also hands products to oneDNN, which is often faster than MKL.
    return "medium" if device.type == "cpu" and has_bf16(device) else None


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulating it can take many times as long."""
    if device.type == "cpu":
        return any(found for name, found in torch.cpu.get_capabilities().items() if "bf16" in name)
    return torch.amp.is_autocast_available(device.type) and not emulates_bf16(device)
