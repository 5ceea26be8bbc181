"""Every hook, in the order of a run.

The prefix gives the kind:

    get_        returns a value, or None
    transform_  is chained: each plugin gets what the one before returned, and None keeps it
    run_        is the engine's own work
    on_         is an event

Any but a `get_` hook can be wrapped, with `@hookimpl(wrapper=True)` and `return (yield)`.

Implementations are called `tryfirst` first, then in the order of `plugins`, then `trylast`. The
first wrapper is outermost. A built-in plugin comes before the others of its rank, or with `trylast`
after them. An implementation names only the arguments that it needs.
"""

from collections.abc import Callable, Mapping

import pluggy
from torch import Tensor, nn

from hookfit.data.feed import Feed
from hookfit.hooks.specs import engine_hook
from hookfit.values.output import Output, Share
from hookfit.values.record import Record
from hookfit.values.state import State
from hookfit.values.types import Batch, Batches, Compute, Split, Tree
from hookfit.values.world import World

_TRAIN: tuple[Split, ...] = ("train",)
_BOTH: tuple[Split, ...] = ("train", "val")

hookspec = pluggy.HookspecMarker("hookfit")
"""Marks a function as the declaration of a new hook, in a plugin's `hookspecs` attribute."""

hookimpl = pluggy.HookimplMarker("hookfit")
"""Marks a function or method as an implementation of the hook that it is named after.

It takes pluggy's options, such as `wrapper`, `tryfirst`, `trylast` and `optionalhook`.

Example:
    @hookimpl
    def on_record(record):
        print(record["step"])
"""


@engine_hook()
def get_world() -> World | None:
    """Say which processes share the run. At most one plugin may answer."""


@engine_hook()
def transform_model(state: State, model: nn.Module) -> nn.Module | None:
    """Wrap or change the module that batches go through. `state.model` stays the caller's own.

    The move to the device comes after `tryfirst` implementations and before all others.
    """


@engine_hook()
def get_modules(state: State) -> Mapping[str, nn.Module] | None:
    """Give further modules by name, to be moved, trained and saved beside the model.

    Parameters that no optimizer holds join the first optimizer's first group for this run.
    """


@engine_hook()
def transform_data(state: State, data: Batches) -> Batches | None:
    """Wrap or replace a re-iterable of batches, once for each set. `state.split` says which.

    A wrapper keeps what it wraps as `.dataset`, so that `set_epoch` reaches it.
    """


@engine_hook()
def transform_feed(state: State, feed: Feed) -> Feed | None:
    """Replace the object that hands out the training batches. That needs "no:exact-data"."""


@engine_hook()
def on_fit_setup(state: State) -> None:
    """Reset what the plugin keeps for one run. Optimizers and totals are known by now."""


@engine_hook()
def get_snapshot(state: State) -> Mapping[str, Tree] | None:
    """Give a snapshot to continue from. It is not asked when the caller passed `resume=`.

    The run takes over its sharded tensors, without a copy.
    """


@engine_hook(logs_in=_TRAIN)
def on_fit_start(state: State) -> None:
    """Training is about to start. If `state.resumed`, the snapshot has been loaded."""


@engine_hook(logs_in=_TRAIN)
def on_epoch_start(state: State) -> None:
    """An epoch starts. An epoch that is resumed does not start again."""


@engine_hook(replaceable=True, skip="propagates", logs_in=_TRAIN)
def run_gradients(state: State, compute: Compute) -> None:
    """Compute a step's gradients in pieces. It is called only if one plugin replaces it.

    `compute(split)` cuts each batch with `split(batch)`, and takes each piece from
    `transform_batch` to `on_batch_end`. If any process runs out of memory, it undoes the try and
    returns the error in all of them, and may be called again. Otherwise it returns None.

    A new try starts from the step's first sample, with the gradients cleared. The built-in plugin
    `no-trace` puts the generators and buffers back. So `transform_batch`, `run_forward` and
    `run_backward` may see a sample again. `on_batch_end`, metrics and `state.log` count each
    sample once. To make that possible, pieces are never joined again once some are done: `split`
    then gets the last try's pieces in place of the batches.
    """


