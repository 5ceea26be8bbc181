"""The iterator in which a DataLoader keeps its persistent workers. torch keeps it private."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


def kept_iterator_name(loader: DataLoader[Any]) -> str | None:
    """The attribute for that iterator. If torch renames it, it is found once it holds one."""
    attributes = vars(loader)
    if "_iterator" in attributes:
        return "_iterator"
    names = (name for name, value in attributes.items() if issubclass(type(value), Iterator))
    return next(names, None)


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator that holds a loader's persistent workers, or None if they have not started.

    Example:
        is_warm = kept_iterator(loader) is not None
    """
    name = kept_iterator_name(loader)
    return None if name is None else vars(loader)[name]


def forget_workers(loader: DataLoader[Any]) -> None:
    """Make the loader's next pass start new workers. The old ones serve whoever still iterates.

    Example:
        forget_workers(loader)  # Or else iter(loader) would restart the pass that is under way.
    """
    if name := kept_iterator_name(loader):
        vars(loader)[name] = None
