"""Keeping a model's buffers as training left them, while hooks may still read and set them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from hookfit.tensors.buffers import BufferCopy, Versions, is_dense, version, with_buffers


class Statistics:
    """Learns which buffers training writes to, such as BatchNorm's, and guards them."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._watched: list[Versions] = []
        self._parameters: list[Tensor] = []
        # The buffers' names, by the module's id: a torchmetrics module's hash keeps changing.
        self._trained: dict[int, set[str]] = {}

    def start(self) -> None:
        self._watched = list(map(Versions, with_buffers(self._roots)))
        self._parameters = [each for root in self._roots for each in root.parameters()]

    def training_pauses(self) -> None:
        for each in self._watched:
            if changed := each.changed():
                self._trained.setdefault(id(each.module), set()).update(changed)

    def training_goes_on(self) -> None:
        self._watched = [Versions(each.module) for each in self._watched]

    @contextmanager
    def kept_from_hooks(self) -> Iterator[None]:
        """Undo a hook's forward passes, but not what it loads, resets or sets on purpose."""
        copies = [BufferCopy(w.module) for w in self._watched if id(w.module) in self._trained]
        weights = list(map(version, self._parameters)) if copies else []
        try:
            yield
        finally:
            copies = [each for each in copies if self._changed_as_in_training(each)]
            if copies and list(map(version, self._parameters)) == weights:
                for each in copies:
                    each.restore()

    def _changed_as_in_training(self, copy: BufferCopy) -> bool:
        changed = copy.changed()
        if not changed or not changed <= self._trained[id(copy.module)]:
            return False
        return not all(_is_cleared(copy.module._buffers[name]) for name in changed)

    @contextmanager
    def kept_from_validation(self, roots: Sequence[nn.Module]) -> Iterator[Callable[[], None]]:
        """Undo what validation's batches do. Call the given function after the last batch.

        A buffer that only validation writes to, such as a count of hits, keeps its value until
        the context ends, so that record hooks can read it.
        """
        copies = [BufferCopy(m, large=id(m) in self._trained) for m in with_buffers(roots)]
        parents = [(m, dict(vars(m))) for root in roots for m in root.modules() if len(m._modules)]
        counts: list[tuple[BufferCopy, Versions, dict[str, object]]] = []

        def end_batches() -> None:
            resized = {id(each.module) for each in copies if each.was_resized()}
            while copies:
                copy = copies.pop()
                key = id(copy.module)
                if key not in self._trained and key not in resized and copy.changed():
                    counts.append((copy, Versions(copy.module), dict(vars(copy.module))))
                else:
                    copy.restore()
            # The length of a table that has grown may be noted in a module further out.
            for parent, attributes in parents if resized else ():
                if any(id(each) in resized for each in parent.modules()):
                    vars(parent).update({k: v for k, v in attributes.items() if type(v) is int})

        try:
            yield end_batches
        finally:
            end_batches()
            for copy, after_batches, attributes in counts:  # Leave what a hook has set since.
                if not after_batches.changed() and copy.restore_buffers():
                    copy.restore_attributes(unless_set_since=attributes)


def _is_cleared(buffer: Tensor | None) -> bool:
    return buffer is None or (is_dense(buffer) and not buffer.any())
