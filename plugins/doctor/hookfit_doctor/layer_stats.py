"""Each layer's gradient norm, weight norm and update ratio, in the step records."""

import math
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from hookfit import Record, State, UsageError, hookimpl
from hookfit.toolkit import check_listed_once, local
from hookfit_doctor.updates import named_parameters, norm


class LayerStats:
    """Add each layer's gradient norm, weight norm and update ratio to the step records.

    A layer is a module with trainable parameters of its own. The keys are `grad_norm/<layer>`,
    `weight_norm/<layer>` and `update_ratio/<layer>`: the norm of the update over that of the
    weights before it. They describe the step that the record follows, and no other step is slowed.

    Args:
        layers: Names or patterns, such as "encoder.*". The default is every layer.

    Note:
        During a step that is logged, it holds a copy of these layers' weights. A skipped step has
        no values.

    Example:
        fit(model, loader, log_every_steps=20, plugins=[LayerStats("head*"), "tensorboard"])
    """

    reports_only = True

    def __init__(self, layers: str | Iterable[str] = "*") -> None:
        is_many = isinstance(layers, Iterable) and not isinstance(layers, str)
        self.layers: list[Any] = list(layers) if is_many else [layers]
        if not self.layers or not all(isinstance(each, str) for each in self.layers):
            raise UsageError(
                f"LayerStats(layers={layers!r}): pass names or patterns, such as 'head*'."
            )
        self._clear()

    def _clear(self) -> None:
        self._step = 0
        # For each parameter: its layer, its gradient's norm, and a copy from before the update.
        self._before: dict[Tensor, tuple[str, Tensor, Tensor]] = {}
        self._values: dict[str, float] = {}

    def _chosen(self, state: State) -> dict[Tensor, str]:
        layers = {p: name.rpartition(".")[0] or name for p, name in named_parameters(state).items()}
        return {
            p: n for p, n in layers.items() if any(fnmatchcase(n, each) for each in self.layers)
        }

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        check_listed_once(state, LayerStats, "Pass all patterns to one: LayerStats([...]).")
        if not state.settings["log_every_steps"]:
            raise UsageError("LayerStats adds to step records, so it needs log_every_steps=.")
        names = [name for name, _ in state.model.named_parameters()] + list(state.modules)
        if self.layers != ["*"] and not self._chosen(state):
            raise UsageError(
                f"LayerStats(layers={self.layers}) matches no layer. The model's parameters begin "
                f"with {', '.join(names[:4])}."
            )
        self._clear()
        state.add_cleanup(self._clear)

    # First, to measure the gradients before they are clipped.
    @hookimpl(tryfirst=True)
    def on_gradients(self, state: State) -> None:
        if state.step % state.settings["log_every_steps"] or state.step == self._step:
            return  # A closure calls this hook again in the same step.
        self._step = state.step
        for each, layer in self._chosen(state).items():
            if each.requires_grad:
                weight = local(each.detach()).clone()
                gradient = weight.new_zeros(1) if each.grad is None else each.grad
                self._before[each] = layer, norm(gradient), weight

    @hookimpl(trylast=True)
    def on_step_end(self, state: State) -> None:
        self._values = {}
        if not self._before:
            return
        before, self._before = self._before, {}
        rows = [
            torch.stack([gradient, norm(weight), norm(local(each.detach()) - weight)]).to(
                state.device
            )
            for each, (_, gradient, weight) in before.items()
        ]
        squares = torch.stack(rows).cpu().double().square()
        if any(is_split := [_is_split(each) for each in before]):
            squares[is_split] = state.world.sum(squares[is_split])
        totals: dict[str, Tensor] = {}
        for (layer, _, _), row in zip(before.values(), squares, strict=True):
            totals[layer] = totals.get(layer, 0) + row
        for layer, total in totals.items():
            gradient_norm, weight_norm, update = total.sqrt().tolist()
            self._values[f"grad_norm/{layer}"] = gradient_norm
            self._values[f"weight_norm/{layer}"] = weight_norm
            self._values[f"update_ratio/{layer}"] = (
                update / weight_norm if weight_norm else math.nan
            )

    @hookimpl
    def transform_record(self, record: Record) -> Mapping[str, Any] | None:
        return {**record, **self._values} if record["kind"] == "step" else None


def _is_split(parameter: Tensor) -> bool:
    return any(each.is_shard() for each in getattr(parameter, "placements", ()))
