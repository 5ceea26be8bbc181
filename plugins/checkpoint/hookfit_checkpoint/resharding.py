"""Reading saved shards in the layout of the model that loads them, on any number of processes."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import get_weights
from hookfit.toolkit import is_sharded, local
from hookfit_checkpoint.shards import Stored, box_of, dims_of


class Layout:
    """Reads this process's share of a stored tensor, or all of it if the model is not sharded."""

    def __init__(self, model: nn.Module) -> None:
        self._weights = get_weights(model, gather=False)
        self._sharded: dict[torch.Size, list[Any]] = defaultdict(list)
        for weight in filter(is_sharded, self._weights.values()):
            self._sharded[weight.shape].append(weight)

    def read(self, stored: Stored) -> Tensor:
        tensor = self._empty(stored)
        stored.read_into(local(tensor), box_of(tensor))
        return tensor

    def _empty(self, stored: Stored) -> Tensor:
        weight = self._weights.get(stored.name)
        if not self._sharded or (weight is not None and not is_sharded(weight)):
            return torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
        if weight is None or weight.shape != stored.shape:
            # An optimizer's or a plugin's tensor, which does not exist yet in this run.
            alike = self._sharded.get(stored.shape, [])
            weight = min(alike, key=lambda each: dims_of(each) != stored.dims, default=None)
        if weight is not None:
            return torch.empty_like(weight, dtype=stored.dtype)

        from torch.distributed.tensor import Replicate, Shard, empty  # Slow to import.

        mesh = next(iter(self._sharded.values()))[0].device_mesh
        dims = stored.dims if len(stored.dims) == mesh.ndim else [None] * mesh.ndim
        placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
        return empty(stored.shape, dtype=stored.dtype, device_mesh=mesh, placements=placements)
