"""A model's own tensors by name, whether they are whole or sharded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit import get_weights
from hookfit.toolkit import is_sharded, local


@dataclass(frozen=True, eq=False)
class Place:
    """Where a model keeps a tensor.

    A parameter is its own `owner`, so it is recognized after pruning or an adapter has renamed
    it. A buffer is known by its module and attribute, because a module may assign it a new tensor.
    """

    owner: Tensor | nn.Module
    attribute: str = ""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Place):
            return NotImplemented
        return self.owner is other.owner and self.attribute == other.attribute

    def __hash__(self) -> int:
        return hash((id(self.owner), self.attribute))

    def read(self) -> Tensor:
        owner: Any = self.owner
        # This runs for every tensor in every step, and Module.__getattr__ is slow.
        tensor: Tensor = owner._buffers[self.attribute] if self.attribute else owner
        return tensor


class LiveTensors:
    """The parameters and saved buffers of a model, by the names that `get_weights` gives.

    Attributes:
        places: By name. Tied names have equal places. Lazy and sparse tensors are left out.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._plain_names: dict[str, str] = {}
        self.refresh()

    def refresh(self) -> None:
        """Look the tensors up again. That also makes FSDP drop those that it has gathered."""
        everything = self.model.state_dict(keep_vars=True)
        saved = {key: each for key, each in everything.items() if not is_lazy(each)}
        if list(saved) != list(self._plain_names):
            self._plain_names = dict(zip(saved, get_weights(self.model, gather=False), strict=True))
        self._modules = list(self.model.modules())
        by_id = {id(each): Place(each) for each in self.model.parameters()}
        for module in self._modules:
            for attribute, buffer in module.named_buffers(recurse=False):
                by_id.setdefault(id(buffer), Place(module, attribute))
        self.places = {
            self._plain_names[key]: by_id[id(each)]
            for key, each in saved.items()
            if id(each) in by_id and not each.is_sparse
        }
        self._lazy = [each for each in everything.values() if is_lazy(each)]
        self._members = self._list_members()
        self._overriding = [
            each for each in self._modules if type(each).train is not nn.Module.train
        ]
        self._merged: tuple[list[nn.Module], set[str]] = [], set()

    def merged_names(self) -> set[str]:
        """The tensors that differ from train mode now, because an adapter has merged into them."""
        in_eval = [each for each in self._overriding if not each.training]
        if in_eval != self._merged[0]:
            # get_weights gives a copy for such a tensor, and the tensor itself for any other.
            weights = get_weights(self.model, gather=False) if in_eval else {}
            tensors = {name: place.read() for name, place in self.places.items() if name in weights}
            unsharded = {name: each for name, each in tensors.items() if local(each) is each}
            names = {
                name
                for name, each in unsharded.items()
                if each.data_ptr() != weights[name].data_ptr()
            }
            self._merged = in_eval, names
        return self._merged[1]

    def are_current(self) -> bool:
        """Whether no module, parameter or buffer has come or gone since `refresh`."""
        return all(map(is_lazy, self._lazy)) and self._members == self._list_members()

    def _list_members(self) -> list[object]:
        # This runs in every step, so it reads the modules' own dicts: the public iterators take
        # ten times as long.
        members: list[object] = []
        for module in self._modules:
            members += map(id, module._modules.values())
            if module._parameters:
                members += module._parameters.keys()  # A scripted module's dict has no __iter__.
                members += map(id, module._parameters.values())
            if module._buffers:
                members += [name for name, each in module._buffers.items() if each is not None]
        return members


@torch.no_grad()
def overwrite(target: Any, value: Tensor) -> None:
    """Copy `value` into `target`. A sharded target takes its shard of a whole value."""
    if is_sharded(target) and not is_sharded(value):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, and rarely needed.

        mesh, placements = target.device_mesh, target.placements
        value = distribute_tensor(value.to(target.device), mesh, placements, src_data_rank=None)
    local(target).copy_(local(value))
