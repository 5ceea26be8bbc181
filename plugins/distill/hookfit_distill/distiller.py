"""One run's distillation: from the two models' outputs to the loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import Batch, Output, State, UsageError
from hookfit_distill.adapter_off import AdapterOff
from hookfit_distill.divergences import Divergence
from hookfit_distill.features import Features
from hookfit_distill.layer_outputs import LayerOutputs
from hookfit_distill.losses import blend, check_predictions, no_labels_error
from hookfit_distill.positions import PositionWeights, classes_last, find_class_dim, first_classes
from hookfit_distill.scores import observe_scores
from hookfit_distill.stored import StoredLogits, look_up
from hookfit_distill.task import (
    attention_mask,
    is_encoder_decoder,
    is_labelled_with_its_input,
    is_shifted,
    predicts_next_token,
    read_task,
)
from hookfit_distill.teachers import Teachers, check_vocabularies, models_of, prediction_of


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of `Distill`, checked."""

    teachers: list[nn.Module | AdapterOff]
    stored: StoredLogits | None  # In place of teachers.
    classes: int | None
    temperature: float
    alpha: float
    divergence: str
    loss: Callable[[Any, Any, Any], Tensor] | None
    weights: tuple[float, ...]
    class_dim: int | None
    teacher_forward: Callable[[Any, Any], Any] | None
    features: dict[str, str]
    feature_weight: float
    cache_bytes: int | None


