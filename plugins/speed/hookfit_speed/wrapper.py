"""Wrapping a loader without hiding it from the engine or from other plugins here."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hookfit import Batch


class DataWrapper:
    """Passes each iterator of `data` through `change`, and keeps its length and saved state."""

    def __init__(
        self, data: Iterable[Batch], change: Callable[[Iterator[Batch]], Iterator[Batch]]
    ) -> None:
        self.dataset = data  # The engine follows this attribute to find set_epoch and workers.
        self._change = change

    def __iter__(self) -> Iterator[Batch]:
        # Not a generator: a loader must draw its seed now, and not with its first batch.
        return self._change(iter(self.dataset))

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def seeks_through(self) -> tuple[Iterable[Batch], int]:
        """Tells the engine that a resume may seek in the wrapped data, batch for batch."""
        return self.dataset, 1

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            return getattr(self.dataset, name)
        raise AttributeError(name)


def change_wrapped_data(
    data: Iterable[Batch], change: Callable[[Iterable[Batch]], Iterable[Batch]]
) -> Iterable[Batch]:
    """Apply `change` to the data inside any DataWrappers, so plugin order does not matter."""
    if not isinstance(data, DataWrapper):
        return change(data)
    data.dataset = change_wrapped_data(data.dataset, change)
    return data
