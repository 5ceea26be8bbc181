"""What the training data is made of, and so which ways there are to come back to a position."""

import math
from collections.abc import Iterable
from copy import deepcopy
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from hookfit import Batch
from hookfit.builtin.exact_data.saved import States
from hookfit.builtin.exact_data.torch_loader import can_steer_persistent_workers
from hookfit.toolkit import data_parts, has_state, is_a

_LARGEST_STATE = 2**22  # In bytes. A larger one would slow training and saving down.


class Source:
    """Looks into the data once, as a run starts to use it.

    Args:
        given: The data before `transform_data`.
        data: The data after it.

    Attributes:
        inner: The data inside the wrappers that have `seeks_through`.
        loader: `inner`, if it is a DataLoader that yields in torch's own order and can be steered.
        is_indexed: Whether that loader has a map-style dataset.
        workers: How many workers that loader has.
        has_custom_iter: Whether a part of the data has an `__iter__` that is not torch's.
        with_workers: The loaders anywhere in the data that have workers.
        persistent: Those of them whose workers last from one pass to the next.
        between_passes: The object whose state carries over from one pass to the next, if any.
        within_pass: The object whose state may hold the position within a pass, if any.
    """

    def __init__(self, given: Iterable[Batch], data: Iterable[Batch]) -> None:
        self._data = data
        self.inner = inner = _unwrapped(data).inner
        self.loader = inner if isinstance(inner, DataLoader) and _can_be_steered(inner) else None
        self.is_indexed = bool(self.loader is not None and not _is_stream(self.loader))
        self.workers = 0 if self.loader is None else self.loader.num_workers
        self.has_custom_iter = not all(map(_iterates_as_torch, data_parts(given)))
        loaders = [part for part in data_parts(data, given) if isinstance(part, DataLoader)]
        # A plugin may have put a copy in the place of the given loader, whose workers then idle.
        used = loaders if self.loader is None else data_parts(self.loader)
        self.with_workers = [x for x in used if isinstance(x, DataLoader) and x.num_workers]
        self.persistent = [loader for loader in self.with_workers if loader.persistent_workers]

        self.between_passes: Any = next(filter(_gives_state, (data, given)), None)
        self.within_pass: Any = inner if _gives_state(inner) else None
        if torchdata := [candidate for candidate in loaders if _gives_state(candidate)]:
            # A StatefulDataLoader draws random numbers when it loads a state, so ask its dataset.
            loader = torchdata[0]
            self.between_passes = loader.dataset if has_state(loader.dataset) else None
            # On a stream without state, torchdata skips ahead and then counts those batches twice.
            if self.between_passes is None and _is_stream(loader):
                self.within_pass = None
        elif self.between_passes is None and self.loader is not None and not self.with_workers:
            dataset = self.loader.dataset
            if has_state(dataset):
                self.between_passes = self.within_pass = DatasetState(dataset, _LARGEST_STATE)
        if self.with_workers:  # No state in this process includes the generators of workers.
            self.within_pass = None

    @property
    def stride(self) -> int | None:
        """How many batches of `inner` go into one batch. None if the wrappers allow no seek."""
        inner, stride, _ = _unwrapped(self._data)
        return stride if inner is self.inner else None

    def announce_seek(self, stride: int) -> None:
        """Tell the wrappers that their next pass starts in its middle, and with what stride."""
        for wrapper in _unwrapped(self._data).wrappers:
            if hasattr(type(wrapper), "before_seek"):
                wrapper.before_seek(stride)

    def state_between_passes(self) -> States | None:
        return None if self.between_passes is None else deepcopy(self.between_passes.state_dict())


class _Unwrapped(NamedTuple):
    inner: Iterable[Batch]
    stride: int
    wrappers: list[Any]


def _unwrapped(data: Any) -> _Unwrapped:
    stride, wrappers = 1, []
    while hasattr(type(data), "seeks_through") and (found := data.seeks_through()):
        wrappers.append(data)
        data, stride = found[0], stride * found[1]
    return _Unwrapped(data, stride, wrappers)


def _gives_state(data: Any) -> bool:
    """A wrapper, such as Accelerate's, may have `state_dict` though the loader in it has none."""
    if not has_state(data) or is_a(data, DataLoader):  # Asking torchdata's would start a pass.
        return has_state(data)
    try:
        data.state_dict()
    except (AttributeError, NotImplementedError):
        return False
    return True


def _can_be_steered(loader: DataLoader[Batch]) -> bool:
    if loader.persistent_workers and not can_steer_persistent_workers():
        return False
    return _iterates_as_torch(loader) and loader.in_order


def _iterates_as_torch(part: object) -> bool:
    origin = getattr(getattr(type(part), "__iter__", None), "__module__", "torch.")
    return origin.startswith(("torch.", "torchdata."))


def _is_stream(loader: DataLoader[Batch]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


class DatasetState:
    """A dataset's `state_dict`, or None if it has none that a checkpoint can hold in `most` bytes.

    A DataLoader never asks for it, so a dataset that fails here must still train and be replayed.
    """

    def __init__(self, dataset: Any, most: int) -> None:
        self._dataset, self._most, self._is_usable = dataset, most, has_state(dataset)

    def state_dict(self) -> States | None:
        try:
            state = self._dataset.state_dict() if self._is_usable else None
        except Exception:  # It may have no state until it is iterated.
            return None
        self._is_usable &= _size(state) <= self._most
        return state if self._is_usable else None

    def load_state_dict(self, state: States) -> None:
        self._dataset.load_state_dict(state)


def _size(value: Any) -> float:
    """Roughly, in bytes. It is infinite for anything but plain values, tensors and arrays."""
    if type(value) in (type(None), bool, int, float):
        return 8
    if type(value) in (str, bytes):
        return len(value)
    if type(value) in (list, tuple, set):
        return sum(map(_size, value))
    if isinstance(value, dict) and type(value).__module__ in ("builtins", "collections"):
        return _size([*value.items()])
    holds_objects = getattr(getattr(value, "dtype", None), "hasobject", False)
    return math.inf if holds_objects else getattr(value, "nbytes", math.inf)
