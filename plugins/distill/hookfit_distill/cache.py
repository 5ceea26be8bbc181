"""A cache of the teacher's outputs (its "answers"), keyed by a digest of each sample."""

import hashlib
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from hookfit import Batch, State, to_device
from hookfit.toolkit import warn_inexact
from hookfit_distill import samples
from hookfit_distill.samples import DIGEST_BYTES, uncacheable

SAVED_BYTES = 64 * 2**20  # A larger cache would make every checkpoint slow.
_ENTRY_BYTES = 200  # The key, the headers of two bytes objects, and a slot in a dict.


@dataclass
class _Table:
    """The answers to all inputs of one shape.

    Attributes:
        layout: The dtype and shape of each tensor in one sample's answer.
        rows: Each sample's answer as bytes, by the sample's digest.
    """

    layout: list[tuple[str, list[int]]]
    rows: dict[bytes, bytes] = field(default_factory=dict)

    def unpack(self, rows: list[bytes], device: torch.device) -> list[Tensor]:
        data, start, parts = to_device(samples.from_bytes(rows), device), 0, []
        for name, shape in self.layout:
            dtype = getattr(torch, name)
            end = start + prod(shape) * dtype.itemsize
            part = data[:, start:end].flatten()
            parts.append((part.clone() if start else part).view(dtype).view(len(rows), *shape))
            start = end
        return parts


class Cache:
    """Holds answers on the CPU, up to `limit` bytes.

    A full cache evicts nothing. Every epoch uses each sample once, so replacing one entry with
    another would not raise the hit rate.

    Args:
        source: A digest of the teacher, so that a resumed run never uses another's answers.
    """

    def __init__(self, limit: int, source: str) -> None:
        self._limit, self._source = limit, source
        self._tables: dict[str, _Table] = {}
        self._size = 0
        self._full = False

    def answer(self, state: State, batch: Batch, ask: Callable[[Batch], list[Any]]) -> list[Tensor]:
        """The result of `ask(batch)`. Only the samples that are not cached are passed to `ask`."""
        shared, keys = samples.digests(batch)
        table = self._tables.get(shared)
        known = table.rows if table else {}
        missing = {key: index for index, key in enumerate(keys) if key not in known}
        fresh: dict[bytes, bytes] = {}
        if missing:
            if len(missing) < len(keys):
                batch = samples.select(batch, list(missing.values()), len(keys))
            parts = _ask_deterministically(ask, batch, state.device)
            layout = _layout(parts, len(missing))
            table = self._tables.setdefault(shared, _Table(layout))
            if layout != table.layout:
                raise uncacheable("the shape of one sample's answer depends on the other samples")
            packed = torch.cat([samples.as_bytes(part).cpu() for part in parts], 1)
            fresh = dict(zip(missing, samples.rows_as_bytes(packed), strict=True))
            if not self._store(table, fresh) and not self._full:
                self._full = True
                state.print(
                    f"Distill's cache is full at {self._size:,} bytes, so the teacher runs for "
                    "every further input. Raise cache_bytes=, or drop cache=True if the inputs "
                    "are augmented and never repeat.",
                    file=sys.stderr,
                )
        assert table is not None
        return table.unpack([fresh.get(key) or known[key] for key in keys], state.device)

    def _store(self, table: _Table, rows: Mapping[bytes, bytes]) -> bool:
        for key, row in rows.items():
            if self._size + len(row) + _ENTRY_BYTES > self._limit:
                return False
            table.rows[key] = row
            self._size += len(row) + _ENTRY_BYTES
        return True

    def state_dict(self) -> dict[str, Any]:
        # An answer's last bit depends on the batch it was computed in, so an exact resume
        # needs the cached answers themselves.
        if self._size > SAVED_BYTES:
            return {"source": self._source, "tables": None}
        tables = {
            shared: {
                "layout": table.layout,
                "rows": samples.from_bytes([key + row for key, row in table.rows.items()]),
            }
            for shared, table in self._tables.items()
            if table.rows
        }
        return {"source": self._source, "tables": tables}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["source"] != self._source:
            warn_inexact("the teacher or features= has changed, so its cache starts empty.")
        elif saved["tables"] is None:
            warn_inexact(
                f"the teacher's cache was over {SAVED_BYTES // 2**20} MiB and was not saved. Its "
                "answers are computed again in other batches, which can change their last bits."
            )
        else:
            for shared, each in saved["tables"].items():
                layout = [(name, list(shape)) for name, shape in each["layout"]]
                table = self._tables[shared] = _Table(layout)
                rows = samples.rows_as_bytes(each["rows"])
                self._store(table, {row[:DIGEST_BYTES]: row[DIGEST_BYTES:] for row in rows})


def teacher_digest(teachers: nn.Module, layers: list[str], trained: list[nn.Parameter]) -> str:
    """`trained` is left out: of a teacher's tensors, only an adapter that is off can be in it."""
    digest, left_out = hashlib.sha256(repr(layers).encode()), set(map(id, trained))
    for live in teachers.state_dict(keep_vars=True).values():
        value = live.detach() if isinstance(live, Tensor) and id(live) not in left_out else None
        if type(value) is Tensor and value.layout == torch.strided and not value.is_quantized:
            digest.update(samples.rows_as_bytes(value.unsqueeze(0))[0])
    return digest.hexdigest()


def _layout(parts: list[Any], count: int) -> list[tuple[str, list[int]]]:
    for part in parts:
        if not isinstance(part, Tensor) or part.shape[:1] != (count,):
            found = f"shaped {tuple(part.shape)}" if isinstance(part, Tensor) else "no tensor"
            raise uncacheable(f"an answer to {count} samples is {found}, not ({count}, ...)")
    return [(str(part.dtype).removeprefix("torch."), list(part.shape[1:])) for part in parts]


def _ask_deterministically(
    ask: Callable[[Batch], list[Any]], batch: Batch, device: torch.device
) -> list[Any]:
    before = _generator_states(device)
    parts = ask(batch)
    if any(before.get(name, now) != now for name, now in _generator_states(device).items()):
        raise uncacheable(
            "its forward pass draws random numbers, so a kept answer would be stale. Augment in "
            "the dataset or in transform_batch, where the cache sees the result"
        )
    return parts


def _generator_states(device: torch.device) -> dict[str, Any]:
    states = [torch.get_rng_state()]
    if device.type != "cpu":
        states.append(torch.get_device_module(device).get_rng_state(device))
    found = {"torch": samples.rows_as_bytes(torch.cat(states)[None]), "python": random.getstate()}
    if numpy := sys.modules.get("numpy.random"):
        parts = numpy.get_state(legacy=False)["state"].values()
        found["numpy"] = [each.tobytes() if hasattr(each, "tobytes") else each for each in parts]
    return found
