"""Ending a run, or a call of `evaluate` or `predict`."""

from collections.abc import Callable, Iterator

from hookfit.engine.run import Link
from hookfit.engine.snapshot import keep_final
from hookfit.values.credentials import hide_secrets


def end(link: Link, error: BaseException | None) -> None:
    """Do every part of the ending, even if some fail, and then raise the first error."""
    errors = [] if error is None else [error]
    if link.life.phase != "ended":
        for task in _tasks(link, error):
            try:
                task()
            except BaseException as failure:
                errors.append(failure)
        link.release()
    if errors:
        first, *others = errors
        for other in others:
            if other is not first:
                note = hide_secrets(f"Also, while ending the run: {other!r}")
                vars(first).setdefault("__notes__", []).append(note)
        raise first


def _tasks(link: Link, error: BaseException | None) -> Iterator[Callable[[], object]]:
    """The parts of the ending, in order. Each is done before the next one is asked for."""
    life, run, phase = link.life, link.run, link.life.phase
    link.failed = error is not None or (run is not None and phase != "between_steps")
    yield link.progress.close
    if run and phase in ("between_steps", "interrupted"):
        # A snapshot needs all processes, and after an error the others may be gone.
        can_gather = not link.failed or life.latest.world.size == 1
        if can_gather:
            yield lambda: keep_final(run, life.latest)
    life.phase = "ended"
    if run and phase != "setup":
        yield run.updater.end_training
        yield from run.dispatch.separate_calls("on_fit_end", life.latest, error)
    if run and not link.failed:
        yield run.scorer.review
    if run:
        yield run.cursor.close
    while life.cleanups:
        yield life.cleanups.pop()
