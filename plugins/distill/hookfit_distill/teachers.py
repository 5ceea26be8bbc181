"""The teachers during a run: frozen, on the device, and asked about each batch."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import Output, State, UsageError, preserve_rng
from hookfit_distill.cache import Cache, describe_source
from hookfit_distill.taps import Taps
from hookfit_distill.task import is_encoder_decoder


class Teachers:
    """Makes the teachers ready for a run, and has the run's end undo that.

    Args:
        forward: The caller's `teacher_forward`.
        layers: The modules whose outputs are wanted. With several teachers, a name starts with
            its teacher's index.
        cache_bytes: None for no cache.
    """

    def __init__(
        self,
        state: State,
        models: Sequence[nn.Module],
        forward: Callable[[nn.Module, Any], Any] | None,
        layers: list[str],
        cache_bytes: int | None,
    ) -> None:
        self._models, self._forward = models, forward
        root = nn.ModuleList(models)
        _check_separate(root, state.model)
        if len(models) == 1:
            self._taps = Taps(models[0], layers, "the teacher")
        else:
            self._taps = Taps(root, layers, "the list of teachers")
        state.add_cleanup(self._taps.remove)
        self._plain = forward is None and state.loss is not None
        # Models of Transformers take labels only to compute a loss, unless they have a decoder
        # that is fed with them.
        self._needs_labels = any(
            not hasattr(model, "config") or is_encoder_decoder(model) for model in models
        )

        student = set(state.model.modules())
        self._shared = [module for module in root.modules() if module in student]
        own = [module for module in root.modules() if module not in student]
        state.add_cleanup(_remember_modes(own))
        self._freeze()()
        for model in models:
            first = next(chain(model.parameters(), model.buffers()), None)
            if first is not None and first.device != state.device:  # Else it may span devices.
                model.to(state.device)
        self.cache = Cache(cache_bytes, describe_source(root, layers)) if cache_bytes else None

    def answer(self, state: State, batch: Any) -> tuple[list[Any], list[Tensor]]:
        """Each teacher's prediction, and the output of each of the layers."""
        if self._plain:
            batch = self._without_labels(batch)
        # A forward= that draws noise then draws the same again for the student.
        with torch.no_grad(), nullcontext() if self._plain else preserve_rng(state.device):
            if self.cache:
                parts = self.cache.answer(state, batch, lambda some: self._ask(state, some))
            else:
                parts = self._ask(state, batch)
        # Autocast keeps its copies of weights. The teacher's would only take memory, and those of
        # a layer inside forward= would reach the student without a gradient.
        torch.clear_autocast_cache()
        return parts[: len(self._models)], parts[len(self._models) :]

    def _without_labels(self, batch: Any) -> Any:
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            return (batch[0],)
        if isinstance(batch, Mapping) and not self._needs_labels:
            return {key: value for key, value in batch.items() if key != "labels"}
        return batch

    def _freeze(self) -> Callable[[], None]:
        """Eval mode. Returns how to give the student back the modes of the layers it shares."""
        restore = _remember_modes(self._shared)
        for model in self._models:
            model.eval()
        return restore

    def _ask(self, state: State, batch: Any) -> list[Any]:
        thawed = self._shared or any(model.training for model in self._models)
        restore = self._freeze() if thawed else None
        try:
            with self._taps.listening() as layers:
                results = [(self._forward or state.forward)(each, batch) for each in self._models]
        except IndexError as error:
            raise UsageError(
                f"The teacher failed on a batch: {error}. If it has fewer classes or a smaller "
                "vocabulary than the student, use one that has the same."
            ) from error
        finally:
            if restore:
                restore()
        return [*map(prediction_of, results), *layers]


def prediction_of(result: Any) -> Any:
    prediction = result.prediction if isinstance(result, Output) else result
    return (
        prediction if isinstance(prediction, Tensor) else getattr(prediction, "logits", prediction)
    )


def _remember_modes(modules: list[nn.Module]) -> Callable[[], None]:
    modes = [(module, module.training) for module in modules]

    def restore() -> None:
        for module, training in modes:
            module.training = training

    return restore


def _check_separate(teachers: nn.Module, student: nn.Module) -> None:
    changing = {id(parameter) for parameter in student.parameters() if parameter.requires_grad}
    for module in student.modules():
        if module.training and getattr(module, "track_running_stats", False):
            changing.update(map(id, module.buffers(recurse=False)))
    for name, tensor in chain(teachers.named_parameters(), teachers.named_buffers()):
        if id(tensor) in changing:
            raise UsageError(
                f"The teacher shares {name.partition('.')[2]!r} with the student, so training "
                "would change it. Give one of them a copy: copy.deepcopy(...)."
            )


def check_vocabularies(models: Sequence[nn.Module], student: nn.Module) -> None:
    def size(model: nn.Module) -> Any:
        return getattr(getattr(model, "config", None), "vocab_size", None)

    for model in models:
        if size(model) and size(student) and size(model) != size(student):
            raise UsageError(
                f"The teacher has a vocabulary of {size(model)} tokens and the student one of "
                f"{size(student)}. Build the student for the teacher's tokenizer. If the sizes "
                "differ only by padding, cut or pad the teacher's logits in teacher_forward=."
            )
