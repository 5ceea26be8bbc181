"""Running the teachers: in eval mode, without gradients, and on the run's device."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hookfit import Batch, Output, State, UsageError, preserve_rng
from hookfit.toolkit import uncompiled
from hookfit_distill.adapter_off import AdapterOff, Switch
from hookfit_distill.cache import Cache, teacher_digest
from hookfit_distill.layer_outputs import LayerOutputs
from hookfit_distill.task import is_encoder_decoder


class Teachers:
    """The teachers of one run. Their modes are restored and their hooks removed as it ends.

    Args:
        forward: The caller's `teacher_forward`.
        layers: The modules whose outputs are wanted. With several teachers, a name starts with
            its teacher's index.
        cache_bytes: None for no cache.
    """

    def __init__(
        self,
        state: State,
        teachers: Sequence[nn.Module | AdapterOff],
        forward: Callable[[nn.Module, Any], Any] | None,
        layers: list[str],
        cache_bytes: int | None,
    ) -> None:
        models = models_of(teachers, state.model)
        self._models, self._forward = models, forward
        root = nn.ModuleList(models)
        self._contexts = [
            Switch(each, state.model).off if isinstance(each, AdapterOff) else nullcontext
            for each in teachers
        ]
        for each in teachers:
            _check_shares_only_frozen(each, state.model)
        if len(models) == 1:
            self._layers = LayerOutputs(models[0], layers, "the teacher")
        else:
            self._layers = LayerOutputs(root, layers, "the list of teachers")
        state.add_cleanup(self._layers.remove)
        self._default_forward = forward is None and state.loss is not None
        # A Transformers model uses labels only for its loss, which the teacher need not compute.
        # An encoder-decoder is the exception: it makes its decoder's input from them.
        self._needs_labels = any(
            not hasattr(model, "config") or is_encoder_decoder(model) for model in models
        )

        student = set(state.model.modules())
        self._shared = [module for module in root.modules() if module in student]
        state.add_cleanup(_remember_modes(list(root.modules())))
        self._to_eval_mode()()
        _move(models, state)
        self.cache = None
        if cache_bytes:
            adapters = [each for each in state.model.parameters() if each.requires_grad]
            self.cache = Cache(cache_bytes, teacher_digest(root, layers, adapters))

    def answer(self, state: State, batch: Batch) -> tuple[list[Any], list[Tensor]]:
        """Each teacher's prediction, and the output of each of the layers."""
        if self._default_forward:
            batch = self._without_labels(batch)
        # Restore the generators, so that a forward= that draws noise gives the student the same.
        with (
            torch.no_grad(),
            nullcontext() if self._default_forward else preserve_rng(state.device),
        ):
            if self.cache:
                parts = self.cache.answer(state, batch, lambda some: self._ask(state, some))
            else:
                parts = self._ask(state, batch)
        # Autocast caches the weights that it has cast. The teacher's would waste memory. Worse, a
        # layer that forward= uses for both models would reuse a cast that was made under no_grad.
        torch.clear_autocast_cache()
        return parts[: len(self._models)], parts[len(self._models) :]

    def _without_labels(self, batch: Batch) -> Batch:
        if isinstance(batch, (tuple, list)) and len(batch) == 2:
            return (batch[0],)
        if isinstance(batch, Mapping) and not self._needs_labels:
            return {key: value for key, value in batch.items() if key != "labels"}
        return batch

    def _to_eval_mode(self) -> Callable[[], None]:
        """Put the teachers in eval mode. The result restores the layers shared with the student."""
        restore = _remember_modes(self._shared)
        for model in self._models:
            model.eval()
        return restore

    def _ask(self, state: State, batch: Batch) -> list[Any]:
        in_train_mode = self._shared or any(model.training for model in self._models)
        restore = self._to_eval_mode() if in_train_mode else None
        try:
            with self._layers.recording() as layers:
                results = []
                for model, context in zip(self._models, self._contexts, strict=True):
                    with context():
                        results.append(self._call(state, model, batch))
        except IndexError as error:
            raise UsageError(
                f"The teacher failed on a batch: {error}. If it has fewer classes or a smaller "
                "vocabulary than the student, use one that has the same."
            ) from error
        finally:
            if restore:
                restore()
        return [*map(prediction_of, results), *layers]

    def _call(self, state: State, teacher: nn.Module, batch: Batch) -> object:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not self._default_forward or getattr(labels, "ndim", 0) < 2:
            return (self._forward or state.forward)(teacher, batch)
        # state.forward learns from the first model that it sees whether labels are shifted. That
        # must be the student, whose Output then tells how to cut the teacher's logits.
        wants_labels = state.loss is F.cross_entropy and _takes_labels(teacher)
        if not (wants_labels or is_encoder_decoder(teacher)):
            batch = {key: value for key, value in batch.items() if key != "labels"}
        result = teacher(**batch)
        return result.get("logits", result) if isinstance(result, Mapping) else result


def models_of(teachers: Sequence[nn.Module | AdapterOff], student: nn.Module) -> list[nn.Module]:
    return [student if isinstance(each, AdapterOff) else each for each in teachers]


def _takes_labels(model: nn.Module) -> bool:
    return "labels" in inspect.signature(uncompiled(model).forward).parameters


def prediction_of(result: Any) -> Any:
    prediction = result.prediction if isinstance(result, Output) else result
    return (
        prediction if isinstance(prediction, Tensor) else getattr(prediction, "logits", prediction)
    )


def _move(teachers: Sequence[nn.Module], state: State) -> None:
    """Move each teacher to the run's device, unless it starts there and so may span devices.

    Tensors that it shares with the student do not count, because those have been moved already.
    """
    shared = {id(each) for each in chain(state.model.parameters(), state.model.buffers())}
    elsewhere = []
    for teacher in teachers:
        tensors = chain(teacher.parameters(), teacher.buffers())
        first = next((each for each in tensors if id(each) not in shared), None)
        if first is not None and first.device != state.device:
            elsewhere.append(teacher)
    for teacher in elsewhere:  # Only now, because teachers may share layers with each other.
        teacher.to(state.device)


def _remember_modes(modules: list[nn.Module]) -> Callable[[], None]:
    modes = [(module, module.training) for module in modules]

    def restore() -> None:
        # Call train(), since an adapter may have merged in eval(). Parents come before children.
        for module, training in modes:
            if module.training != training:
                module.train(training)

    return restore


def _check_shares_only_frozen(teacher: nn.Module | AdapterOff, student: nn.Module) -> None:
    changing = {id(parameter) for parameter in student.parameters() if parameter.requires_grad}
    if isinstance(teacher, AdapterOff):  # Its Switch checks the parameters.
        teacher, changing = student, set()
    for module in student.modules():
        if module.training and getattr(module, "track_running_stats", False):
            changing.update(map(id, module.buffers(recurse=False)))
    for name, tensor in chain(teacher.named_parameters(), teacher.named_buffers()):
        if id(tensor) in changing:
            raise UsageError(
                f"The teacher shares {name!r} with the student, so training "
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
                "differ only by padding, pass classes=len(tokenizer), or cut or pad the "
                "teacher's logits in teacher_forward=."
            )
