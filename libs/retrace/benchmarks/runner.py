"""From a table of cases to rows. Every call has a fresh process, so its memory is its own."""

import importlib
import multiprocessing
import os
import tempfile
import traceback
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

from retrace.benchmarks.measure import Job, Reading, descendants, peak_mb
from retrace.errors import RetraceError

POLL_S = 0.05
Via = Literal["python", "command", "grpc"]


@dataclass(frozen=True)
class Call:
    """`target` is module:function, which gets a Job and `arguments`. Those may be calls too."""

    target: str
    arguments: tuple[Any, ...] = ()
    key: str | None = None  # Picks one of several results.

    def __getitem__(self, key: str) -> "Call":
        return replace(self, key=key)


class Case(NamedTuple):
    name: str
    size: str
    unit: str
    ours: Call
    baseline: Call | None = None
    via: Via = "python"


class Row(NamedTuple):
    name: str
    via: Via
    size: str
    ours: float
    baseline: float | None
    unit: str
    ratio: float | None  # Above 1 where we are better: less time, or more a second.
    peak_mb: float | None
    note: str


class Runner:
    """Makes each call once, so that rows share inputs and baselines."""

    def __init__(self, seed: int, model: str, scratch: Path) -> None:
        self._seed, self._model, self._scratch = seed, model, scratch
        self._results: dict[Call, Any] = {}

    def row(self, case: Case) -> Row:
        theirs = case.baseline and self.result(case.baseline)  # First, as it needs more extras.
        ours, baseline, ratio = self.result(case.ours), None, None
        notes = [ours.note] * bool(ours.note)
        if theirs:
            baseline, is_rate = theirs.value, case.unit.endswith("/s")
            ratio = ours.value / baseline if is_rate else baseline / ours.value
            notes += [f"baseline {theirs.note}"] * bool(theirs.note)
        figures = ours.value, baseline, case.unit, ratio, ours.peak_mb
        return Row(case.name, case.via, case.size, *figures, "; ".join(notes))

    def result(self, call: Call) -> Any:
        if (whole := replace(call, key=None)) not in self._results:
            arguments = [self.result(a) if isinstance(a, Call) else a for a in call.arguments]
            job = Job(self._seed, self._model, Path(tempfile.mkdtemp(dir=self._scratch)))
            self._results[whole] = _in_fresh_process(call.target, job, arguments)
        result, own_mb, children_mb = self._results[whole]
        result = result if call.key is None else result[call.key]
        if isinstance(result, Reading) and result.peak_mb is None:
            return result._replace(peak_mb=children_mb + (0 if result.launched else own_mb))
        return result


def _in_fresh_process(target: str, job: Job, arguments: list[Any]) -> tuple[Any, float, float]:
    """The result, and the peak memory of the process and of its children."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, target, job, arguments))
    process.start()
    sender.close()
    assert process.pid
    children_mb, before = 0.0, set[int]()
    try:
        while not receiver.poll(POLL_S):
            # Seen twice, as between fork and exec a child shows its parent's memory.
            now = descendants(process.pid)
            children_mb, before = max(children_mb, sum(map(peak_mb, now & before))), now
        result, own_mb = receiver.recv()
    except EOFError:
        raise RetraceError(f"the process for {target} died; see if memory ran out") from None
    finally:
        receiver.close()
        process.join()
    if isinstance(result, BaseException):
        raise result
    return result, own_mb, children_mb


def _serve(sender: Connection, target: str, job: Job, arguments: list[Any]) -> None:
    os.dup2(2, 1)  # Standard output is for the command's result alone.
    module, function = target.split(":")
    try:
        result = getattr(importlib.import_module(module), function)(job, *arguments)
    except KeyboardInterrupt:  # Which the parent gets too.
        return
    except (RetraceError, ModuleNotFoundError) as error:
        result = error
    except Exception:
        result = RuntimeError(f"{target} failed\n{traceback.format_exc()}")
    sender.send((result, peak_mb(os.getpid())))
