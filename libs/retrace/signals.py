"""Handling signals for a while."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def handled(
    numbers: Iterable[signal.Signals], handler: Callable[[int, Any], object] | signal.Handlers
) -> Iterator[None]:
    """It does nothing off the main thread, where Python sets no handlers."""
    with ExitStack() as stack:
        for number in numbers if threading.current_thread() is threading.main_thread() else ():
            stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


def fatal(*numbers: signal.Signals) -> list[signal.Signals]:
    """Those that would now end the program at once. One that `nohup` ignores is not among them."""
    return [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
