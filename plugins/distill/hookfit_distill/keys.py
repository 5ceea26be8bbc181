"""Recognizing a sample by its content, in whatever batch and with whatever padding it comes."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from hookfit import Batch, UsageError, to_device
from hookfit_distill import samples
from hookfit_distill.task import IGNORED, attention_mask


def teacher_input(batch: Batch, needs_labels: bool) -> Batch:
    """The batch without its target. An encoder-decoder makes its decoder's input from that."""
    if isinstance(batch, (tuple, list)) and len(batch) in (1, 2):
        return batch[0]
    if isinstance(batch, Mapping):
        return {key: value for key, value in batch.items() if key != "labels" or needs_labels}
    return batch


def identify(batch: Batch, positions: torch.Size, needs_labels: bool) -> tuple[list[bytes], Tensor]:
    """Each sample's key, and a mask shaped `positions` that is False at padding, on the CPU."""
    inputs = to_device(teacher_input(batch, needs_labels), torch.device("cpu"))
    parts = dict(inputs) if isinstance(inputs, Mapping) else {"input": inputs}
    mask = decoder_mask = attention_mask(parts)
    if mask is not None:
        del parts["attention_mask"]
    if needs_labels:
        decoder_mask = _up_to_the_last_label(parts.get("labels"))
    digests = [hashlib.sha256() for _ in range(positions[0])]
    for name, value in sorted(parts.items()):
        own_mask = decoder_mask if name == "labels" or name.startswith("decoder_") else mask
        if isinstance(value, Tensor) and own_mask is not None and value.shape[:2] == own_mask.shape:
            rows = [_as_text(row[real]) for row, real in zip(value, own_mask, strict=True)]
        else:
            rows = _whole_rows(value, len(digests))
        for digest, row in zip(digests, rows, strict=True):
            digest.update(name.encode() + b"\0" + row)
    if decoder_mask is None or decoder_mask.shape != positions:
        decoder_mask = torch.ones(positions, dtype=torch.bool, device="cpu")
    return [digest.digest() for digest in digests], decoder_mask


def _up_to_the_last_label(labels: object) -> Tensor | None:
    if not isinstance(labels, Tensor) or labels.ndim != 2:
        return None
    return (labels != IGNORED).flip(1).cumsum(1).flip(1) > 0


def _as_text(row: Tensor) -> bytes:
    header = f"{str(row.dtype).removeprefix('torch.')}{list(row.shape)}\0".encode()
    return header + samples.rows_as_bytes(row.unsqueeze(0))[0]


def _whole_rows(value: object, count: int) -> list[bytes]:
    """What each sample has of a part of the batch. One that is not per sample belongs to all."""
    if isinstance(value, Tensor) and value.layout == torch.strided:
        per_sample = value.shape[:1] == (count,)
        return [_as_text(row) for row in value] if per_sample else [_as_text(value)] * count
    if isinstance(value, (str, int, float, type(None))):
        return [repr(value).encode()] * count
    if isinstance(value, (list, tuple)):
        if len(value) == count and all(isinstance(each, (str, int, float)) for each in value):
            return [repr(each).encode() for each in value]
        columns = [_whole_rows(each, count) for each in value]
        return [b"".join(column[index] for column in columns) for index in range(count)]
    raise UsageError(
        f"Stored logits are found by a sample's content, and a {type(value).__name__} cannot be "
        "split into samples. Make the input a tensor, or a tuple or flat mapping of tensors."
    )
