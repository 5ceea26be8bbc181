"""What the loop shows on the progress bar and in its summary lines."""

import math

from hookfit.engine.run import Run
from hookfit.values.state import State


def epoch_title(state: State) -> str:
    return f"Epoch {state.epoch}" + (f"/{state.total_epochs}" if state.total_epochs else "")


def begin_steps(run: Run, state: State) -> None:
    done = _steps_done(run)
    limits = (state.steps_per_epoch, run.plan.steps and run.plan.steps - state.step + done)
    total = min((limit for limit in limits if limit), default=None)
    run.progress.begin(epoch_title(state), total, "step", done)


def show_step(run: Run) -> None:
    if run.progress.is_due() and run.life.latest.stop_reason is None:
        run.progress.show(_steps_done(run), run.meter.loss_to_show())


def say_why_stopped(run: Run, state: State) -> None:
    """Print a summary line if the epoch is left open, and a plugin's stop reason."""
    if state.in_epoch:
        values = run.meter.epoch_values(state.samples) | {"elapsed_s": run.meter.elapsed_s}
        run.progress.expect_summary()
        run.progress.summarise(f"{epoch_title(state)}  stopped at step {state.step}", values)
    if run.progress.enabled and state.stop_reason not in (None, "epochs", "steps"):
        run.progress.write(f"Stopped: {state.stop_reason}")


def _steps_done(run: Run) -> int:
    return math.ceil(run.cursor.position / run.plan.accumulate)
