"""Torch's SummaryWriter, changed to write to the run's own event file."""

from collections.abc import Callable
from typing import Any

from torch.utils.tensorboard.writer import FileWriter, SummaryWriter

from hookfit_tensorboard.events import EventFile


class _FileWriter(FileWriter):
    def __init__(self, file: EventFile) -> None:
        self.event_writer: Any = file


class Writer(SummaryWriter):
    def __init__(self, file: EventFile) -> None:
        self._file_writer = _FileWriter(file)
        super().__init__(file.get_logdir())

    def _get_file_writer(self) -> FileWriter:
        # Every add_* method calls this. Torch has no public way to pass in a file writer.
        if self.all_writers is None:
            own = self._file_writer
            vars(self).update(file_writer=own, all_writers={self.log_dir: own})
        return self._file_writer


class SilentWriter:
    """The writer on ranks other than 0. It does nothing, so hooks need not check their rank."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        getattr(SummaryWriter, name)  # A misspelt method raises here too, as on rank 0.
        return lambda *arguments, **options: None
