"""Running torch's profiler over a few steps, to count their FLOPs or to write a trace."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

from hookfit.toolkit import replace_file


def is_profiler_busy() -> bool:
    """Whether a profiler is running. torch allows only one at a time."""
    return bool(autograd_profiler._is_profiler_enabled)


class Operators:
    """Records the operators that run from now until `stop`, with their inputs' shapes."""

    def __init__(self) -> None:
        self._profiler: Any = autograd_profiler.profile(record_shapes=True)
        self._recording = ExitStack()
        _show_custom_operators(self._recording)
        with _without_log_lines():
            self._recording.enter_context(self._profiler)

    def stop(self) -> None:
        with _without_log_lines():
            self._recording.close()

    def events(self) -> Any:
        return self._profiler.function_events


def _show_custom_operators(recording: ExitStack) -> None:
    """Send custom operators through torch's C++ dispatcher until `recording` is closed.

    From torch 2.14 on they take a shortcut that the profiler does not see. The switch is private.
    Without it, only the operators that they call are counted.
    """
    custom_ops = sys.modules.get("torch._library.custom_ops")
    for definition in list(getattr(custom_ops, "OPDEFS", {}).values()):
        operator: Any = getattr(definition, "_opoverload", None)
        use_shortcut = getattr(operator, "_enable_pyobj_dispatch", None)
        if use_shortcut and getattr(operator, "_pyobj_dispatcher", None):
            use_shortcut(False)
            recording.callback(use_shortcut, True)


class Trace:
    """Records a trace from now until `write`."""

    def __init__(self, device: torch.device) -> None:
        wanted = "CPU", device.type.upper()
        supported: set[ProfilerActivity] = torch.profiler.supported_activities()
        self._activities = [each for each in supported if each.name in wanted]
        self._profiler = torch.profiler.profile(activities=self._activities, record_shapes=True)
        with _without_log_lines():
            self._profiler.start()

    def set_recording(self, enabled: bool) -> None:
        with _without_log_lines():
            self._profiler.toggle_collection_dynamic(enabled, self._activities)

    def write(self, path: Path) -> None:
        with _without_log_lines():
            self._profiler.stop()
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_file(path) as temporary:
            temporary.touch()  # torch would only log that it cannot write there.
            self._profiler.export_chrome_trace(str(temporary))


@contextmanager
def _without_log_lines() -> Iterator[None]:
    """Drop the lines that the profiler's C++ code prints each time it starts, pauses or stops."""
    sys.stderr.flush()
    with tempfile.TemporaryFile() as caught, open(os.dup(2), "wb") as stderr:
        os.dup2(caught.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            caught.seek(0)
            # The last comes from a CUDA build of torch on a machine without a GPU.
            routine = b"USDT:", b"Toggling CPU activity", b"gpuGetDeviceCount failed"
            stderr.writelines(line for line in caught if not any(x in line for x in routine))
