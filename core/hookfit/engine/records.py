"""Making records and handing them to hooks."""

from collections.abc import Mapping
from typing import Any

from hookfit.engine.run import Run
from hookfit.parts import rng
from hookfit.parts.means import Means
from hookfit.parts.metrics import scalar
from hookfit.values.errors import PluginError
from hookfit.values.record import Record
from hookfit.values.state import State, evolve

_ALWAYS = ("kind", "epoch", "step", "samples", "elapsed_s")


def training_values(state: State, means: Means) -> dict[str, float]:
    run: Run = state._run
    seconds = run.elapsed_s - run.validating_s - means.seconds
    return {
        "lr": float(run.lr),
        "samples_per_s": (state.samples - means.samples) / max(seconds, 1e-9),
        **{f"train/{name}": value for name, value in means.read(run.world).items()},
    }


def emit(state: State, kind: str, values: Mapping[str, float]) -> State:
    run: Run = state._run
    call = run.call
    place = kind, state.epoch, state.step, state.samples, run.elapsed_s
    record = Record(zip(_ALWAYS, place, strict=True), **values)
    if call.transform_record:
        with rng.forked(state.device):
            record = _checked(call.transform_record(state, record))
    if kind != "step":
        run.state = state = evolve(state, history=(*state.history, record))
    run.progress.expect_summary()
    if call.on_record:
        with rng.forked(state.device):
            call.on_record(state, record)
    if kind != "step":
        title = (
            epoch_title(state) if kind == "epoch" else f"{epoch_title(state)}  step {state.step}"
        )
        run.progress.summarise(title, record)
    return state


def say_why_stopped(state: State) -> None:
    """A line for a run that did not end with an epoch's own."""
    run: Run = state._run
    if state.in_epoch:
        values = training_values(state, run.this_epoch) | {"elapsed_s": run.elapsed_s}
        run.progress.expect_summary()
        run.progress.summarise(f"{epoch_title(state)}  stopped at step {state.step}", values)
    if run.progress.enabled and state.stop_reason not in (None, "epochs", "steps"):
        run.progress.write(f"Stopped: {state.stop_reason}")


def epoch_title(state: State) -> str:
    return f"Epoch {state.epoch}" + (f"/{state.total_epochs}" if state.total_epochs else "")


def _checked(record: Any) -> Record:
    if not isinstance(record, Mapping) or not all(key in record for key in _ALWAYS):
        raise PluginError(
            f"A transform_record hook returned {record!r:.80}, without all of {_ALWAYS}. "
            "Return the whole record: {**record, 'name': value}."
        )
    return Record(
        {
            str(key): value
            if value is None or type(value) in (str, int, float, bool)
            else float(scalar(value, f"The value that transform_record gave for {key!r}"))
            for key, value in record.items()
        }
    )
