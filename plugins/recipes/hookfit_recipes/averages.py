"""The averaged copy of a model's tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit import get_weights


class Averages:
    """Averages by plain name. Tied names share one, and a sharded tensor's is sharded too.

    Attributes:
        followed: Names that are copied, because they cannot be averaged: counters, and buffers
            such as attention masks, whose infinities would turn into NaN.
    """

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.followed: list[str] = []
        self._averaged: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._copied: list[tuple[Tensor, Callable[[], Tensor]]] = []
        self._lazy: list[Tensor] = []
        self._plain_names: dict[str, str] = {}

    @torch.no_grad()
    def attach(self, model: nn.Module) -> None:
        """Pair each of the model's tensors with its average, starting those that have none."""
        self.detach()
        self._lazy = [each for each in (*model.parameters(), *model.buffers()) if is_lazy(each)]
        named = self.live(model)
        # A module may put a new tensor in a buffer's place, so those are looked up each time.
        readers: dict[Tensor, Callable[[], Tensor]] = {
            buffer: partial(getattr, module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        }
        made: dict[Tensor, Tensor] = {}
        earlier, self.tensors = self.tensors, {}
        for name, live in named.items():
            if live not in made:
                smooth = live.is_floating_point() or live.is_complex()
                dtype = torch.promote_types(live.dtype, torch.float32) if smooth else live.dtype
                made[live] = average = live.detach().to(dtype, copy=True)
                if name in earlier:
                    _overwrite(average, earlier[name])
                elif not smooth or (live in readers and not _local(live).isfinite().all()):
                    self.followed = [*self.followed, name]
                pairs = self._copied if name in self.followed else self._averaged
                pairs.append((_local(average), readers.get(live) or partial(_local, live)))
            self.tensors[name] = made[live]

    def detach(self) -> None:
        """Let go of the model."""
        self._averaged, self._copied, self._lazy = [], [], []

    @torch.no_grad()
    def update(self, model: nn.Module, decay: float) -> None:
        averages, current = [], []
        for average, read in self._averaged:
            live = _local(read())
            if live.dtype == average.dtype:
                averages.append(average)
                current.append(live)
            else:  # One at a time, so that no second fp32 copy of the model exists.
                average.lerp_(live.to(average.dtype), 1 - decay)
        if averages:
            torch._foreach_lerp_(averages, current, 1 - decay)
        for average, read in self._copied:
            average.copy_(_local(read()))
        if not self.tensors or not all(map(is_lazy, self._lazy)):
            self.attach(model)

    def whole(self) -> dict[str, Tensor]:
        """The averages, with sharded ones gathered on the CPU."""
        gathered: dict[Tensor, Tensor] = {}
        for each in dict.fromkeys(self.tensors.values()):
            gathered[each] = each.full_tensor().cpu() if hasattr(each, "full_tensor") else each
        return {name: gathered[each] for name, each in self.tensors.items()}

    def live(self, model: nn.Module) -> dict[str, Tensor]:
        """The parameters and saved buffers themselves, by the names that `get_weights` gives."""
        saved = {
            k: each for k, each in model.state_dict(keep_vars=True).items() if not is_lazy(each)
        }
        if saved.keys() != self._plain_names.keys():  # Seldom, since it gathers a sharded model.
            self._plain_names = dict(zip(saved, get_weights(model), strict=True))
        own = {id(each) for each in (*model.parameters(), *model.buffers()) if not each.is_sparse}
        return {self._plain_names[key]: each for key, each in saved.items() if id(each) in own}

    @contextmanager
    def swapped_into(self, model: nn.Module) -> Iterator[None]:
        """Give the model the averages for a while."""
        names = {live: name for name, live in self.live(model).items() if name in self.tensors}
        kept = {name: live.detach().clone() for live, name in names.items()}
        try:
            for live, name in names.items():
                _overwrite(live, self.tensors[name])
            yield
        finally:
            # Looked up again: that also makes FSDP drop the averages that it has gathered.
            for name, live in self.live(model).items():
                if name in kept:
                    _overwrite(live, kept[name])


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[no-any-return]


@torch.no_grad()
def _overwrite(target: Any, value: Tensor) -> None:
    if hasattr(target, "placements") and not hasattr(value, "placements"):
        from torch.distributed.tensor import distribute_tensor  # Slow to import, and rarely needed.

        mesh, placements = target.device_mesh, target.placements
        value = distribute_tensor(value.to(target.device), mesh, placements, src_data_rank=None)
    _local(target).copy_(_local(value))
