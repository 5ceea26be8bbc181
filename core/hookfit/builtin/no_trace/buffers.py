"""Keeping a model's buffers as training left them, while hooks may still read and set them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from hookfit.toolkit import BufferCopy, BufferEdits, count_edits, is_dense, modules_with_buffers


class TrainedBuffers:
    """Learns which buffers training writes to, such as BatchNorm's, and guards them."""

    def __init__(self, roots: Sequence[nn.Module]) -> None:
        self._roots = roots
        self._watched = list(map(BufferEdits, modules_with_buffers(roots)))
        self._parameters = [parameter for root in roots for parameter in root.parameters()]
        self._since_first_remembered: dict[int, BufferEdits] = {}
        # The buffers' names, by the module's id: a torchmetrics module's hash keeps changing.
        self._trained: dict[int, set[str]] = {}

    def remember(self) -> Callable[[], None]:
        """A function that puts the buffers back as they are now. It is called in every step."""
        copies = []
        for module in modules_with_buffers(self._roots):
            edits = self._since_first_remembered.get(id(module))
            if edits is None:
                self._since_first_remembered[id(module)] = BufferEdits(module)
            elif edits.has_large_buffer and not edits.changed():
                continue  # A large table that training has never written to is not worth a copy.
            copies.append(BufferCopy(module))

        def restore() -> None:
            for copy in copies:
                copy.restore()

        return restore

    def training_pauses(self) -> None:
        for watched in self._watched:
            if changed := watched.changed():
                self._trained.setdefault(id(watched.module), set()).update(changed)

    def training_goes_on(self) -> None:
        self._watched = [BufferEdits(watched.module) for watched in self._watched]

    @contextmanager
    def kept_from_hooks(self) -> Iterator[None]:
        """Undo a hook's forward passes, but not what it loads, resets or sets on purpose."""
        copies = [BufferCopy(w.module) for w in self._watched if id(w.module) in self._trained]
        weights = list(map(count_edits, self._parameters)) if copies else []
        try:
            yield
        finally:
            copies = [copy for copy in copies if self._changed_as_in_training(copy)]
            if copies and list(map(count_edits, self._parameters)) == weights:
                for copy in copies:
                    copy.restore()

    def _changed_as_in_training(self, copy: BufferCopy) -> bool:
        changed = copy.changed()
        if not changed or not changed <= self._trained[id(copy.module)]:
            return False
        return not all(_is_cleared(getattr(copy.module, name)) for name in changed)

    @contextmanager
    def kept_from_validation(self, roots: Sequence[nn.Module]) -> Iterator[Callable[[], None]]:
        """Undo what validation's batches do. Call the given function after the last batch.

        A buffer that only validation writes to, such as a count of hits, keeps its value until
        the context ends, so that record hooks can read it.
        """
        copies = [BufferCopy(m, large=id(m) in self._trained) for m in modules_with_buffers(roots)]
        modules = (module for root in roots for module in root.modules())
        parents = [(module, dict(vars(module))) for module in modules if _has_children(module)]
        counts: list[tuple[BufferCopy, BufferEdits, dict[str, object]]] = []

        def end_batches() -> None:
            resized = {id(copy.module) for copy in copies if copy.was_resized()}
            while copies:
                copy = copies.pop()
                key = id(copy.module)
                if key not in self._trained and key not in resized and copy.changed():
                    counts.append((copy, BufferEdits(copy.module), dict(vars(copy.module))))
                else:
                    copy.restore()
            # The length of a table that has grown may be noted in a module further out.
            for parent, attributes in parents:
                if resized and any(id(module) in resized for module in parent.modules()):
                    vars(parent).update({k: v for k, v in attributes.items() if type(v) is int})

        try:
            yield end_batches
        finally:
            end_batches()
            for copy, after_batches, attributes in counts:  # Leave what a hook has set since.
                if not after_batches.changed() and copy.restore_buffers():
                    copy.restore_attributes(unless_set_since=attributes)


def _has_children(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_cleared(buffer: Tensor | None) -> bool:
    return buffer is None or (is_dense(buffer) and not buffer.any())
