"""The moving averages of a model's tensors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookfit.toolkit import is_sharded, local, train_mode, whole
from hookfit_recipes.buffers import (
    VALUES_NEEDED,
    is_declared_running_statistic,
    may_be_running_statistic,
)
from hookfit_recipes.live import LiveTensors, Place, overwrite
from hookfit_recipes.patterns import matches


@dataclass(eq=False)
class Average:
    """The average of one tensor. Tied names share one, and a sharded tensor's is sharded too.

    Attributes:
        copied: Whether the tensor cannot be averaged, so that `value` is its latest value.
        observed: For a buffer that may or may not be a running statistic, its value after each
            step so far. None once that is decided.
        frozen: Whether it is a parameter that has never trained. That is its own average, so
            `value` shares its memory, and is neither updated nor saved.
    """

    value: Tensor
    copied: bool = False
    observed: list[Tensor] | None = None
    frozen: bool = False

    def fits(self, live: Tensor) -> bool:
        return self.value.shape == live.shape and self.value.device == live.device


class Averages:
    """The averages by name. They follow a model that gains, loses or renames tensors.

    Args:
        only: Patterns for the names to average, or None for all.
    """

    def __init__(self, only: Sequence[str] | None) -> None:
        self._only = only
        self._by_name: dict[str, Average] = {}
        self.detach()

    def detach(self) -> None:
        """Drop every reference to the model."""
        self._live: LiveTensors | None = None
        self._by_place: dict[Place, Average] = {}
        self._undecided: list[tuple[Place, Average]] = []
        self._frozen: list[Place] = []
        self._has_all = False
        self._kinds: list[object] = []  # Of the model's tensors, as of the last `follow`.
        # Most tensors can go straight into one joint update. The others are looked at in each step.
        self._joint_places: list[Place] = []
        self._joint_averages: list[Tensor] = []
        self._separate: list[tuple[Place, Average]] = []

    def covers(self, name: str) -> bool:
        return self._only is None or matches(self._only, name)

    def follow(self, model: nn.Module, *, start_new: bool = False) -> None:
        """Pair the averages with the model's tensors as they are now.

        Only an update passes `start_new`. If a save or a validation started an average, it would
        change the results.
        """
        attached = self._live is not None
        if self._live is None:
            self._live = LiveTensors(model)
            known = {
                place: self._by_name[name]
                for name, place in self._live.places.items()
                if name in self._by_name
            }
        else:
            self._live.refresh()
            known = self._by_place
        covered = {place for name, place in self._live.places.items() if self.covers(name)}
        places = {name: place for name, place in self._live.places.items() if place in covered}
        self._by_place = {}
        for place in dict.fromkeys(places.values()):
            live, average = place.read(), known.get(place)
            if average is not None and average.frozen:
                self._by_place[place] = Average(live.detach(), frozen=True)
            elif average is None or average.value.shape != live.shape:
                if start_new:
                    self._by_place[place] = _start(place)
            elif attached and average.fits(live):
                self._by_place[place] = average
            else:  # It was just loaded, or the model has moved to another device.
                self._by_place[place] = _moved_to(live, average)
        self._by_name = {
            name: self._by_place[place] for name, place in places.items() if place in self._by_place
        }
        self._has_all = len(self._by_name) == len(places)
        self._undecided = [pair for pair in self._by_place.items() if pair[1].observed is not None]
        self._kinds = self._list_kinds()
        self._plan_updates()

    def _list_kinds(self) -> list[object]:
        return [(each.shape, each.dtype, each.device) for each in map(Place.read, self._by_place)]

    def _plan_updates(self) -> None:
        self._joint_places, self._joint_averages, self._separate, self._frozen = [], [], [], []
        for place, average in self._by_place.items():
            live = place.read()
            if average.frozen:
                self._frozen.append(place)
            elif average.copied or live.dtype != average.value.dtype or is_sharded(live):
                self._separate.append((place, average))
            else:
                self._joint_places.append(place)
                self._joint_averages.append(average.value)

    def start_thawed(self, optimizers: Sequence[Optimizer]) -> None:
        """Give a parameter that now trains an average of its own, from its present value."""
        # A GAN's step may end with a part frozen again. Its optimizer's state then shows it.
        thawed = [
            place
            for place in self._frozen
            if _trains(place) or any(place.owner in optimizer.state for optimizer in optimizers)
        ]
        if thawed and self._live is not None:
            with train_mode(self._live.model):
                for place in thawed:
                    average = self._by_place[place]
                    average.value, average.frozen = _copy_of(place.read()), False
            self._plan_updates()

    def observe(self) -> None:
        """Decide about new buffers, by what this step's forward passes did to them."""
        for place, average in self._undecided:
            live = getattr(place.owner, place.attribute, None)
            if not average.observed or live is None or not average.fits(live):
                continue
            if not may_be_running_statistic(average.observed, local(live)):
                average.copied, average.observed = True, None
                self._plan_updates()
            elif len(average.observed) + 1 == VALUES_NEEDED:
                average.observed = None

    def update(self, model: nn.Module, decay: float) -> None:
        if not self._is_current():
            self.follow(model)
        assert self._live is not None
        # A frozen part may be in eval mode during training. Switching it is slow, so only do that
        # if its weights depend on the mode.
        with train_mode(model) if self._live.merged_names() else nullcontext(), torch.no_grad():
            self._update(model, decay)

    def _update(self, model: nn.Module, decay: float) -> None:
        averages, values = list(self._joint_averages), list(map(Place.read, self._joint_places))
        for place, average in self._separate:
            target, value = local(average.value), local(place.read())
            if average.copied:
                target.copy_(value)
            elif value.dtype == target.dtype:
                averages.append(target)
                values.append(value)
            else:  # One at a time, so that no second fp32 copy of the model exists.
                target.lerp_(value.to(target.dtype), 1 - decay)
        if averages:
            torch._foreach_lerp_(averages, values, 1 - decay)
        if not self._has_all:
            self.follow(model, start_new=True)
        if self._undecided:
            self._undecided = [pair for pair in self._undecided if pair[1].observed is not None]
            for place, average in self._undecided:
                average.observed = [*(average.observed or ()), local(place.read()).clone()]

    def _is_current(self) -> bool:
        """Whether the model has the same tensors, of the same kinds, as at the last `follow`."""
        if self._live is None or not self._live.are_current():
            return False
        return self._kinds == self._list_kinds()

    def _catch_up(self) -> None:
        """Follow the model if it has changed since the last update."""
        if self._live is not None and not self._is_current():
            self.follow(self._live.model)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The averages of all but the frozen parameters."""
        self._catch_up()
        return {name: each.value for name, each in self._by_name.items() if not each.frozen}

    def gathered(self) -> dict[str, Tensor]:
        """The averages and the frozen parameters, with sharded ones gathered on the CPU."""
        if self._live is not None:
            self.follow(self._live.model)  # A frozen parameter may have been given new memory.
        tensors = {name: each.value for name, each in self._by_name.items()}
        wholes = {each: whole(each) for each in dict.fromkeys(tensors.values())}
        return {name: wholes[each] for name, each in tensors.items()}

    def gather(self) -> None:
        """Replace shards by whole tensors, while the process group still exists."""
        for name, value in self.gathered().items():
            self._by_name[name].value = value

    def state_dict(self) -> dict[str, Any]:
        tensors, named = self.tensors, self._by_name.items()
        return {
            "averages": tensors,
            "copied": [name for name, each in named if each.copied],
            "frozen": [name for name, each in named if each.frozen],
            "observed": {name: each.observed for name, each in named if each.observed is not None},
        }

    def load_state_dict(self, saved: Mapping[str, Any], model: nn.Module | None) -> None:
        self.detach()
        observed = saved.get("observed")
        if observed is None:  # Saved before buffers were observed, so observe them from here on.
            places = LiveTensors(model).places.items() if model is not None else ()
            observed = {name: [] for name, place in places if _must_be_observed(place)}
        # `follow` gives the frozen ones their values. Up to 0.2.0, they were averaged too.
        frozen = saved.get("frozen", ()) if model is not None else ()
        self._by_name = {name: Average(torch.empty(0), frozen=True) for name in frozen}
        for name, value in saved["averages"].items():
            copied = name in saved["copied"]
            self._by_name[name] = Average(value, copied, None if copied else observed.get(name))
        if model is not None:
            self.follow(model)


def _can_interpolate(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _must_be_observed(place: Place) -> bool:
    if not isinstance(place.owner, nn.Module):  # A parameter.
        return False
    return not is_declared_running_statistic(place.owner, place.attribute)


def _trains(place: Place) -> bool:
    """A buffer counts, since it may change in any step."""
    live = place.read()
    return isinstance(place.owner, nn.Module) or live.requires_grad or live.grad is not None


def _copy_of(live: Tensor) -> Tensor:
    dtype = torch.promote_types(live.dtype, torch.float32) if _can_interpolate(live) else live.dtype
    return live.detach().to(dtype, copy=True)


def _start(place: Place) -> Average:
    live = place.read()
    if not _trains(place):
        return Average(live.detach(), frozen=True)
    if not _can_interpolate(live):
        return Average(_copy_of(live), copied=True)
    return Average(_copy_of(live), observed=[] if _must_be_observed(place) else None)


def _moved_to(live: Tensor, average: Average) -> Average:
    """A copy of `average` with the device, memory layout and sharding of `live`."""
    value = _copy_of(live)
    overwrite(value, average.value)
    return Average(value, average.copied, average.observed)
