"""The `Distill` plugin: its arguments and its hooks."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hookfit import Batch, Output, State, UsageError, hookimpl
from hookfit.toolkit import (
    check_flag,
    check_listed_once,
    check_number,
    records_arguments,
    warn_inexact,
)
from hookfit_distill.adapter_off import AdapterOff
from hookfit_distill.arguments import check_class_dim, check_classes, check_formula, teacher_shares
from hookfit_distill.distiller import Distiller, Settings
from hookfit_distill.stored import StoredLogits

_CACHE_BYTES = 2**30


@records_arguments
class Distill:
    """Train the model to agree with a teacher.

    The training loss is `alpha * T² * KL(teacher ‖ student) + (1 - alpha) * the task's loss`.
    Validation is the task's alone. The teacher is never trained or saved.

    Args:
        teacher: A module, or a list of them whose probabilities are averaged. `AdapterOff()`
            stands for the student without its adapter. `StoredLogits` need no model.
            A teacher whose first own tensor is already on the run's device is not moved, so it
            may span several devices.
        temperature: T, above 0. Both models' logits are divided by it.
        alpha: The teacher's share of the loss. At 1, batches need no labels.
        divergence: "kl", "reverse_kl", "jsd", or "mse" for regression.
        loss: `loss(teacher_prediction, prediction, target)`, in place of the whole formula.
        weights: How much each of several teachers counts. By default they are equal.
        class_dim: The dimension that holds the classes, where the shapes do not tell.
        teacher_forward: `teacher_forward(teacher, batch)`, returning the teacher's prediction. By
            default the teacher goes through the same `forward` as the student. If that draws noise
            from the global generators, both models get the same noise.
        features: Names of the student's modules, each with the teacher's that it should match.
            With several teachers, a name starts with its teacher's index, as in "0.layer3". Each
            module must be called once in a forward pass. If it returns several tensors, the first
            is used. A projection gets its shape from the first batch, starts from a fixed seed,
            and trains in the first optimizer's first group. They are in `state.modules["distill"]`.
        feature_weight: What the mean squared error of those layers is multiplied by.
        cache: Run the teacher once for each distinct sample. Samples must lie along dimension 0
            of a batch's tensors. A forward pass that draws from a global generator is refused.
            One that depends on a private generator or on the step is wrong to cache too, but
            that is not detected.
        cache_bytes: The most memory that the cache takes in each process. A sample takes its
            predictions, the outputs of its matched layers, and 200 bytes.
        classes: Compare only the first so many classes, as for a padded vocabulary. The logits
            are cut before the softmax, and before `loss` gets them.

    Notes:
        - With `forward=` or a loss of your own, the first batch decides what the predictions are,
          as it does for `accuracy`. If its loss is the binary cross-entropy of the logits, each
          logit is a binary prediction.
        - With class targets, the soft and feature losses are means over the targets that are not
          ignored, weighted by the loss's class weights. Otherwise they are means over samples, of
          each sample's mean over its positions. With `reduction="sum"` they are sums. A `weight=`
          that counts anything else, such as the tokens of unlabelled text, makes the update depend
          on how a batch is split.
        - The cache finds a sample by its SHA-256, which is computed on the CPU. So on an
          accelerator the host waits for a copy of each batch, as it does with `StoredLogits`. A
          live teacher without a cache adds no wait.
        - The last bit of the teacher's output can depend on the batch that it was computed in. So a
          cache of up to 64 MiB is saved with the run, which makes a resume exact. If it is larger,
          or if the teacher's weights have changed, it starts empty with a `ResumeWarning`.

    Example:
        fit(student, data, plugins=[Distill(teacher, temperature=4.0, alpha=0.9)])
    """

    per_process = True  # Each process caches the samples that it has seen.

    def __init__(
        self,
        teacher: nn.Module | AdapterOff | Sequence[nn.Module | AdapterOff] | StoredLogits,
        temperature: float = 2.0,
        alpha: float = 0.5,
        *,
        divergence: str = "kl",
        loss: Callable[[Any, Any, Any], Tensor] | None = None,
        weights: Sequence[float] | None = None,
        class_dim: int | None = None,
        teacher_forward: Callable[[Any, Any], Any] | None = None,
        features: Mapping[str, str] | None = None,
        feature_weight: float = 1.0,
        cache: bool = False,
        cache_bytes: int = _CACHE_BYTES,
        classes: int | None = None,
    ) -> None:
        stored = teacher if isinstance(teacher, StoredLogits) else None
        teachers = [] if stored else _teacher_list(teacher)
        classes = check_classes(classes)
        check_formula(temperature, divergence, alpha)
        check_class_dim(class_dim)
        _check_functions(loss=loss, teacher_forward=teacher_forward)
        _check_features(features, feature_weight)
        _check_cache(cache, cache_bytes)
        if loss is not None:
            _refuse_ignored(
                "with loss=, which replaces the whole formula",
                temperature=temperature != 2,
                alpha=alpha != 0.5,
                divergence=divergence != "kl",
                weights=weights is not None,
            )
        if stored:
            _check_stored(stored, temperature, classes)
            for name, given in {
                "divergence='mse'": divergence == "mse",
                "loss=": loss is not None,
                "teacher_forward=": teacher_forward is not None,
                "features=": features,
                "cache=": cache,
            }.items():
                if given:
                    raise UsageError(f"Distill({name}) needs the teacher, not its stored logits.")
        self._settings = Settings(
            teachers=teachers,
            stored=stored,
            classes=classes,
            temperature=float(temperature),
            alpha=float(alpha),
            divergence=divergence,
            loss=loss,
            weights=teacher_shares(weights, len(teachers) or 1),
            class_dim=class_dim,
            teacher_forward=teacher_forward,
            features=dict(features or {}),
            feature_weight=float(feature_weight),
            cache_bytes=int(cache_bytes) if cache else None,
        )
        self._distiller: Distiller | None = None

    @hookimpl
    def get_modules(self, state: State) -> dict[str, nn.Module]:
        # Set up here, because the projections must exist before the optimizers are built.
        check_listed_once(
            state,
            Distill,
            "One would take the other's loss for the task's. Give one of them all the teachers: "
            "Distill([first, second], weights=[...]).",
        )
        self._distiller = distiller = Distiller(state, self._settings)

        def forget() -> None:
            if self._distiller is distiller:
                self._distiller = None

        state.add_cleanup(forget)
        modules: dict[str, nn.Module] = {}
        if self._settings.features:
            modules["distill"] = distiller.features.projections
        if isinstance(loss := self._settings.loss, nn.Module) and loss.state_dict():
            modules["distill_loss"] = loss
        return modules

    # Neither first nor last: this must run inside AMP's autocast, and see the loss that Mixup made.
    @hookimpl(wrapper=True)
    def run_forward(self, state: State, batch: Batch) -> Generator[None, Output, Output]:
        if not state.training:
            return (yield)
        if self._distiller is None:
            raise UsageError("This Distill served two runs at once. Give each run its own.")
        distiller = self._distiller
        # The teacher goes first, so that its activations are gone before the student's are made.
        predictions, teacher_features = distiller.teachers.answer(state, batch)
        with distiller.student_layers.recording() as student_features:
            output = yield
        return distiller.with_loss(batch, output, predictions, student_features, teacher_features)

    def state_dict(self) -> dict[str, Any]:
        """The cache, if there is one. The engine saves the projections."""
        if stored := self._settings.stored:
            return {"stored": stored.digest}
        cache = self._distiller and self._distiller.teachers.cache
        return cache.state_dict() if cache else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load the cache of a stopped run."""
        cache = self._distiller and self._distiller.teachers.cache
        stored = self._settings.stored
        if stored or "stored" in saved:
            if saved.get("stored") != (stored and stored.digest):
                warn_inexact("Distill has other stored logits than in the saved run.")
        elif cache and saved:
            cache.load_state_dict(saved)
        elif cache or saved:
            warn_inexact("Distill's cache= has changed, which can change the teacher's last bits.")


