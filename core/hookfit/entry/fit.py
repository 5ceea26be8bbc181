"""Training, from start to finish."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from hookfit.engine.epoch import train_epoch
from hookfit.engine.lifecycle import finish
from hookfit.engine.start import init
from hookfit.values.errors import UsageError
from hookfit.values.state import State


def fit(
    model: nn.Module,
    data: Any,
    *,
    loss: Callable[..., Any] | None = None,
    optimizer: Any = None,
    forward: Callable[..., Any] | None = None,
    weight: Callable[[Any], Any] | None = None,
    val: Any = None,
    metrics: Any = None,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    accumulate: int = 1,
    val_every_steps: int | None = None,
    log_every_steps: int | None = 50,
    plugins: Any = (),
    run_dir: Any = None,
    device: Any = None,
    progress: bool = True,
    check_finite: bool = True,
    resume: State | Mapping[str, Any] | None = None,
) -> State:
    """Train `model` in place, to the same weights, bit for bit, as this loop:

        for _ in range(epochs):
            for x, y in data:
                optimizer.zero_grad()
                loss(model(x), y).backward()
                optimizer.step()

    Args:
        model: The module to train.
        data: A DataLoader or any re-iterable of batches. With `batch_size`: a Dataset, or a
            tuple of tensors or arrays, which is shuffled.
        loss: `loss(prediction, target)`. The default is cross-entropy.
        optimizer: An optimizer, a list of them, or `factory(model)` returning either. The
            default is Adam at 1e-3, fused where torch can.
        forward: `forward(model, batch)` returning a loss or an `Output`, for batches other than
            `(x, y)` and Hugging Face mappings.
        weight: `weight(batch)`: how many items this batch's loss is a mean over. The default is
            its samples, or for cross-entropy its own denominator.
        val: Data as above, a mapping of names to data, or a fraction to hold out of a dataset.
        metrics: Names to `fn(prediction, target)`, a batch mean; or to torchmetrics metrics,
            which are computed over each whole validation set.
        epochs: The total, resumed work included. With neither this nor `steps`, one epoch.
        steps: The total of optimizer steps. Whichever total is reached first ends the run.
        batch_size: For data that is not in batches yet.
        accumulate: How many batches make one step.
        val_every_steps: Also validate inside epochs, this often.
        log_every_steps: How often to emit a `step` record. None for never.
        plugins: Objects or modules with `@hookimpl` members, lone `@hookimpl` functions, or the
            names of installed plugins.
        run_dir: Where plugins write. The default is a new name under `runs/`.
        device: None for where the model is, "auto" for an accelerator if there is one, or any
            torch device.
        progress: Whether to show a bar and a line for each epoch.
        check_finite: Whether to raise before an update whose loss is NaN or infinite.
        resume: A State or a snapshot to continue from.

    Example:
        state = fit(model, loader, val=val_loader, epochs=10, metrics={"acc": accuracy})
        print(state.history[-1]["val/acc"])
    """
    if data is None:
        raise UsageError("fit() got data=None. Pass data, or use init() and train_step().")
    state = init(
        model,
        data,
        loss=loss,
        optimizer=optimizer,
        forward=forward,
        weight=weight,
        val=val,
        metrics=metrics,
        epochs=epochs,
        steps=steps,
        batch_size=batch_size,
        accumulate=accumulate,
        val_every_steps=val_every_steps,
        log_every_steps=log_every_steps,
        plugins=plugins,
        run_dir=run_dir,
        device=device,
        progress=progress,
        check_finite=check_finite,
        resume=resume,
    )
    try:
        while state.stop_reason is None:
            state = train_epoch(state)
    except BaseException as error:
        finish(state, error)
    return finish(state)
