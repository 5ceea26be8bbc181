"""Reading any re-iterable of batches."""

from collections.abc import Iterable, Iterator
from itertools import repeat
from types import MemberDescriptorType
from typing import Any

from torch.utils.data import DataLoader, Dataset, Sampler

from hookfit.values.attributes import has_method, is_a, own_attributes
from hookfit.values.errors import UsageError
from hookfit.values.types import Batch, Batches

_DATA_ATTRIBUTES = ("sampler", "batch_sampler", "dataset")


def iterate(data: Batches) -> Iterator[Batch]:
    """`iter(data)`, made safe to loop over in pieces: a loader may restart in each `__iter__`.

    Example:
        batches = iterate(loader)
        first, second = list(islice(batches, 4)), list(islice(batches, 4))
    """
    return map(next, repeat(iter(data)))


def length(data: Any) -> int | None:
    """`len(data)`, or None for data that has no length, such as a loader over a stream.

    Example:
        total = length(loader)
    """
    try:
        return len(data)
    except Exception:  # A plain loop never asks. Some loaders know it only once they have started.
        return None


def is_one_shot(data: object) -> bool:
    """Whether a second pass over `data` is sure to be empty. A custom iterator may restart itself.

    Example:
        assert is_one_shot(iter(loader)) and not is_one_shot(loader)
    """
    owner = type(data).__module__
    return isinstance(data, Iterator) and owner.startswith(("builtins", "itertools", "torch."))


def data_parts(*data: object, also: Iterable[str] = ()) -> list[Any]:
    """The given data, followed by the samplers and datasets that it is built of, each once.

    It follows the attributes `sampler`, `batch_sampler`, `dataset` and `datasets`, and those
    named in `also`. These are the objects on which the engine calls `set_epoch`.

    Example:
        shuffles = any(isinstance(part, RandomSampler) for part in data_parts(loader))
    """
    attributes = (*_DATA_ATTRIBUTES, *also)
    found: dict[int, object] = {}
    pending = list(data)
    for part in pending:
        if part is not None and id(part) not in found:
            found[id(part)] = part
            pending += _parts_of(part, attributes)
    return list(found.values())


def _parts_of(data: object, attributes: tuple[str, ...]) -> list[object]:
    """No property is run: one that opens a file would do so before the workers are started."""
    own, kind = own_attributes(data), type(data)
    of_class = [getattr(kind, name, None) for name in attributes]
    parts = [own.get(name) for name in attributes]
    parts += [slot.__get__(data) for slot in of_class if type(slot) is MemberDescriptorType]
    if is_a(datasets := own.get("datasets"), (list, tuple)):
        parts += datasets
    if hasattr(kind, "__getattr__") or any(hasattr(found, "__get__") for found in of_class):
        for value in own.values():  # What it hands out is kept under another name.
            parts += [value] if _is_data(value) else _loaders_in(value)
    return parts


def _loaders_in(value: Any) -> list[object]:
    """The items of a list, tuple or dict of loaders. One of samples is not read past its first."""
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return list(items) if is_a(next(iter(items), None), DataLoader) else []


def _is_data(value: object) -> bool:
    return is_a(value, (DataLoader, Dataset, Sampler)) or has_method(value, "set_epoch")


def empty_error(argument: str) -> UsageError:
    return UsageError(
        f"{argument}= has no batches. Check that its dataset is not empty, that drop_last=True "
        "does not drop the only batch, and that it is not an iterator that was used up."
    )


def one_shot_error(argument: str) -> UsageError:
    return UsageError(
        f"{argument}= can be iterated only once, like a generator, and a second pass needs it. "
        "Pass a DataLoader, a list, or an object whose __iter__ starts again."
    )
