"""Stopping when a score no longer improves."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from hookfit import (
    HookfitWarning,
    Monitor,
    Record,
    State,
    get_weights,
    hookimpl,
    set_weights,
)
from hookfit.toolkit import (
    check_flag,
    check_number,
    plain_name,
    records_arguments,
    warn_inexact,
    whole,
)
from hookfit_recipes.beside_model import BesideModel


@records_arguments
class EarlyStop:
    """Stop after `patience` validations in a row that do not improve on the best.

    Args:
        monitor: The record key to watch. A key of training, such as "train/loss", counts epochs.
        patience: How many validations in a row without improvement end the run.
        min_delta: By how much a value must beat the best to be an improvement.
        mode: "min" or "max", as for `hookfit.Monitor`.
        restore_best: Leave the model with the weights that scored best, if the run ends without
            an error. So too the modules given as `loss=` or `forward=`, those of plugins, and any
            other trained parameter. The last checkpoint still holds the weights of the last step.

    Attributes:
        best: The best value so far, or None.
        best_step: The step that it was measured at.

    Notes:
        - The extra validation at the end of a run with `steps=` can be the best, but it does not
          count against `patience`, and is forgotten if the run is resumed. So a run that stops
          there and is resumed equals one that never stopped.
        - After a resume with another validation set or loss, the best and the count start afresh.
        - If `EMA` validated, `restore_best` restores the averaged weights.
        - The best weights are restored after the last checkpoint is saved, so a run that resumes
          from that checkpoint continues exactly. `resume=state` would continue from the restored
          weights, and warns of that.
        - If the model is pruned, grown or given an adapter during the run, the kept weights no
          longer fit. A warning names the key, and the count starts afresh at the next validation.
          If none follows, the model keeps its last weights.

    Example:
        fit(model, data, val=val, epochs=100, plugins=[EarlyStop(patience=5, restore_best=True)])
    """

    def __init__(
        self,
        monitor: str = "val/loss",
        patience: int = 3,
        min_delta: float = 0.0,
        mode: str | None = None,
        restore_best: bool = False,
    ) -> None:
        self.monitor = Monitor(monitor, mode)
        self.patience = check_number(
            "patience", patience, whole=True, at_least=1, owner="EarlyStop"
        )
        self.min_delta = check_number("min_delta", min_delta, at_least=0, owner="EarlyStop")
        self.restore_best = check_flag("restore_best", restore_best, owner="EarlyStop")
        self._lazy_names: set[str] = set()
        self._reset()

    def _reset(self) -> None:
        self.best: float | None = None
        self.best_step: int | None = None
        self._bad_validations = 0
        self._best_weights: dict[str, Any] | None = None
        self._best_beside_model: dict[str, Any] = {}
        # Reaching `steps=` brings a validation that a longer run would not have. If it is the best,
        # this holds the best before it, which applies again if the run goes on.
        self._if_continued: dict[str, Any] | None = None

    @hookimpl
    def on_fit_setup(self, state: State) -> None:
        self.monitor.check(state)
        self._reset()
        if self.restore_best:
            tensors = state.model.state_dict(keep_vars=True).items()
            self._lazy_names = {plain_name(name) for name, each in tensors if is_lazy(each)}

    @hookimpl
    def on_record(self, state: State, record: Record) -> None:
        if self.monitor.starts_afresh(state, record):
            self._reset()
        scheduled = self.monitor.read_scheduled(state, record)
        if scheduled is not None:
            self._forget_extra_validation()
            improved = self._consider(state, scheduled)
            self._bad_validations = 0 if improved else self._bad_validations + 1
        elif (value := self.monitor.read(state, record)) is not None:
            before = self._progress()
            if self._consider(state, value):
                self._if_continued = before

    @hookimpl
    def on_step_end(self) -> None:
        self._forget_extra_validation()

    def _consider(self, state: State, value: float) -> bool:
        """Take `value` as the best if it improves on that, and say whether it does."""
        if change := self._model_change(state.model):
            _warn(f"EarlyStop starts afresh at step {state.step}: {change}.")
            self.best = self.best_step = self._best_weights = None
            self._best_beside_model = {}
        if not self.monitor.improves(value, self.best, self.min_delta):
            return False
        self.best, self.best_step = value, state.step
        if self.restore_best:
            # on_record runs inside run_validation, so with EMA this copies the averages.
            self._best_weights = _copy_weights(get_weights(state.model))
            self._best_beside_model = _copy_weights(BesideModel(state).weights())
        return True

    def _forget_extra_validation(self) -> None:
        if self._if_continued is not None:
            self._set_progress(self._if_continued)
            self._if_continued = None

    def _progress(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "best_step": self.best_step,
            "waited": self._bad_validations,
            "weights": self._best_weights,
            "beside_model": self._best_beside_model,
        }

    def _set_progress(self, saved: Mapping[str, Any]) -> None:
        self.best, self.best_step = saved["best"], saved["best_step"]
        self._bad_validations = saved["waited"]
        self._best_weights = saved["weights"] if self.restore_best else None
        # Up to 0.2.0, only the model's weights were kept.
        self._best_beside_model = saved.get("beside_model", {}) if self.restore_best else {}

    @hookimpl
    def get_stop_reason(self) -> str | None:
        if self._bad_validations < self.patience:
            return None
        if self.best is None:
            return f"{self.monitor.key} has never been finite"
        return f"{self.monitor.key} has not improved on {self.best:.4g} of step {self.best_step}"

    @hookimpl
    def on_fit_end(self, state: State, error: BaseException | None) -> None:
        weights, model = self._best_weights, state.model
        if error is not None or weights is None:
            return
        if change := self._model_change(model):
            _warn(f"EarlyStop leaves the model with its last weights: {change}.")
            return
        beside_model, kept = BesideModel(state), self._best_beside_model
        if misfits := beside_model.misfits(kept):
            _warn(
                f"EarlyStop leaves {misfits[0]!r} with its last value: what it kept of step "
                f"{self.best_step} lacks that weight, or has it in another shape."
            )
        # Restore in cleanups, which run after every on_fit_end hook. The last checkpoint is saved
        # in such a hook, and must hold the weights of the last step.
        state.add_cleanup(lambda: _restore(model, weights))
        state.add_cleanup(lambda: beside_model.restore(kept))

    @hookimpl(optionalhook=True)
    def get_final_weights(self, state: State) -> dict[str, Any] | None:
        return None if self._model_change(state.model) else self._best_weights

    def _model_change(self, model: nn.Module) -> str | None:
        """Why the best weights no longer fit a model that was pruned or has grown, or None."""
        if (best := self._best_weights) is None:
            return None
        now = get_weights(model)
        # Buffers are left out, because a module may resize its own as it loads them.
        parameters = {plain_name(name) for name, _ in model.named_parameters()}
        changes = [
            *(f"has lost {name!r}" for name in best if name not in now),
            *(
                f"has gained {name!r}"
                for name in now
                if name not in best and name not in self._lazy_names
            ),
            *(
                f"has another shape for {name!r}"
                for name, value in now.items()
                if name in parameters and name in best and value.shape != best[name].shape
            ),
        ]
        if not changes:
            return None
        return f"the model {changes[0]}, so the best weights, of step {self.best_step}, do not fit"

    def state_dict(self) -> dict[str, Any]:
        saved = {"monitor": self.monitor.key, "mode": self.monitor.mode, **self._progress()}
        if self._if_continued is not None:
            saved["if_continued"] = self._if_continued
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if Monitor(saved["monitor"], saved["mode"]) != self.monitor:
            cause = f"watched the {saved['mode']} of {saved['monitor']!r}"
        elif self.restore_best and saved["best"] is not None and saved["weights"] is None:
            cause = "kept no weights for restore_best"
        else:
            self._set_progress(saved)
            self._if_continued = saved.get("if_continued")
            return
        warn_inexact(f"EarlyStop starts afresh: in the saved run it {cause}.")


def _warn(message: str) -> None:
    warnings.warn(message, HookfitWarning, stacklevel=3)


def _restore(model: nn.Module, weights: Mapping[str, Any]) -> None:
    # A lazy layer may have got its shape after the best step. It keeps its current weights.
    set_weights(model, {**get_weights(model), **weights})


def _copy_weights(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Whole copies on the CPU, with tied weights copied once."""
    copies: dict[object, Tensor] = {}

    def copied(value: object) -> object:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        place = id(value) if value.is_sparse else (value.data_ptr(), value.shape, value.stride())
        if (place, value.dtype) not in copies:
            copies[place, value.dtype] = value.to("cpu", copy=True)
        return copies[place, value.dtype]

    # All are gathered first: the address of one that was freed could be taken for a tie.
    gathered = {name: whole(value) for name, value in weights.items()}
    return {name: copied(value) for name, value in gathered.items()}
