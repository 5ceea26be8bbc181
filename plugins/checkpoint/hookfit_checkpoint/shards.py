"""Sharded tensors in files: the shard that each process writes, and reading any part back."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hookfit.toolkit import is_sharded, local, read_json
from hookfit_checkpoint import tensorfile
from hookfit_checkpoint.manifest import damaged

SHARDS = "hookfit.shards"

Box = tuple[tuple[int, int], ...]  # A part of a tensor: its start and stop in each dimension.
Dims = list[int | None]  # For each dimension of a mesh, the tensor's dimension that it divides.

_BLOCK_BYTES = 16 << 20
_ENTRIES = {str: {"shape": [int], "box": [[int]], "dims": [(int, None)]}}


def box_of(tensor: Any) -> Box:
    """Where this process's shard lies in the whole tensor."""
    if not is_sharded(tensor):
        return tuple((0, size) for size in tensor.shape)
    (chunk,) = tensor.__create_chunk_list__()  # The protocol of torch.distributed.checkpoint.
    return tuple((at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def dims_of(tensor: Any) -> Dims:
    return [getattr(placement, "dim", None) for placement in tensor.placements]


def own_shards(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], str]:
    """The shards that this process writes, and the JSON text that says where each belongs."""
    shards, entries = {}, {}
    for name, each in tensors.items():
        if is_sharded(each):
            tensor = _summed(each)
            shard, box = local(tensor), box_of(tensor)
            if not _is_first_replica(tensor):  # Another process writes the same values.
                shard, box = shard.new_empty(0), ((0, 0),)
            shards[name] = shard
            entries[name] = {"shape": tensor.shape, "box": box, "dims": dims_of(tensor)}
    return shards, json.dumps(entries, separators=(",", ":"))


def _summed(tensor: Any) -> Any:
    """`tensor` without partial placements, whose values are still to be added up."""
    from torch.distributed.tensor import Replicate  # Slow to import, and rarely needed.

    placements = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    is_same = placements == tuple(tensor.placements)
    return tensor if is_same else tensor.redistribute(placements=placements)


def _is_first_replica(tensor: Any) -> bool:
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return not any(index and placement.is_replicate() for index, placement in places)


@dataclass
class Stored:
    """A tensor whose shards are in files, and have not been read."""

    name: str
    shape: torch.Size
    dtype: torch.dtype
    dims: Dims
    shards: list[tuple[Path, Box]]

    def read_into(self, target: Tensor, box: Box) -> None:
        """Fill `target` with the part `box`, from those files that hold some of it."""
        for path, held in self.shards:
            common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, held, strict=True))
            if not _is_empty(common):
                shard = tensorfile.read_one(path, self.name)
                target[_slices(common, box)] = shard[_slices(common, held)]

    def blocks(self) -> Iterator[Tensor]:
        """The whole tensor, a few rows at a time."""
        rest = tuple((0, size) for size in self.shape[1:])
        rows = max(_BLOCK_BYTES // max(self.shape[1:].numel() * self.dtype.itemsize, 1), 1)
        height = self.shape[0] if self.shape else 1
        for start in range(0, height, rows):
            box = ((start, min(start + rows, height)), *rest) if self.shape else ()
            block = torch.empty([b - a for a, b in box], dtype=self.dtype, device="cpu")
            self.read_into(block, box)
            yield block


def _is_empty(box: Box) -> bool:
    return any(start >= stop for start, stop in box)


def _slices(part: Box, box: Box) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(part, box, strict=True))


def read(paths: Sequence[Path]) -> tuple[dict[str, Tensor | Stored], dict[str, str]]:
    """The tensors of all processes' files, rank 0's first, and the metadata of rank 0's.

    Whole tensors are memory-mapped, and sharded ones are `Stored`, so this reads only headers.
    """
    first, metadata = tensorfile.read(paths[0])
    entries = _entries(paths[0], metadata.pop(SHARDS, "{}"))
    shards: dict[str, list[tuple[Path, Box]]] = defaultdict(list)
    for path in paths if entries else ():
        for name, entry in _entries(path, tensorfile.read_metadata(path)[SHARDS]).items():
            box = tuple((start, stop) for start, stop in entry["box"])
            if not _is_empty(box):
                shards[name].append((path, box))
    tensors: dict[str, Tensor | Stored] = dict(first)
    for name, entry in entries.items():
        shape = torch.Size(entry["shape"])
        if not _cover(shape, [box for _, box in shards[name]]):
            where = paths[0].parent if len(paths) > 1 else paths[0]
            raise damaged(where, f"its shards do not make up the whole of the tensor {name!r}")
        tensors[name] = Stored(name, shape, first[name].dtype, entry["dims"], shards[name])
    return tensors, metadata


def _entries(path: Path, text: str) -> Any:
    return read_json(text.encode(), _ENTRIES, damaged=partial(damaged, path))


def _cover(shape: torch.Size, boxes: Sequence[Box]) -> bool:
    """Whether the boxes are the cells of a grid that covers `shape`, each exactly once."""
    if not shape.numel() or not boxes:
        return not shape.numel()
    cuts = [sorted({box[dim] for box in boxes}) for dim in range(len(shape))]
    return len(set(boxes)) == len(boxes) == math.prod(map(len, cuts)) and all(
        before[1] == after[0]
        for spans, size in zip(cuts, shape, strict=True)
        for before, after in pairwise([(0, 0), *spans, (size, size)])
    )