class Distiller:
    """What `Distill` needs for one run: the teachers, the projections and the formula."""

    def __init__(self, state: State, settings: Settings) -> None:
        self._settings, self._task = settings, read_task(state.loss)
        self._encoder_decoder = is_encoder_decoder(state.model)
        self._sequence_dim: int | None = None  # The class dimension of 3-D predictions so far.
        binary = self._task.kind == "binary"
        self._formula = Divergence(
            settings.divergence, settings.temperature, settings.weights, binary
        )
        # Check once that the predictions are logits of classes, unless class_dim= says so.
        self._must_check_logits = not self._formula.elementwise and settings.class_dim is None
        models = models_of(settings.teachers, state.model)
        is_decoder = any(map(predicts_next_token, models)) or bool(
            settings.stored and settings.stored.predicts_next_token
        )
        self._must_check_positions = (
            settings.teacher_forward is None and state.loss is not None and is_decoder
        )
        if settings.loss is None:
            self._check_models(state, models)
        self.student_layers = LayerOutputs(state.model, settings.features, "the student")
        state.add_cleanup(self.student_layers.remove)
        self.features = Features(settings.features, state.model)
        layers = list(settings.features.values())
        self.teachers = Teachers(
            state, settings.teachers, settings.teacher_forward, layers, settings.cache_bytes
        )

    def _check_models(self, state: State, models: list[nn.Module]) -> None:
        settings = self._settings
        if settings.teacher_forward is None and state.loss is not None and not settings.classes:
            check_vocabularies(models, state.model)
        if self._must_check_logits and self._task.kind == "values":
            raise self._not_logits_error("the task's loss= is one for plain values")

    def _observe_scores(self, prediction: Tensor, output: Output) -> None:
        found = observe_scores(prediction, output)
        if found == "probabilities":
            raise UsageError(
                f"divergence={self._settings.divergence!r} compares logits, but the student's "
                "prediction holds probabilities. Have both models give their scores before the "
                "sigmoid or softmax, or pass divergence='mse'."
            )
        if found == "binary":
            self._formula, self._must_check_logits = replace(self._formula, binary=True), False

    def _check_positions(self, batch: Batch, output: Output) -> None:
        """Refuse to compare a teacher's logits for token i + 1 with the student's for token i."""
        self._must_check_positions = False
        if is_labelled_with_its_input(batch, output.target):
            raise UsageError(
                "The teacher predicts the next token at each position, but the student's "
                "predictions are paired with the labels in another way, as under prompt tuning. "
                "Pass teacher_forward=, and line its logits up with the student's there: position "
                "i must predict labels[:, i]."
            )

    def _check_targets(self, target: Any, prediction: Tensor, dim: int | None) -> None:
        self._must_check_logits = False
        floats = isinstance(target, Tensor) and target.is_floating_point()
        if floats and target.squeeze().shape == prediction.squeeze().shape:
            rows = classes_last(target.reshape(prediction.shape), dim)
            if (rows < 0).any() or (rows.sum(-1) > 1.05).any():
                raise self._not_logits_error("the targets are not probabilities of classes")

    def _not_logits_error(self, cause: str) -> UsageError:
        return UsageError(
            f"divergence={self._settings.divergence!r} compares logits of classes, but {cause}. "
            "Pass divergence='mse'; or class_dim=, if they are such logits."
        )

    def with_loss(
        self,
        batch: Batch,
        output: Output,
        predictions: list[Any],
        student_features: list[Tensor],
        teacher_features: list[Tensor],
    ) -> Output:
        """`output` with the distillation loss. `predictions` has one item for each teacher."""
        settings, hard, summed = self._settings, output.loss, output.reduction == "sum"
        shifted = is_shifted(batch, output.target)
        prediction = prediction_of(output)
        if self._must_check_positions:
            self._check_positions(batch, output)
        if shifted:
            predictions = [_shifted_like(prediction, each) for each in predictions]
        input_mask = mask = attention_mask(batch)
        if self._encoder_decoder:
            mask = attention_mask(batch, "decoder_attention_mask")
        if settings.classes:
            prediction, *predictions = self._without_padding(prediction, predictions, output, mask)
        if settings.loss is None:
            check_predictions(predictions, prediction)
            if self._must_check_logits and self._task.kind is None:
                self._observe_scores(prediction, output)

        if isinstance(prediction, Tensor) and (settings.loss is None or student_features):
            dim = self._class_dim(prediction, output, mask)
            rows = classes_last(prediction, dim)
            weights = PositionWeights(rows, output.target, self._task, mask, summed, shifted)
            hard = hard if hard is None else weights.zero_if_all_padding(hard)
        elif student_features:
            # The prediction is not a tensor, so every sample gets the same weight.
            dim, samples = None, student_features[0].flatten(1)
            weights = PositionWeights(samples, None, self._task, summed=summed)

        parts = {} if hard is None else {"hard_loss": hard}
        if settings.loss is None:
            if self._must_check_logits:
                self._check_targets(output.target, prediction, dim)
            shares = weights.shares(rows.shape[:-1], mask)
            if settings.stored:
                soft = self._soft_from(settings.stored, batch, rows, shares, shifted)
            else:
                teachers = [classes_last(each, dim) for each in predictions]
                soft = self._formula.total(rows, teachers, shares)
            if summed and self._formula.elementwise:
                soft = soft * rows.shape[-1]
            if hard is None and settings.alpha != 1:
                raise no_labels_error(settings.alpha)
            loss = soft if hard is None else blend(soft, hard, settings.alpha)
            parts["soft_loss"] = soft
        else:
            loss = self._custom_loss(predictions, prediction, output)
        if student_features:
            layout = dim if isinstance(prediction, Tensor) and prediction.ndim == 3 else None
            error = self.features.loss(
                student_features, teacher_features, weights, (input_mask, mask), layout
            )
            loss = loss + settings.feature_weight * error
            parts["feature_loss"] = error
        for name in parts.keys() & output.logs.keys():
            raise UsageError(f"Output.logs has {name!r}, which Distill logs too. Rename it.")
        logs = {name: part.detach() for name, part in parts.items()}
        return output.replace(loss=loss, logs={**output.logs, **logs})

    def _without_padding(
        self, prediction: Any, predictions: list[Any], output: Output, mask: Tensor | None
    ) -> list[Tensor]:
        """The student's prediction and the teachers', cut to `classes`."""
        check_predictions(predictions, prediction, same_shape=False)
        dim, classes = self._class_dim(prediction, output, mask), self._settings.classes
        teachers = (first_classes(each, classes, dim, "The teacher") for each in predictions)
        return [first_classes(prediction, classes, dim, "The student"), *teachers]

    def _soft_from(
        self, stored: StoredLogits, batch: Batch, rows: Tensor, shares: Tensor, shifted: bool
    ) -> Tensor:
        if self._formula.binary or rows.shape[-1] != stored.classes:
            found = "binary logits" if self._formula.binary else f"{rows.shape[-1]} classes"
            raise UsageError(
                f"{stored.path} holds logits of {stored.classes} classes, and the student predicts "
                f"{found}. If they differ only by padding, pass the same classes= to write_logits "
                "and to Distill."
            )
        positions = rows.shape[:-1]
        if shifted:
            positions = torch.Size([len(rows), rows.shape[1] + 1])
        top = look_up(stored, batch, positions, rows.device)
        indices, logits, present = (
            each[:, :-1] if shifted else each for each in (top.indices, top.logits, top.present)
        )
        return self._formula.total_of_top(rows, indices, logits, shares * present)

    def _class_dim(self, prediction: Tensor, output: Output, mask: Tensor | None) -> int | None:
        given, three = self._settings.class_dim, prediction.ndim == 3
        if given is None:
            given = output.class_dim
        if given is None and three:
            given = self._sequence_dim  # Shapes cannot tell once a length equals the class count.
        elementwise = self._formula.elementwise or self._settings.loss is not None
        dim = find_class_dim(prediction.shape, output.target, mask, given, elementwise)
        if three:
            self._sequence_dim = dim
        return dim

    def _custom_loss(self, predictions: list[Any], prediction: Any, output: Output) -> Tensor:
        assert self._settings.loss is not None
        teacher = predictions if len(predictions) > 1 else predictions[0]
        loss = self._settings.loss(teacher, prediction, output.target)
        if not isinstance(loss, Tensor):
            raise UsageError(f"Distill's loss= returned a {type(loss).__name__}. Return a tensor.")
        return torch.sum(loss) if output.reduction == "sum" else loss.mean()


def _shifted_like(student: object, teacher: object) -> object:
    """Drop the teacher's last position, if the student's prediction has lost it already."""
    if not (isinstance(student, Tensor) and isinstance(teacher, Tensor)):
        return teacher
    longer = student.ndim == teacher.ndim == 3 and teacher.shape[1] == student.shape[1] + 1
    return teacher[:, :-1] if longer else teacher
