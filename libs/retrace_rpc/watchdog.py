"""A deadline for each message of a stream, which gRPC itself has only for a whole call."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_deadlines: dict[object, tuple[float, Callable[[], object]]] = {}
_started = threading.Lock()


@contextmanager
def within(seconds: float, cancel: Callable[[], object]) -> Iterator[None]:
    """Call `cancel` if the block takes longer. One thread serves all: a timer a tick costs more."""
    if _started.acquire(blocking=False):
        threading.Thread(target=_watch, daemon=True).start()
    key = object()
    _deadlines[key] = time.monotonic() + seconds, cancel
    try:
        yield
    finally:
        del _deadlines[key]


def _watch() -> None:
    while True:
        time.sleep(0.1)
        for deadline_s, cancel in _deadlines.copy().values():
            if time.monotonic() > deadline_s:
                cancel()