@engine_hook(skip="skips", logs_in=_BOTH)
def transform_batch(state: State, batch: Batch) -> Batch:
    """Change a batch, which is on the device. Check `state.training`: validation calls it too."""


@engine_hook(skip="skips", logs_in=_BOTH)
def run_forward(state: State, model: nn.Module, batch: Batch) -> Output | None:
    """The forward pass and loss of one batch, in any split. A wrapper must return an Output."""


@engine_hook(skip="skips", logs_in=_TRAIN)
def on_split_loss(state: State, output: Output, share: Share) -> None:
    """A batch's loss is about to be scaled to its share of the step. It still has its graph.

    It is called only in a step that has several batches, pieces or processes.
    """


@engine_hook(replaceable=True, skip="skips", logs_in=_TRAIN)
def run_backward(state: State, loss: Tensor) -> None:
    """`loss.backward()`, with the loss already weighted. One plugin may replace it."""


@engine_hook()
def on_out_of_memory(state: State) -> None:
    """This process has run out of memory inside `compute`, and has not yet told the others.

    The autograd graph of the failed try has been freed.
    """


@engine_hook()
def on_failed_try(state: State) -> None:
    """A try of `run_gradients` has run out of memory in some process. All of them get this hook."""


@engine_hook(skip="skips", logs_in=_BOTH)
def on_batch_end(state: State, batch: Batch, output: Output) -> None:
    """A batch is done, in any split. The output is detached."""


@engine_hook(skip="skips", logs_in=_TRAIN)
def on_gradients(state: State) -> None:
    """The step's gradients are complete, and no optimizer has seen them yet."""


@engine_hook(replaceable=True, skip="propagates", logs_in=_TRAIN)
def run_optimizer(state: State, closure: Callable[[], Tensor]) -> None:
    """Step every optimizer. One plugin may replace it.

    `closure()` recomputes the gradients of the step's batches, from `run_forward` to
    `on_gradients`, and returns the loss.
    """


@engine_hook(logs_in=_TRAIN)
def on_step_end(state: State, skipped: bool) -> None:
    """A step is done. If `skipped`, a hook dropped its update."""


@engine_hook()
def run_pause(state: State) -> None:
    """Training pauses for a validation: the switch to eval mode, `run_validation`, and back.

    It also surrounds the work of `evaluate`.
    """


@engine_hook()
def run_validation(state: State) -> None:
    """A pass over every validation set, and the hooks of its record.

    It runs in eval mode under `no_grad`, and also surrounds the pass of `evaluate` and `predict`.
    """


@engine_hook(replaceable=True, logs_in=_BOTH)
def run_inference(state: State, compute: Compute) -> None:
    """Like `run_gradients`, for the next piece of a batch that is validated or predicted."""


@engine_hook()
def transform_record(state: State, record: Record) -> Mapping[str, object] | None:
    """Derive values: return a new flat mapping, such as `{**record, "name": value}`."""


@engine_hook(logs_in=_TRAIN)
def on_record(state: State, record: Record) -> None:
    """A record is final. A `val` or `epoch` record is already in `state.history`.

    A validation's record comes inside `run_validation`, so the model is in eval mode then.
    """


@engine_hook()
def on_epoch_end(state: State, skipped: bool) -> None:
    """An epoch and its record are done. If `skipped`, a hook cut it short with `SkipEpoch`."""


@engine_hook(logs_in=_TRAIN)
def get_stop_reason(state: State) -> str | None:
    """Give a reason to stop. It is asked after each step and epoch, and once after a resume."""


@engine_hook(logs_in=_TRAIN)
def on_save_point(state: State) -> None:
    """A snapshot can be taken: after each step and epoch, once `state.stop_reason` is decided."""


@engine_hook()
def on_fit_end(state: State, error: BaseException | None) -> None:
    """The run has ended, by `error` if there is one.

    It comes only if every plugin's `on_fit_setup` completed. Undo a setup with `state.add_cleanup`.
    """


@engine_hook()
def on_scores(state: State, scores: Record) -> None:
    """`evaluate` is about to return these scores. `fit` never calls this hook.

    `state.run_dir` is the folder to store them in, unless `state.arguments["run_dir"]` is None.
    """
