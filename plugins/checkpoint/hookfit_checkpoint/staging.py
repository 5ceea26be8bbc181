"""The hidden folder that all processes write their files into, before rank 0 takes it over."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from threading import Event

from hookfit.toolkit import read_json
from hookfit_checkpoint.contents import Contents
from hookfit_checkpoint.manifest import Sums
from hookfit_checkpoint.moving import remove
from hookfit_checkpoint.store import explaining_errors

_POLL_S = 0.05


class Staging:
    """Lets rank 0 find out when every process has written its files.

    A background thread cannot use the run's collectives, which training is using. So each process
    leaves a receipt with its files' checksums in the folder, and rank 0's thread waits for them.
    Whenever the main threads wait for a write, they `decide` it, which ends that wait.
    """

    def __init__(self, folder: Path, processes: int) -> None:
        self.folder = folder
        self._receipts = [folder / f"rank-{rank}.json" for rank in range(processes)]
        self._decided = Event()
        self._sums: Sequence[Sums] | None = None

    def write(self, rank: int, files: Mapping[str, Contents], cancelled: Event) -> Sums:
        with explaining_errors(self.folder):
            sums = {name: each.write(self.folder / name, cancelled) for name, each in files.items()}
            self._receipts[rank].write_text(json.dumps(sums))
        return sums

    def decide(self, sums: Sequence[Sums] | None) -> None:
        """Give what `write` returned in each process, or None if one of them failed."""
        self._sums = sums
        self._decided.set()

    def wait(self) -> Sums | None:
        """The sums of all files once they are written, or None if they never will be."""
        found: list[Sums] = []
        while len(found) < len(self._receipts) and not self._decided.wait(_POLL_S):
            with suppress(OSError, ValueError):  # A receipt is not there yet, or not all of it.
                for receipt in self._receipts[len(found) :]:
                    found.append(read_json(receipt, dict))
        by_rank = found if len(found) == len(self._receipts) else self._sums
        if by_rank is None:
            return None
        for receipt in self._receipts:
            remove(receipt)
        return {name: entry for sums in by_rank for name, entry in sums.items()}