def _teacher_list(teacher: Any) -> list[nn.Module | AdapterOff]:
    teachers = list(teacher) if isinstance(teacher, (list, tuple, nn.ModuleList)) else [teacher]
    for each in teachers or [teacher]:
        if not isinstance(each, (nn.Module, AdapterOff)) or not teachers:
            raise UsageError(
                f"Distill got a {type(each).__name__} for a teacher. Pass a torch.nn.Module, or a "
                "list of one or more. To call it in your own way, add teacher_forward=. For a "
                "folder of logits, pass StoredLogits(path) alone."
            )
    return teachers


def _check_stored(stored: StoredLogits, temperature: float, classes: int | None) -> None:
    if temperature != stored.temperature and stored.k < stored.classes:
        raise UsageError(
            f"Distill has temperature={temperature:g}, but {stored.path} has the sum of the "
            f"classes below its top {stored.k} only at temperature={stored.temperature:g}. Pass "
            "that, or write the logits again."
        )
    if classes not in (None, stored.classes):
        raise UsageError(
            f"Distill has classes={classes}, but {stored.path} holds logits of {stored.classes}. "
            "Pass the same classes= to write_logits."
        )


def _check_functions(**functions: object) -> None:
    for name, function in functions.items():
        if function is not None and (not callable(function) or isinstance(function, type)):
            form = "teacher_prediction, prediction, target" if name == "loss" else "teacher, batch"
            raise UsageError(f"Distill({name}={function!r}) needs a function of ({form}).")


def _check_features(features: object, weight: float) -> None:
    if features is not None and not (
        isinstance(features, Mapping)
        and all(isinstance(name, str) for name in (*features, *features.values()))
    ):
        raise UsageError(
            "features= maps names of the student's modules to names of the teacher's, "
            "as in {'layer1': 'layer2'}. The names are those of named_modules()."
        )
    check_number("feature_weight", weight, at_least=0, owner="Distill")
    _refuse_ignored("without features=", feature_weight=weight != 1 and not features)


def _check_cache(cache: object, limit: int) -> None:
    if check_flag("cache", cache, owner="Distill") is not cache:  # Such as a size.
        raise UsageError(f"cache={cache!r} must be True or False. Its size is cache_bytes=.")
    check_number("cache_bytes", limit, at_least=1, owner="Distill")
    _refuse_ignored("without cache=True", cache_bytes=limit != _CACHE_BYTES and not cache)


def _refuse_ignored(when: str, **given: bool) -> None:
    """Raise for the first argument that was given although it would have no effect."""
    for name in filter(given.get, given):
        raise UsageError(f"Distill({name}=...) would be ignored {when}. Leave it out.")
