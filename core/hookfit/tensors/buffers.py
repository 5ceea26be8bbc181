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


def version(tensor: Tensor | None) -> int:
    """How often a tensor has been written to, other than through `.data`. It reads no values."""
    return 0 if tensor is None or is_lazy(tensor) or tensor.is_inference() else tensor._version


class Versions:
    """Tells later which of a module's own buffers have been replaced or written to."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._then = {name: (each, version(each)) for name, each in module._buffers.items()}

    def changed(self) -> set[str]:
        then = self._then
        return {
            name
            for name, each in self.module._buffers.items()
            if name not in then or each is not then[name][0] or version(each) != then[name][1]
        }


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
    copies = [BufferCopy(module) for module in modules]

    def restore() -> None:
        for each in copies:
            each.restore()

    return restore


def has_large_buffer(module: nn.Module) -> bool:
    """Whether remembering this module's buffers takes a copy to the CPU."""
    return any(_may_be_a_statistic(b) and _is_large(b) for b in module.buffers(recurse=False))


class BufferCopy(Versions):
    """One module's own buffers and plain attributes, as they are now.

    Args:
        large: Whether to copy the values of large buffers too.
    """

    def __init__(self, module: nn.Module, *, large: bool = True) -> None:
        super().__init__(module)
        self._attributes = dict(vars(module))
        self._buffers = dict(module._buffers.items())
        self._is_lazy = any(each is not None and is_lazy(each) for each in self._buffers.values())
        self._shapes = _shapes(module)
        self._values = {
            name: (each, each.detach().to("cpu" if _is_large(each) else each.device, copy=True))
            for name, each in self._buffers.items()
            if each is not None and _may_be_a_statistic(each) and (large or not _is_large(each))
        }

    def was_resized(self) -> bool:
        return not self._is_lazy and _shapes(self.module) != self._shapes

    def restore(self) -> None:
        if self.restore_buffers():
            self.restore_attributes()

    def restore_buffers(self) -> bool:
        """Put the buffers back, and say whether any had changed."""
        if self._is_lazy:
            return False
        module, now = self.module, dict(self.module._buffers.items())
        written = [pair for pair in self._values.values() if _differs(*pair)]
        replaced = [name for name in now if now[name] is not self._buffers.get(name)]
        for buffer, value in written:
            write(buffer, value)
        for name in replaced:
            if name in self._buffers:
                module._buffers[name] = self._buffers[name]
            else:
                delattr(module, name)
        return bool(written or replaced)

    def restore_attributes(self, unless_set_since: dict[str, object] | None = None) -> None:
        """Plain attributes often describe the buffers, as the length of a cached table does."""
        live = vars(self.module)
        for name, value in dict(unless_set_since or live).items():
            if name in live and live[name] is value:
                if name in self._attributes:
                    live[name] = self._attributes[name]
                else:
                    del live[name]


def write(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor another value in place, unseen by autograd."""
    with torch.inference_mode(tensor.is_inference()):
        is_expanded = 0 in tensor.stride() and not tensor.is_contiguous()
        if (tensor.shape, tensor.dtype) == (value.shape, value.dtype) and not is_expanded:
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)


def is_dense(tensor: Tensor) -> bool:
    special = is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return not special and tensor.layout == torch.strided


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    buffers = module._buffers.items()
    return {name: each.shape for name, each in buffers if each is not None and is_dense(each)}


def _is_large(buffer: Tensor) -> bool:
    return buffer.nbytes > _LARGEST_ON_DEVICE


def _may_be_a_statistic(buffer: Tensor) -> bool:
    if type(buffer) is not Tensor or not is_dense(buffer):
        return False
    # Large integer buffers are quantized weights or masks, and too costly to copy.
    return buffer.is_floating_point() or not _is_large(buffer)


def _differs(buffer: Tensor, value: Tensor) -> bool:
    now = buffer.detach().to(value.device)
    if (now.shape, now.dtype) != (value.shape, value.dtype):
        return True
    # NaN is not equal to itself, so a buffer that holds one needs a second look.
    return not (torch.equal(now, value) or ((now == value) | (now.isnan() & value.isnan())).all())
