"""Whole-set metrics over several processes."""

import copy
from collections.abc import Iterable
from typing import Any

import torch

from hookfit.engine.peers import gather_in_order
from hookfit.tensors.trees import map_tensors, to_device
from hookfit.values.types import SetMetric, Tree
from hookfit.values.world import World


class Pool:
    """Updates metrics so that `compute()` covers the batches of every process.

    A torchmetrics metric gathers its own states across processes, so it is updated at once. Any
    other metric is updated at the end, with the batches of all processes.
    """

    def __init__(self, metrics: Iterable[SetMetric], world: World, device: torch.device) -> None:
        self._world, self._device = world, device
        self._at_once: list[SetMetric] = []
        self._at_the_end: list[SetMetric] = []
        for metric in metrics:
            metric.reset()
            joins = world.size == 1 or any(
                part.sync_on_compute for part in _torchmetrics_in(metric)
            )
            (self._at_once if joins else self._at_the_end).append(metric)
        self._kept: list[tuple[Tree, Tree]] = []

    def update(self, prediction: Tree, target: Tree) -> None:
        for metric in self._at_once:
            metric.update(prediction, target)
        if self._at_the_end or (self._at_once and self._world.size > 1 and not self._kept):
            self._kept.append(map_tensors((prediction, target), lambda t: t.to("cpu", copy=True)))

    def join(self) -> None:
        gather = self._world.gather
        if self._at_the_end:
            for pair in gather_in_order(self._world, self._kept):
                for metric in self._at_the_end:
                    metric.update(*to_device(pair, self._device))
        if self._at_once and self._world.size > 1 and not all(gather(bool(self._kept))):
            (pair,) = next(filter(None, gather(self._kept[:1])))
            if not self._kept:
                for metric in self._at_once:
                    _update_with_nothing(metric, to_device(pair, self._device))


def _torchmetrics_in(metric: SetMetric) -> list[Any]:
    """The torchmetrics metrics inside `metric`, which may be a collection or a wrapper."""
    modules = metric.modules() if isinstance(metric, torch.nn.Module) else ()
    return [module for module in modules if hasattr(module, "sync_on_compute")]


def _update_with_nothing(metric: SetMetric, pair: tuple[Tree, Tree]) -> None:
    """For a process that had no batch: give each empty list state an empty tensor.

    It has the dtype and shape that `pair` leads to. Without it, torchmetrics' gather crashes.
    """
    before = [(part, copy.deepcopy(part.metric_state)) for part in _torchmetrics_in(metric)]
    metric.update(*pair)
    for part, states in before:
        for name, value in states.items():
            if isinstance(value, list):
                held = getattr(part, name)[:1] if part._reductions[name] else []
                value = [torch.atleast_1d(tensor)[:0] for tensor in held]
            setattr(part, name, value)
