"""Data that hands on the batches of other data."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any


class Relay:
    """Passes each iterator of `data` through `change`, and keeps its length and saved state."""

    def __init__(
        self, data: Iterable[Any], change: Callable[[Iterator[Any]], Iterator[Any]]
    ) -> None:
        self.dataset = data  # The engine follows this name to set_epoch and persistent workers.
        self._change = change

    def __iter__(self) -> Iterator[Any]:
        # Not a generator: a loader draws its seed here, and not with its first batch.
        return self._change(iter(self.dataset))

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name in ("state_dict", "load_state_dict"):
            return getattr(self.dataset, name)
        raise AttributeError(name)


def beneath_relays(data: Iterable[Any], change: Callable[[Any], Iterable[Any]]) -> Iterable[Any]:
    """Apply `change` to the data inside any relays, so that the order of plugins is free."""
    if not isinstance(data, Relay):
        return change(data)
    data.dataset = beneath_relays(data.dataset, change)
    return data
