"""Making a record and handing it to the hooks."""

from collections.abc import Mapping
from typing import Literal

from hookfit.engine.display import epoch_title
from hookfit.engine.run import Run
from hookfit.report.terms import scalar
from hookfit.values.credentials import hide_secrets
from hookfit.values.errors import PluginError
from hookfit.values.record import Record
from hookfit.values.state import State

Kind = Literal["step", "val", "epoch"]

_ALWAYS = ("kind", "epoch", "step", "samples", "elapsed_s")


def emit_record(run: Run, state: State, kind: Kind, values: Mapping[str, float]) -> State:
    """Hand a record to the hooks. All but `step` records join the history, and get a line."""
    if kind != "step":
        run.scorer.review()
    counters = kind, state.epoch, state.step, state.samples, run.meter.elapsed_s
    record = Record(zip(_ALWAYS, counters, strict=True), **values)
    if (transformed := run.call.transform_record(state, record)) is not record:
        record = _checked(transformed)
    if kind != "step":
        state = run.life.advance(state, history=(*state.history, record))
    run.progress.expect_summary()
    run.call.on_record(state, record)
    if kind != "step":
        step = f"  step {state.step}" if kind == "val" else ""
        run.progress.summarise(epoch_title(state) + step, record)
    return state


def _checked(record: object) -> Record:
    if not isinstance(record, Mapping) or not all(key in record for key in _ALWAYS):
        raise PluginError(
            f"A transform_record hook returned {record!r:.80}, without all of {_ALWAYS}. "
            "Return the whole record: {**record, 'name': value}."
        )
    return Record({str(key): _plain_value(key, value) for key, value in record.items()})


def _plain_value(key: object, value: object) -> object:
    if type(value) is str:
        return hide_secrets(value)
    if value is None or type(value) in (int, float, bool):
        return value
    return float(scalar(value, f"The value that transform_record gave for {key!r}"))
