"""What every benchmark is given and gives back, and how it takes time and memory."""

import os
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from retrace.errors import RetraceError

BUDGET_S = 1.0


class MissingError(RetraceError):
    """This machine lacks a program, a library or weights that a benchmark needs."""


class Job(NamedTuple):
    seed: int
    model: str
    folder: Path  # Empty, and kept until the whole run ends.


class Reading(NamedTuple):
    value: float
    note: str = ""
    peak_mb: float | None = None  # By default, that of the process which took it, with children.
    launched: bool = False  # The children did all the work, so only their memory counts.


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result, and the seconds that it took."""
    began_s = time.perf_counter()
    result = work(*arguments)
    return result, time.perf_counter() - began_s


def median_s(work: Callable[[], Any], budget_s: float = BUDGET_S) -> float:
    """The first call only warms up, unless it takes the whole budget."""
    times_s = [timed(work)[1]]
    while times_s[0] < budget_s and sum(times_s[1:]) < budget_s:
        times_s.append(timed(work)[1])
    return statistics.median(times_s[1:] or times_s)


def peak_mb(pid: int) -> float:
    """The kernel's high-water mark of resident memory; 0 for a process that has ended."""
    with suppress(OSError):
        sizes = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
        return max(map(int, sizes), default=0) * 1024 / 1e6
    return 0.0


def descendants(pid: int) -> set[int]:
    children = defaultdict(list)
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            children[int(stat.read().rpartition(b")")[2].split()[1])].append(int(name))
    family = [pid]
    for member in family:
        family += children.pop(member, [])
    return set(family[1:])
