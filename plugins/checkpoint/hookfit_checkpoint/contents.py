"""Turning a snapshot into the contents of safetensors files, and reading it back."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from hookfit_checkpoint import tensorfile
from hookfit_checkpoint.encoding import decode, encode
from hookfit_checkpoint.manifest import MODEL, STATE, damaged

_EXTRA, _FROZEN = "hookfit.extra", "hookfit.frozen"
_TREE = "tree"


@dataclass
class Contents:
    """What one file will hold. `tree` is written as JSON text, in a tensor of bytes."""

    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    tree: Any = None

    def copied(self, buffers: dict[str, Tensor]) -> "Contents":
        return Contents(tensorfile.copied(self.tensors, buffers), self.metadata, self.tree)

    def write(self, path: Path, cancelled: Event) -> dict[str, int]:
        tensors = dict(self.tensors)
        if self.tree is not None:
            text = bytearray(json.dumps(self.tree, separators=(",", ":")).encode())
            tensors[_TREE] = torch.frombuffer(text, dtype=torch.uint8)
        return tensorfile.write(path, tensors, self.metadata, cancelled)


def of_weights(weights: Mapping[str, Any], frozen: Mapping[str, int]) -> Contents:
    """A file of weights under their own names. Of those in `frozen` it holds only checksums."""
    kept = {name: value for name, value in weights.items() if name not in frozen}
    plain = {name: value.detach() for name, value in kept.items() if tensorfile.is_storable(value)}
    others = {name: value for name, value in kept.items() if name not in plain}
    extra, inner = encode(others, "model.state_dict()", f"{_EXTRA}.")
    metadata = {key: json.dumps(each) for key, each in ((_EXTRA, extra), (_FROZEN, frozen)) if each}
    return Contents(plain | inner, metadata)


def of_snapshot(saved: Mapping[str, Any], frozen: Mapping[str, int]) -> dict[str, Contents]:
    tree, tensors = encode({key: saved[key] for key in saved if key != "model"}, "snapshot")
    return {MODEL: of_weights(saved["model"], frozen), STATE: Contents(tensors, {}, tree)}


def read_weights(path: Path) -> tuple[dict[str, Any], dict[str, int]]:
    """The weights in a file, and the checksums of the frozen ones that it leaves out."""
    with _errors_as_damage(path):
        tensors, metadata = tensorfile.read(path)
        weights = {name: each for name, each in tensors.items() if not name.startswith(_EXTRA)}
        weights |= decode(json.loads(metadata.get(_EXTRA, "{}")), tensors)
        return weights, dict(json.loads(metadata.get(_FROZEN, "{}")))


def read_snapshot(folder: Path) -> tuple[dict[str, Any], dict[str, int]]:
    weights, frozen = read_weights(folder / MODEL)
    with _errors_as_damage(folder / STATE):
        tensors, _ = tensorfile.read(folder / STATE)
        tree = json.loads(tensorfile.to_bytes(tensors[_TREE]))
        return {**decode(tree, tensors), "model": weights}, frozen


@contextmanager
def _errors_as_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as e:
        raise damaged(path, f"it cannot be read as safetensors ({e!s:.200})") from e
