"""What a loss's autograd graph shows, or nothing where this torch does not show it.

`nodes.py` and `loss_terms.py` lean on the names and private attributes of autograd's nodes. So
they are first tried on losses whose answers are known, and never used if they get one wrong.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hookfit.inspection.loss_terms import LossTerm, read_terms
from hookfit.inspection.nodes import reduced_dims, rows_compared


class LossGraph(NamedTuple):
    """What `read_loss_graph` has found.

    Attributes:
        terms: The terms that add up to the loss.
        rows_compared: How many rows the loss compares with each other, as a contrastive loss
            does. It is 0 for any other loss.
    """

    terms: list[LossTerm]
    rows_compared: int


def read_loss_graph(loss: Tensor, samples: int) -> LossGraph | None:
    """What a scalar loss over so many samples is made of. This does not wait for the device.

    It is None if this version of torch does not let the graph be read.

    Example:
        if graph := read_loss_graph(output.loss, len(batch[0])):
            is_mean = all(term.kind == "mean" for term in graph.terms)
    """
    if not _can_read_graphs():
        return None
    try:
        return _read(loss, samples)
    except AttributeError:  # A node that the known losses do not have has lost a private name.
        return None


def _read(loss: Tensor, samples: int) -> LossGraph:
    rows = rows_compared(loss.grad_fn, samples) if loss.grad_fn else 0
    return LossGraph(read_terms(loss, samples), rows)


@functools.cache
def _can_read_graphs() -> bool:
    # A new thread is outside the caller's autocast, no_grad, dispatch modes and saved-tensor hooks.
    with ThreadPoolExecutor(1) as thread:
        trial = thread.submit(_reads_known_losses)
    return trial.exception() is None and trial.result()


def _reads_known_losses() -> bool:
    weight = torch.ones(2, 4, device="cpu", requires_grad=True)
    scores = F.linear(torch.ones(3, 2, device="cpu"), weight.T, weight[0])  # Of 3 samples.
    target = torch.tensor([0, 1, -100], device="cpu")
    per_sample = F.cross_entropy(scores, target, reduction="none")
    known = [
        (F.cross_entropy(scores, target), "mean", 2),
        (F.mse_loss(scores, scores.detach()), "mean", 12),
        (0.5 * scores.abs().sum(1).view(-1).mean(), "mean", 3),
        ((per_sample * (target >= 0)).sum() / 2, "mean", 2),
        (scores.square().sum(), "sum", 12),
        (scores.square().mean().sqrt(), "nonlinear", 1),
    ]
    for loss, kind, items in known:
        (term,), rows = _read(loss, samples=3)
        if (term.kind, term.items, rows) != (kind, items, 0):
            return False
    contrastive = _read((scores @ scores.T).mean(), samples=3)
    return contrastive.rows_compared == 3 and reduced_dims(scores.sum(-1).grad_fn) == [1]
