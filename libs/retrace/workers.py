"""Running simulator jobs on every core, and loading ahead in threads."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

import cv2
from threadpoolctl import threadpool_limits

from retrace.errors import RetraceError

Job = TypeVar("Job")
Result = TypeVar("Result")


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def run_jobs(
    work: Callable[[Job], Result], jobs: Sequence[Job], workers: int | None = None
) -> Iterator[Result]:
    """Yield results in order. Workers are spawned, as a GL context does not survive a fork."""
    if workers is not None and workers < 0:
        raise RetraceError(f"workers is {workers}; give 1 or more, or 0 for one a core")
    count = min(workers or core_count(), len(jobs))
    if count <= 1:
        yield from map(work, jobs)
        return
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield from pool.map(work, jobs)
    except BrokenProcessPool:
        raise RetraceError(
            "a worker process died. If memory ran out, lower --workers; a script must call this "
            'under `if __name__ == "__main__":`'
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def ahead(work: Callable[[Job], Result], jobs: Iterable[Job], threads: int = 1) -> Iterator[Result]:
    """`map`, with each thread making one of the next results. With one, jobs run in order."""
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[Result]] = deque()
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def use_one_thread() -> None:
    """For a process that is one of many, where more threads would only contend."""
    cv2.setNumThreads(1)
    threadpool_limits(1)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback.
    use_one_thread()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A parent that is killed outright cannot stop its workers, so they watch for it."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
