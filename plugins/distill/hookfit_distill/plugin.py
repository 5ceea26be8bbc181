"""The plugin."""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from hookfit import Output, State, UsageError, hookimpl
from hookfit_distill.arguments import check_class_dim, check_formula, is_number, teacher_shares
from hookfit_distill.cache import warn_inexact
from hookfit_distill.lesson import Lesson, Settings

_CACHE_BYTES = 2**30


class Distill:
    """Train the model to agree with a teacher.

    The training loss is `alpha * T² * KL(teacher ‖ student) + (1 - alpha) * the task's loss`.
    Validation is the task's alone. The teacher is never trained or saved.

    Args:
        teacher: A module, or a list of them whose probabilities are averaged.
        temperature: T. Both models' logits are divided by it.
        alpha: The teacher's share of the loss. At 1, batches need no labels.
        divergence: "kl", "reverse_kl", "jsd", or "mse" for regression.
        loss: `loss(teacher_prediction, prediction, target)`, in place of the whole formula.
        weights: How much each of several teachers counts. By default they are equal.
        class_dim: The dimension that holds the classes, where the shapes do not tell.
        teacher_forward: `teacher_forward(teacher, batch)`, returning the teacher's prediction. By
            default the teacher goes through the same `forward` as the student.
        features: Names of the student's modules, each with the teacher's that it should match.
        feature_weight: What the mean squared error of those layers is multiplied by.
        cache: Run the teacher once for each distinct input.
        cache_bytes: The most memory that the cache takes in each process.

    Example:
        fit(student, data, plugins=[Distill(teacher, temperature=4.0, alpha=0.9)])
    """

    per_process = True  # Each process caches the samples that it has seen.

    def __init__(
        self,
        teacher: nn.Module | Sequence[nn.Module],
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
    ) -> None:
        teachers = _listed(teacher)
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
        self._settings = Settings(
            teachers=teachers,
            temperature=float(temperature),
            alpha=float(alpha),
            divergence=divergence,
            loss=loss,
            weights=teacher_shares(weights, len(teachers)),
            class_dim=class_dim,
            teacher_forward=teacher_forward,
            features=dict(features or {}),
            feature_weight=float(feature_weight),
            cache_bytes=int(cache_bytes) if cache else None,
        )
        self._lesson: Lesson | None = None

    @hookimpl
    def get_modules(self, state: State) -> dict[str, nn.Module]:
        # Here and not in on_fit_setup, which comes too late for the projections.
        if sum(isinstance(each, Distill) for each in state.hooks.plugins.values()) > 1:
            raise UsageError(
                "Distill is listed twice, and one would take the other's loss for the task's. "
                "Give one of them all the teachers: Distill([first, second], weights=[...])."
            )
        self._lesson = lesson = Lesson(state, self._settings)

        def forget() -> None:
            if self._lesson is lesson:
                self._lesson = None

        state.add_cleanup(forget)
        modules: dict[str, nn.Module] = {}
        if self._settings.features:
            modules["distill"] = lesson.features.projections
        if isinstance(loss := self._settings.loss, nn.Module) and loss.state_dict():
            modules["distill_loss"] = loss
        return modules

    # In the middle tier: inside autocast, which is tryfirst, and outside a trylast wrapper that
    # changes the task's loss, as for mixup.
    @hookimpl(wrapper=True)
    def run_forward(self, state: State, batch: Any) -> Generator[None, Output, Output]:
        if not state.training:
            return (yield)
        if self._lesson is None:
            raise UsageError("This Distill served two runs at once. Give each run its own.")
        lesson = self._lesson
        # The teacher goes first, so that its activations are gone before the student's are made.
        predictions, theirs = lesson.teachers.answer(state, batch)
        with lesson.taps.listening() as ours:
            output = yield
        return lesson.judge(batch, output, predictions, ours, theirs)

    def state_dict(self) -> dict[str, Any]:
        """The cache, if there is one. The engine saves the projections."""
        cache = self._lesson and self._lesson.teachers.cache
        return cache.state_dict() if cache else {}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Take up the cache of a stopped run."""
        cache = self._lesson and self._lesson.teachers.cache
        if cache and saved:
            cache.load_state_dict(saved)
        elif cache or saved:
            warn_inexact("Distill's cache= has changed, which can change the teacher's last bits.")


def _listed(teacher: Any) -> list[nn.Module]:
    teachers = list(teacher) if isinstance(teacher, (list, tuple, nn.ModuleList)) else [teacher]
    for each in teachers or [teacher]:
        if not isinstance(each, nn.Module) or not teachers:
            raise UsageError(
                f"Distill got a {type(each).__name__} for a teacher. Pass a torch.nn.Module, or a "
                "list of one or more. To call it in your own way, add teacher_forward=."
            )
    return teachers


def _check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if function is not None and (not callable(function) or isinstance(function, type)):
            form = "teacher_prediction, prediction, target" if name == "loss" else "teacher, batch"
            raise UsageError(f"Distill({name}={function!r}) needs a function of ({form}).")


def _check_features(features: Any, weight: Any) -> None:
    if features is not None and not (
        isinstance(features, Mapping)
        and all(isinstance(name, str) for name in (*features, *features.values()))
    ):
        raise UsageError(
            "features= maps names of the student's modules to names of the teacher's, "
            "as in {'layer1': 'layer2'}. The names are those of named_modules()."
        )
    if not is_number(weight) or weight < 0:
        raise UsageError(f"feature_weight={weight!r} must be a number, 0 or more.")
    _refuse_ignored("without features=", feature_weight=weight != 1 and not features)


def _check_cache(cache: Any, limit: Any) -> None:
    if not isinstance(cache, bool):
        raise UsageError(f"cache={cache!r} must be True or False. Its size is cache_bytes=.")
    if not is_number(limit) or limit < 1:
        raise UsageError(f"cache_bytes={limit!r} must be a number of bytes, such as 2**30.")
    _refuse_ignored("without cache=True", cache_bytes=limit != _CACHE_BYTES and not cache)


def _refuse_ignored(when: str, **given: bool) -> None:
    for name in filter(given.get, given):
        raise UsageError(f"Distill({name}=...) would be ignored {when}. Leave it out.")
