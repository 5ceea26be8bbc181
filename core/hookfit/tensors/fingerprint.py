"""Telling whether a batch that is read again is the one that was trained on."""

import ctypes
import weakref
import zlib

import torch
from torch import Tensor

from hookfit.tensors.trees import leaves
from hookfit.values.types import Batch

Marks = list[list[int]]


class Fingerprint:
    """A checksum of each tensor of a batch, with its count of in-place edits, and one of the rest.

    Taking it does not make the host wait for a device. A tensor that is there is copied in the
    background, and its checksum is computed only when `marks` is called.

    Args:
        depth: How far to follow the attributes of objects that are not containers.
    """

    def __init__(self, batch: Batch, depth: int = 2) -> None:
        self._parts: list[tuple[int | _Copy, int]] = []
        self._parts.append((self._add(batch, depth), 0))

    def _add(self, batch: Batch, depth: int) -> int:
        """Note each tensor. Return the checksum of everything else."""
        rest = 0
        for leaf in leaves(batch):
            if isinstance(leaf, Tensor):
                if _has_plain_memory(leaf):
                    content = _checksum(leaf) if leaf.is_cpu else _Copy(leaf)
                    self._parts.append((content, 0 if leaf.is_inference() else leaf._version))
            elif isinstance(leaf, (str, bytes, int, float)):
                rest = zlib.crc32(repr(leaf).encode(), rest)
            elif getattr(getattr(leaf, "dtype", None), "hasobject", False):  # An array of objects.
                self._parts.append((self._add(leaf.tolist(), depth), 0))
            elif hasattr(type(leaf), "tobytes"):
                rest = zlib.crc32(leaf.tobytes(), rest)
            elif depth and not callable(leaf) and hasattr(leaf, "__dict__"):
                self._add(vars(leaf), depth - 1)
        return rest

    def marks(self) -> Marks:
        """The fingerprint as plain numbers. This waits for any copies."""
        for device in {each.device for each, _ in self._parts if isinstance(each, _Copy)}:
            torch.accelerator.synchronize(device)
        marks = [
            [_checksum(each.on_host) if isinstance(each, _Copy) else each, edits]
            for each, edits in self._parts
        ]
        self._parts = [(checksum, edits) for checksum, edits in marks]
        return marks

    def was_edited(self, batch: Batch) -> bool:
        """Whether the same batch has been changed in place since. This does not wait either."""
        now = Fingerprint(batch)._parts
        return len(now) != len(self._parts) or not all(map(_is_unchanged, self._parts, now))


class _Copy:
    """A tensor on its way from a device to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.device, self.source = tensor.device, weakref.ref(tensor)
        self.on_host = tensor.detach().contiguous().to("cpu", non_blocking=True)


def _is_unchanged(then: tuple[int | _Copy, int], now: tuple[int | _Copy, int]) -> bool:
    (old, old_edits), (new, new_edits) = then, now
    if not isinstance(new, _Copy):
        return old == new
    return old_edits == new_edits and (not isinstance(old, _Copy) or old.source() is new.source())


def _checksum(tensor: Tensor) -> int:
    dense = tensor.detach().contiguous()
    return zlib.crc32((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def fingerprint(batch: Batch) -> Marks:
    return Fingerprint(batch).marks()


def _has_plain_memory(tensor: Tensor) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    special = wraps or tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return tensor.layout == torch.strided and not special


def same_batch(batch: Batch, saved: Marks, forgive_edits: bool = False) -> bool:
    """Compare with a saved fingerprint. `forgive_edits` ignores tensors edited in place since."""
    marks = fingerprint(batch)
    return len(marks) == len(saved) and all(
        checksum == saved_checksum or (forgive_edits and edits != saved_edits)
        for (checksum, edits), (saved_checksum, saved_edits) in zip(marks, saved, strict=True)
    )
