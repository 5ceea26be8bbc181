"""Undoing what forward passes do to a model's buffers."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_LARGEST_ON_DEVICE = 2**24  # In bytes. The copy of a larger buffer is kept on the CPU.


def with_buffers(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The submodules that have buffers of their own, each once."""
    found = {id(each): each for root in roots for each in root.modules() if len(each._buffers)}
    return list(found.values())


def buffer_versions(module: nn.Module) -> list[tuple[int, int]]:
    """A value that changes when a buffer is replaced or written to. It reads no tensor."""
    return [
        (id(each), 0 if is_lazy(each) or each.is_inference() else each._version)
        for each in module.buffers(recurse=False)
    ]


@contextmanager
def buffers_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards, put back each of these modules whose own buffers have changed."""
    restore = remember_buffers(modules)
    try:
        yield
    finally:
        restore()


def remember_buffers(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """A function that puts back each of these modules whose own buffers have changed."""
    kept = [_Kept(module) for module in modules]

    def restore() -> None:
        for each in kept:
            each.restore()

    return restore


def has_large_buffer(module: nn.Module) -> bool:
    """Whether remembering this module's buffers takes a copy to the CPU."""
    return any(_may_be_a_statistic(b) and _is_large(b) for b in module.buffers(recurse=False))


class _Kept:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attributes = dict(vars(module))
        self._buffers = dict(module._buffers.items())
        self._is_lazy = any(map(is_lazy, module.buffers(recurse=False)))
        self._values = {
            name: each.detach().to("cpu" if _is_large(each) else each.device, copy=True)
            for name, each in self._buffers.items()
            if each is not None and _may_be_a_statistic(each)
        }

    def restore(self) -> None:
        module, now = self._module, dict(self._module._buffers.items())
        written = [name for name, value in self._values.items() if _differs(self._get(name), value)]
        replaced = [name for name in now if now[name] is not self._buffers.get(name)]
        if self._is_lazy or not (written or replaced):
            return
        for name in written:
            buffer, value = self._get(name), self._values[name]
            if buffer.shape == value.shape:
                buffer.data.copy_(value)
            else:
                buffer.data = value.to(buffer.device)
        for name in replaced:
            if name in self._buffers:
                module._buffers[name] = self._buffers[name]
            else:
                delattr(module, name)
        # Plain attributes often describe the buffers, as the length of a cached table does.
        for name in vars(module).keys() - self._attributes.keys():
            del vars(module)[name]
        vars(module).update(self._attributes)

    def _get(self, name: str) -> Tensor:
        buffer = self._buffers[name]
        assert buffer is not None
        return buffer


def _is_large(buffer: Tensor) -> bool:
    return buffer.nbytes > _LARGEST_ON_DEVICE


def _may_be_a_statistic(buffer: Tensor) -> bool:
    if type(buffer) is not Tensor or buffer.layout != torch.strided:
        return False
    if buffer.is_meta or buffer.is_quantized or buffer.is_nested:
        return False
    # Large integer buffers are quantized weights or masks, and too costly to copy.
    return buffer.is_floating_point() or not _is_large(buffer)


def _differs(buffer: Tensor, value: Tensor) -> bool:
    return not torch.equal(buffer.to(value.device), value)
