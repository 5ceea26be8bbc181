"""Checks of models that read sequences."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from hookfit_doctor.batches import count_rows, map_tensors, target_of, tensors
from hookfit_doctor.checks.model import difference, prediction_of, projection, tolerance
from hookfit_doctor.exam import Exam
from hookfit_doctor.findings import CannotRun, check
from hookfit_doctor.tracing import LossCall, Pass

_PADDING_KEPT = 5  # So that a convolution still has a window that is all padding.


class Alignment(NamedTuple):
    """Targets that are the model's own input tokens, `shift` positions further on.

    All tensors have the samples in their first dimension, and the positions in their second.
    """

    shift: int
    scores: Tensor
    counted: Tensor
    embedded: Tensor  # The lookup's result, which is transposed if `time_first`.
    time_first: bool


def _alignments(seen: Pass) -> Iterator[Alignment]:
    """The latest lookup comes first: in an encoder-decoder model it is the decoder's."""
    calls = [each for each in seen.losses if each.kind in ("logits", "log_probabilities")]
    for call in calls or _own_loss(seen):
        if call.target.is_floating_point() or call.prediction.ndim < 2:
            continue
        for tokens, embedded in reversed(seen.lookups):
            if tokens.ndim == 2 and (found := _align(call, tokens, embedded)):
                yield found
                break


def _own_loss(seen: Pass) -> list[LossCall]:
    """The scores and targets of a loss that is written by hand."""
    pairs = [(scores, index.squeeze(-1)) for scores, index in seen.picks[-1:]]
    pairs.append((seen.output.prediction, seen.output.target))
    return [
        LossCall("loss", "logits", scores.flatten(0, -2), target.flatten())
        for scores, target in pairs
        if isinstance(scores, Tensor) and isinstance(target, Tensor)
        if target.ndim and scores.shape[:-1] == target.shape
    ]


def _align(call: LossCall, tokens: Tensor, embedded: Tensor) -> Alignment | None:
    """The shift and layout under which the most targets agree with the tokens, if nearly all do."""
    best, found = 0.85, None  # Not all: a sequence's last target may face padding.
    # A time-first model may embed its tokens in either layout, and so may score them.
    for time_first, scored_time_first in ((0, 0), (1, 1), (1, 0), (0, 1)):
        rows = tokens.T if time_first else tokens
        if not len(rows) or call.target.numel() % len(rows):
            continue
        shape = (-1, len(rows)) if scored_time_first else (len(rows), -1)
        targets = call.target.reshape(shape).transpose(0, scored_time_first)
        counted = targets != call.ignore_index
        for shift in (1, 0, 2) if abs(targets.shape[1] - rows.shape[1]) <= 2 else ():
            length = min(targets.shape[1], rows.shape[1] - shift)
            if length < 2:
                continue
            wanted = targets[:, :length][counted[:, :length]]
            given = rows[:, shift : shift + length][counted[:, :length]]
            agreement = (wanted == given).float().mean().item()
            # Masked tokens make the targets of a masked language model differ from its input.
            is_enough = agreement > best and (shift or agreement == 1)
            if is_enough and len(wanted) >= 12 and _is_varied(wanted):
                scores = call.prediction.movedim(1, -1)
                scores = scores.reshape(*shape, scores.shape[-1]).transpose(0, scored_time_first)
                best, found = (
                    agreement,
                    Alignment(shift, scores, counted, embedded, bool(time_first)),
                )
    return found


def _is_varied(tokens: Tensor) -> bool:
    """Whether these tokens could not agree with others by chance."""
    return bool(tokens.unique(return_counts=True)[1].max() < 0.7 * len(tokens))


def _shifts(exam: Exam) -> set[int]:
    with torch.no_grad():
        return {each.shift for each in _alignments(exam.training_pass)}


@check(
    "labels-shifted-twice",
    fix="Shift once. A Hugging Face model shifts by itself, so give it labels equal to input_ids.",
    at="start",
)
def labels_shifted_twice(exam: Exam) -> str | None:
    if exam.once(_shifts) != {2}:
        return None
    return "Position t is scored against the input token at t + 2, and not the next one."


@check(
    "sees-future",
    fix="Give attention a causal mask, pad convolutions on the left only, make recurrent layers "
    "one-directional, and do not normalize or pool over positions. The targets must be the "
    "inputs shifted by one.",
)
def sees_future(exam: Exam) -> str | None:
    shifts = exam.once(_shifts)
    if 1 not in shifts and shifts != {0}:
        raise CannotRun("The targets are not the next tokens of the input.")
    found = _aligned_pass(exam, int(1 in shifts))
    positions = found.counted.nonzero()[:, 1]
    tokens = found.embedded.shape[0 if found.time_first else 1]
    cut = min(int(positions.median()), tokens - 2)
    with torch.enable_grad():
        value = projection(found.scores[:, : cut + 1][found.counted[:, : cut + 1]])
    (gradient,) = exam.differentiate(value, [found.embedded], evaluating=True)
    if gradient is None:
        raise CannotRun("No gradient reaches the embedded tokens.")
    sizes = gradient.transpose(0, int(found.time_first)).float().abs().amax(-1)
    past, future = sizes[:, : cut + 1].max(), sizes[:, cut + 1 :].max()
    # A mask gives exactly 0, but a convolution by FFT leaves rounding errors.
    looks_ahead = future > max(1e-5, 2 * torch.finfo(gradient.dtype).eps) * past
    if not found.shift:  # An autoencoder has such targets too, but it reads the whole sequence.
        is_causal = past > 0 and not looks_ahead
        return (
            "Each position is scored against the very token that it is given."
            if is_causal
            else None
        )
    if not looks_ahead:
        return None
    return (
        f"The predictions up to position {cut} depend on later tokens, which they are meant to "
        f"predict. The gradient to those is {future / past:.2g} times that to earlier ones."
    )


