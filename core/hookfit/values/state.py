"""The State: a run as hooks and callers see it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Protocol, TextIO, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hookfit.values.output import Output
from hookfit.values.record import Record
from hookfit.values.types import Batch, LossFunction, Number, Split
from hookfit.values.world import World

if TYPE_CHECKING:
    import typing_extensions

    # The default lets a plain `State` mean `State[nn.Module]`.
    M = typing_extensions.TypeVar("M", bound=nn.Module, covariant=True, default=nn.Module)
else:
    M = TypeVar("M", bound=nn.Module, covariant=True)


class _Engine(Protocol):
    """What the methods of a State need from the engine. `engine/run.py` has it as `Link`."""

    arguments: Mapping[str, Any]
    inexact: list[str]
    failed: bool

    @property
    def step_weight(self) -> Number: ...

    def add_cleanup(self, cleanup: Callable[[], object]) -> None: ...

    def log(self, split: Split, name: str, value: Number, weight: Number) -> None: ...

    def print(self, text: str, file: TextIO | None, summary: bool) -> None: ...

    def progress_bar(
        self, title: str, total: int | None
    ) -> AbstractContextManager[Callable[[int], None]]: ...

    def check_finite(self, name: str, value: Number) -> None: ...

    def read_scalars(self, values: Sequence[Tensor]) -> list[float]: ...

    def note_difference(self, part: str, cause: str, warns: bool) -> None: ...

    def outdated_records(self, key: str) -> int: ...

    def known_keys_if_absent(self, key: str) -> list[str]: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class State(Generic[M]):
    """A frozen view of a run. The engine's functions take one and return the next.

    In annotations, `State[MyModel]` has a `model` of that class.

    Attributes:
        model: The caller's own module, never a wrapper around it.
        modules: Further trainable modules by name, from `get_modules`.
        optimizers: Every optimizer of the run.
        forward: `forward(model, batch) -> Output`, without any plugin around it.
        loss: `loss(prediction, target)`, or None where the caller gave `forward=`.
        device: Where batches are moved to.
        devices: `device`, and then every other accelerator that holds a part of the model.
        world: The processes of the run.
        hooks: Calls hooks by name, custom ones too: `state.hooks.on_thing(state=state)`.
        settings: The run's plain arguments, such as `accumulate` and `batch_size`, and
            `validates`, which says whether there is validation data.
        config: The caller's own settings from `config=`, as read-only dicts and lists.
        val_indices: The indices of the samples that a fraction such as `val=0.1` held out.
        run_dir: Where plugins write. It may not exist yet.
        run_id: A random name for the run, the same in every process. From `on_fit_start` on, a
            resumed run has the one of its snapshot.
        split: "train", "val" or "predict".
        val_set: The name of the validation set in use, where there are named ones.
        accumulating: Whether more batches follow before this step's update.
        epoch: The current or latest epoch, from 1. It is 0 before the first.
        step: The current or latest optimizer step, from 1. It is 0 before the first. Skipped
            steps count.
        batch_index: The current or latest batch's index in its epoch or set, from 0.
        piece_index: The current piece's index in its batch, where a plugin cuts batches. Else 0.
        samples: Training samples so far over all processes, the current step's included.
        in_epoch: Whether an epoch has started and not yet ended.
        total_epochs: How many epochs the run will start, or None if that is unknown.
        steps_per_epoch: None for data without a length.
        total_steps: How many steps the run will take, or None if that is unknown. The data's
            length is read again for each epoch, and the totals follow it.
        history: The `val` and `epoch` records so far.
        resumed: Whether the run continues from a snapshot.
        stop_reason: None while there is more to do; then "epochs", "steps" or a plugin's reason.

    Example:
        state = fit(model, data, epochs=3)
        print(state.step, state.history[-1]["train/loss"])
    """

    model: M
    modules: Mapping[str, nn.Module] = field(default_factory=dict)
    optimizers: tuple[Optimizer, ...] = ()
    forward: Callable[[nn.Module, Batch], Output]
    loss: LossFunction | None
    device: torch.device
    devices: tuple[torch.device, ...]
    world: World
    hooks: Any
    settings: Mapping[str, Any]
    config: Mapping[str, Any] = field(default_factory=Record)
    val_indices: Sequence[int] | None = None
    run_dir: Path
    run_id: str = ""
    split: Split = "train"
    val_set: str | None = None
    accumulating: bool = False
    epoch: int = 0
    step: int = 0
    batch_index: int = 0
    piece_index: int = 0
    samples: int = 0
    in_epoch: bool = False
    total_epochs: int | None = None
    steps_per_epoch: int | None = None
    total_steps: int | None = None
    history: tuple[Record, ...] = ()
    resumed: bool = False
    stop_reason: str | None = None
    _engine: _Engine

    @property
    def training(self) -> bool:
        """Whether the current batch is a training batch."""
        return self.split == "train"

    @property
    def inexact(self) -> tuple[str, ...]:
        """The reasons that this resume has found why the run may differ from an unbroken one.

        They are known by `on_fit_start`, except for those that the data gives at the first step.
        """
        return tuple(self._engine.inexact)

    @property
    def failed(self) -> bool:
        """From `on_fit_end` on: whether an error has ended the run.

        Unlike that hook's `error`, it is also set if `finish` was not told of the error.
        """
        return self._engine.failed

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The keyword arguments of `fit` by name, except `resume`. Empty once the run has ended."""
        return self._engine.arguments

    @property
    def step_weight(self) -> Number:
        """From `on_gradients` on: how many items the step's loss is a mean over, in all processes.

        It is a tensor where the items were counted on the device.
        """
        return self._engine.step_weight

    def parameters(self) -> list[Tensor]:
        """Every parameter that an optimizer holds, plugins' modules included, each once."""
        groups = (group for optimizer in self.optimizers for group in optimizer.param_groups)
        return list({id(p): p for group in groups for p in group["params"]}.values())

    def add_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Call `cleanup()` when the run ends, however it ends. The last one added runs first."""
        self._engine.add_cleanup(cleanup)

    def log(self, name: str, value: Number, weight: Number = 1) -> None:
        """Report a number. Records hold its weighted mean as `train/<name>` or `val/<name>`.

        Call it during a step or a validation batch. For a mean over the same items as the loss,
        pass `weight=output.weight`. A tensor is not read here, so the host does not wait.
        """
        self._engine.log(self.split, name, value, weight)

    def check_finite(self, name: str, value: Number) -> None:
        """From `on_gradients`: stop before the update if this scalar is NaN or infinite.

        It is read together with the step's loss, so it adds no wait for the device. The error is
        a `NonFiniteLossError` that says `name`. With `check_finite=False` nothing is checked.
        """
        self._engine.check_finite(name, value)

    def read_scalars(self, *values: Tensor) -> list[float]:
        """From `on_gradients`: the values of these scalar tensors, in place of `.item()` on each.

        The host waits for the device once, and reads the step's loss too. So `check_finite`
        needs no second wait, unless a later hook gives it another tensor.
        """
        return self._engine.read_scalars(values)

    def note_difference(self, part: str, cause: str, *, warns: bool = True) -> None:
        """From `on_fit_start` of a resume: say that this is another experiment than was saved.

        If the run trains on, this acts as `toolkit.warn_inexact(cause)`. If it had finished, `fit`
        raises a `ResumeError` in place of returning the other experiment's result.

        Args:
            part: What differs. "data", "loss", "val" and "val/<set>" also make the earlier values
                of their record keys outdated. Any other name, such as "model", does not.
            cause: A sentence that says how it differs.
            warns: With False, nothing is said if the run trains on.

        Example:
            if state.resumed and self.saved_checksum != checksum:
                state.note_difference("loss", "the teacher has other weights.")
        """
        self._engine.note_difference(part, cause, warns)

    def outdated_records(self, key: str) -> int:
        """How many of the first records in `history` measured `key` on other data or another loss.

        It is 0 unless a resume has changed those. Do not compare such values with later ones.

        Example:
            comparable = state.history[state.outdated_records("val/loss") :]
        """
        return self._engine.outdated_records(key)

    def print(self, text: str, *, file: TextIO | None = None, summary: bool = False) -> None:
        """Print above the progress bar, on rank 0 only.

        With `summary=True`, from `on_record`, the text replaces the engine's line for that record.
        """
        if self.world.rank == 0:
            self._engine.print(text, file, summary)

    def progress_bar(
        self, title: str, total: int | None
    ) -> AbstractContextManager[Callable[[int], None]]:
        """Show a pass over `total` batches on the run's bar, through the function that it gives.

        Example:
            with state.progress_bar("Calibrating", len(loader)) as show:
                for done, (x, _) in enumerate(loader, 1):
                    state.model(x)
                    show(done)
        """
        return self._engine.progress_bar(title, total)

    def __repr__(self) -> str:
        return (
            f"State(epoch={self.epoch}, step={self.step}, samples={self.samples}, "
            f"device='{self.device}', stop_reason={self.stop_reason!r})"
        )


def evolve(state: State, changes: dict[str, object]) -> State:
    """`dataclasses.replace`, fast enough to call on every step."""
    new = object.__new__(State)
    object.__setattr__(new, "__dict__", state.__dict__ | changes)
    return new
