"""Uploading in a thread, so that a slow or failing store never holds training up."""

import math
import time
from collections.abc import Callable
from functools import partial
from threading import Thread

from hookfit_mirror.errors import LeaseLost, MirrorError, StoreError
from hookfit_mirror.picture import Picture, Unsettled, drop_links, take_picture
from hookfit_mirror.upload import Uploader

_POLL_S = 0.05
_RETRY_S = 1.0
_LONG_WAIT_S = 3.0
_UNSETTLED_TO_REPORT = 3


class Background:
    """Runs one upload at a time. Only the main thread calls its methods.

    Attributes:
        due: When the next upload should start, by `time.monotonic`.
        failure: Why the latest upload failed, or None if it succeeded.
    """

    def __init__(self, uploader: Uploader, every_seconds: float, give_up_seconds: float) -> None:
        self.uploader = uploader
        self.due = -math.inf
        self.failure: Exception | None = None
        self._every_seconds, self._give_up_seconds = every_seconds, give_up_seconds
        self._thread: Thread | None = None
        self._unsettled = 0

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    @property
    def trouble(self) -> Exception | None:
        """What keeps the mirror from being current, if anything does."""
        if self.is_busy and self._is_out_of_patience():
            return self.failure or self._no_answer()
        return self.uploader.lease.lost or self.failure

    def start_upload(self, step: int) -> Picture | None:
        """Take a picture and start to upload it, unless an upload is under way."""
        if self.is_busy:
            return None
        self.uploader.last_progress = time.monotonic()
        return self._start_upload(step, is_last=False)

    def _start_upload(self, step: int, is_last: bool) -> Picture | None:
        uploader = self.uploader
        try:
            uploader.check_folder()
            picture = take_picture(uploader.run_dir, step, uploader.uploaded)
        except Unsettled as error:
            self._unsettled += 1  # Once is bad luck, and the next step tries again.
            if is_last or self._unsettled >= _UNSETTLED_TO_REPORT:
                self.failure, self.due = error, time.monotonic() + self._every_seconds
            return None
        except (OSError, MirrorError) as error:
            self.failure, self.due = error, time.monotonic() + self._every_seconds
            return None
        self._unsettled = 0
        self._start(partial(self._upload, picture, is_last))
        return picture

    def _upload(self, picture: Picture, is_last: bool) -> None:
        try:
            self.uploader.upload(picture, is_last)
            self.failure = None
        except Exception as error:
            self.failure = error
        finally:
            drop_links(self.uploader.run_dir)
            self.due = time.monotonic() + self._every_seconds

    def wait_while_progressing(self) -> None:
        """Let the upload that is under way end, unless the store has gone silent."""
        while self.is_busy and time.monotonic() - self.uploader.last_progress < _LONG_WAIT_S:
            time.sleep(_POLL_S)

    def upload_and_wait(self, step: int, on_long_wait: Callable[[], None]) -> Exception | None:
        """Upload the folder as it is now. Returns the cause if that has not been possible."""
        uploader = self.uploader
        began = progress = uploader.last_progress = time.monotonic()
        sent, has_tried = uploader.parts_sent, False
        while True:
            if self._thread is not None:
                self._thread.join(_POLL_S)
            if time.monotonic() - began > _LONG_WAIT_S:
                on_long_wait()
                began = math.inf
            if self.is_busy:
                if self._is_out_of_patience():
                    return self.failure or self._no_answer()
                continue
            if has_tried:
                if self.failure is None or isinstance(self.failure, LeaseLost):
                    return self.failure
                # If the folder keeps changing, sending more of it brings the end no closer.
                if uploader.parts_sent > sent and isinstance(self.failure, StoreError):
                    sent, progress = uploader.parts_sent, time.monotonic()
                if time.monotonic() - progress > self._give_up_seconds:
                    return self.failure
                time.sleep(min(_RETRY_S, self._give_up_seconds))
            self._start_upload(step, is_last=True)
            has_tried = True

    def release_lease(self) -> None:
        self._start(self.uploader.lease.release).join(self._give_up_seconds)

    def _start(self, work: Callable[[], None]) -> Thread:
        # A daemon, because a request that hangs must not keep the process from ending.
        self._thread = Thread(target=work, name="hookfit-mirror", daemon=True)
        self._thread.start()
        return self._thread

    def _is_out_of_patience(self) -> bool:
        return time.monotonic() - self.uploader.last_progress > self._give_up_seconds

    def _no_answer(self) -> MirrorError:
        return MirrorError(f"the store has not answered for {self._give_up_seconds:g} s")
