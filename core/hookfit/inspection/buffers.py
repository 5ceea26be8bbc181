"""Undoing what forward passes do to a model's buffers."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_LARGEST_ON_DEVICE = 2**24  # In bytes. The copy of a larger buffer is kept on the CPU.


def modules_with_buffers(roots: Iterable[nn.Module]) -> list[nn.Module]:
    """The submodules that have buffers of their own, each once.

    Example:
        copies = [BufferCopy(module) for module in modules_with_buffers([state.model])]
    """
    found = {
        id(module): module for root in roots for module in root.modules() if len(module._buffers)
    }
    return list(found.values())


def count_edits(tensor: Tensor | None) -> int:
    """How often a tensor has been written to, other than through `.data`. It reads no values.

    Example:
        was_edited = count_edits(weight) != edits_before
    """
    return 0 if tensor is None or is_lazy(tensor) or tensor.is_inference() else tensor._version


class BufferEdits:
    """Tells later which of a module's own buffers have been replaced or written to.

    Example:
        edits = BufferEdits(norm)
        norm(x)
        print(edits.changed())  # {"num_batches_tracked"}, since the others' kernel does not count.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._then = {
            name: (buffer, count_edits(buffer)) for name, buffer in module._buffers.items()
        }

    @property
    def has_large_buffer(self) -> bool:
        """Whether a `BufferCopy` of this module would have to copy a buffer to the CPU."""
        buffers = self.module.buffers(recurse=False)
        return any(_may_be_a_statistic(buffer) and _is_large(buffer) for buffer in buffers)

    def changed(self) -> set[str]:
        """The names of the buffers that have changed since this object was made."""
        then = self._then
        return {
            name
            for name, buffer in self.module._buffers.items()
            if name not in then
            or buffer is not then[name][0]
            or count_edits(buffer) != then[name][1]
        }


@contextmanager
def buffers_kept(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Afterwards, put back each of these modules whose own buffers have changed."""
    copies = [BufferCopy(module) for module in modules]
    try:
        yield
    finally:
        for copy in copies:
            copy.restore()


class BufferCopy(BufferEdits):
    """One module's own buffers and plain attributes, as they are now.

    Args:
        large: Whether to copy the values of buffers of over 16 MiB too.

    Example:
        copy = BufferCopy(norm)
        norm(x)
        copy.restore()
    """

    def __init__(self, module: nn.Module, *, large: bool = True) -> None:
        super().__init__(module)
        self._attributes = dict(vars(module))
        self._buffers = dict(module._buffers.items())
        self._is_lazy = any(
            buffer is not None and is_lazy(buffer) for buffer in self._buffers.values()
        )
        self._shapes = _shapes(module)
        self._values = {
            name: (
                buffer,
                buffer.detach().to("cpu" if _is_large(buffer) else buffer.device, copy=True),
            )
            for name, buffer in self._buffers.items()
            if buffer is not None
            and _may_be_a_statistic(buffer)
            and (large or not _is_large(buffer))
        }

    def was_resized(self) -> bool:
        """Whether a buffer has another shape now, as a table that has grown does."""
        return not self._is_lazy and _shapes(self.module) != self._shapes

    def restore(self) -> None:
        """Put the buffers back and, if any had changed, the attributes too."""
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
            overwrite(buffer, value)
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


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Give a tensor another value in place, unseen by autograd.

    Example:
        overwrite(module.running_mean, saved_mean)
    """
    with torch.inference_mode(tensor.is_inference()):
        is_expanded = 0 in tensor.stride() and not tensor.is_contiguous()
        if (tensor.shape, tensor.dtype) == (value.shape, value.dtype) and not is_expanded:
            tensor.data.copy_(value)
        else:
            tensor.data = value.to(tensor.device, copy=True)


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor has ordinary values: it is not lazy, meta, quantized, nested or sparse.

    Example:
        copies = [buffer.clone() for buffer in model.buffers() if is_dense(buffer)]
    """
    special = is_lazy(tensor) or tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return not special and tensor.layout == torch.strided


def _shapes(module: nn.Module) -> dict[str, torch.Size]:
    buffers = module._buffers.items()
    return {
        name: buffer.shape for name, buffer in buffers if buffer is not None and is_dense(buffer)
    }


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