def _aligned_pass(exam: Exam, shift: int) -> Alignment:
    """Try a few samples first, which is cheaper. Not every forward pass takes them."""
    few = [exam.take([0, 1, 2, 3])] if count_rows(exam.batch) > 4 else []
    for batch in (*few, exam.batch):
        try:
            seen = exam.run(batch, evaluating=True, follow_inputs=True)
        except Exception:
            if batch is exam.batch:
                raise
            continue
        with torch.enable_grad():
            if found := next((each for each in _alignments(seen) if each.shift == shift), None):
                return found
    raise CannotRun("In eval mode, the targets are not the next tokens of the input.")


@check(
    "padding-changes-output",
    fix="Pass the padding mask to attention, leave padding out of means over positions, and pack "
    "the input of a recurrent layer.",
)
def padding_changes_output(exam: Exam) -> str | None:
    name, lengths, width = _padded_input(exam)
    for other in tensors(exam.batch).values():  # Cut nothing real from a second sequence.
        if other.shape[1:2] == (width,):
            is_as_last = (other == other[:, -1:]).reshape(len(other), width, -1).all(2)
            lengths = lengths.maximum(_lengths(is_as_last))
    row = int(lengths.where(lengths > 0, width).argmin())
    length = int(lengths[row])
    if not 0 < length <= width - 2:
        raise CannotRun("Another sequence in the batch has no padding to cut off.")
    shorter = length + min((width - length) // 2, _PADDING_KEPT)
    sample = exam.take([row])
    trimmed = map_tensors(
        sample, lambda each: each[:, :shorter] if each.shape[1:2] == (width,) else each
    )
    passes = [exam.run(each, evaluating=True) for each in (sample, trimmed)]
    long, short = map(prediction_of, passes)
    for dim in range(short.ndim):  # Of an output for each position, compare the real positions.
        if long.shape[dim] != short.shape[dim]:
            if long.shape[dim] - short.shape[dim] != width - shorter:
                raise CannotRun("The output's positions are not those of the input.")
            real = max(1, short.shape[dim] - (shorter - length))
            long, short = long.narrow(dim, 0, real), short.narrow(dim, 0, real)
    change = difference(long, short).max()
    if change <= tolerance(passes[0], exam):
        return None
    return (
        f"A sample of {name} has {length} positions. Padding it to {width} in place of {shorter} "
        f"changed its output by {change:.2g} times its mean size."
    )


def _padded_input(exam: Exam) -> tuple[str, Tensor, int]:
    """The name of a tensor that is padded on the right, the lengths of its rows, and its width."""
    found, target = tensors(exam.batch), target_of(exam.batch)
    for name, values in found.items() if count_rows(exam.batch) > 1 else ():
        is_tokens = values.ndim == 2 and not values.is_floating_point()
        if values is target or not (is_tokens or values.ndim == 3) or values.shape[1] < 4:
            continue
        if is_tokens and len(values.unique()) <= 2:  # A mask.
            continue
        width = values.shape[1]
        for filler in values[:, -1].unique()[:8] if is_tokens else [0]:
            is_filler = (values == filler).reshape(len(values), width, -1).all(2)
            lengths = _lengths(is_filler)
            only_at_ends = is_filler.sum() == (width - lengths).sum()
            if not only_at_ends or not ((lengths > 0) & (lengths <= width - 2)).any():
                continue
            is_declared = any(
                _tells_lengths(each, lengths, width)
                for each in found.values()
                if each is not values
            )
            is_plain = is_tokens and len(lengths.unique()) > 2 and is_filler.sum() >= 8
            if is_declared or is_plain:
                return name, lengths, width
    raise CannotRun("The batch has no sequences that are padded on the right.")


def _lengths(is_filler: Tensor) -> Tensor:
    return is_filler.shape[1] - is_filler.flip(1).long().cumprod(1).sum(1)


def _tells_lengths(other: Tensor, lengths: Tensor, width: int) -> bool:
    if other.shape == (len(lengths), width):
        counts = (other != 0).sum(1)
        return torch.equal(counts, lengths) or torch.equal(width - counts, lengths)
    return other.shape == lengths.shape and torch.equal(other.to(lengths), lengths)
