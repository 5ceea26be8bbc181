"""Finding out whether a loss is a mean or a sum of one term for each sample."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import partial

import torch

from hookfit import Batch, State, to_device
from hookfit.toolkit import Trial, checked_indices

MOST_SAMPLES = 32


def is_known_to_separate(state: State, batch: Batch) -> bool:
    """Whether the loss is one of torch's, or a model's own loss of its labels."""
    if state.split == "predict":
        return True
    if state.arguments["forward"] is not None:
        return False
    loss = state.arguments["loss"]
    if loss is None:
        return not isinstance(batch, Mapping) or "labels" in batch
    return str((loss.func if isinstance(loss, partial) else loss).__module__).startswith(
        "torch.nn."
    )


def separates(state: State, take: Callable[[slice], Batch], samples: int) -> bool | None:
    """Whether the loss of some samples is what the losses of the first and of the rest add up to.

    It is None if those two are alike and so show nothing, as in DPO's first step. A loss that
    cannot be tried, or that draws random numbers, may mix samples for all that is known.

    Args:
        take: Gives a batch of these samples.
    """
    parts = [slice(samples), slice(1), slice(1, samples)]
    given, outputs = state.arguments["weight"], []
    kept = state.model, state.forward
    with Trial(*kept, device=state.device, copy_weights=False) as trial, torch.no_grad():
        trial.enter_context(torch.compiler.set_stance("force_eager"))
        trial.enter_context(checked_indices(state.device))
        trial.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # Such as that one sample has no variance.
        trial.eval(state.model)  # No dropout. `forward` may still ask which loss is wanted.
        state.model.training = state.training
        try:
            for part in parts:
                outputs.append(state.forward(state.model, to_device(take(part), state.device)))
            weights = (
                [float(given(take(part))) for part in parts[1:]] if given else [1, samples - 1]
            )
        except torch.OutOfMemoryError:
            return None
        except Exception:  # One sample has no partner, or a hook has yet to prepare the batch.
            return False
    if (loss := outputs[0].loss) is None:  # A plugin brings the loss, and answers for its pieces.
        return True
    whole, first, rest = (float(output.loss or 0) for output in outputs)
    tolerance = max(1e-5, 2 * torch.finfo(loss.dtype).eps)
    if outputs[0].reduction == "sum":
        joined, rest = first + rest, rest / (samples - 1)
    elif all(weights):
        joined = (first * weights[0] + rest * weights[1]) / sum(weights)
    else:
        return None
    if not math.isclose(whole, joined, rel_tol=tolerance):
        return False
    least_gap = 10 * tolerance
    if outputs[0].weight is None and outputs[0].reduction == "mean":
        # It was not seen to end in a mean. A root would show only by the square of the gap.
        least_gap = math.sqrt(4 * tolerance * samples)
    return None if math.isclose(first, rest, rel_tol=least_gap) else True
