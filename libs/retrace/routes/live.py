"""Recording from a camera, which has no end of its own."""

import math
import signal
import time
from collections.abc import Callable, Iterator
from types import FrameType

from retrace.errors import RetraceError
from retrace.routes.frames import Frame

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # The last is a dropped SSH session.


class _Cut(BaseException):
    """Breaks off the wait for a frame."""


class Take:
    """While it is open, a signal ends `frames` and not the process, so the route can be saved.

    Main thread only. A camera that drops out ends `frames` too, and leaves its error in `fault`.
    """

    def __init__(self, camera: Iterator[Frame], seconds: float | None = None) -> None:
        self.fault: RetraceError | None = None
        self._camera, self._seconds = camera, seconds or math.inf
        self._ended = self._waiting = False

    def __enter__(self) -> "Take":
        self._handlers = {number: signal.signal(number, self._end) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def frames(self, on_start: Callable[[], object]) -> Iterator[Frame]:
        deadline_s = None
        try:
            while frame := self._next():
                if deadline_s is None:
                    deadline_s = time.monotonic() + self._seconds
                    on_start()
                yield frame
                if time.monotonic() >= deadline_s:
                    return
        except _Cut:
            pass
        except RetraceError as error:
            if deadline_s is None:
                raise
            self.fault = error

    def _next(self) -> Frame | None:
        self._waiting = True
        try:
            return None if self._ended else next(self._camera, None)
        finally:
            self._waiting = False

    def _end(self, _number: int, _frame: FrameType | None) -> None:
        self._ended = True
        if self._waiting:
            self._waiting = False
            raise _Cut
