"""`retrace bench`."""

import argparse
import fnmatch
import math
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from retrace.benchmarks import catalogue
from retrace.benchmarks.catalogue import KEYFRAMES, ROUTES, SIZES
from retrace.benchmarks.measure import MissingError
from retrace.benchmarks.runner import Call, Case, Row, Runner
from retrace.errors import RetraceError
from retrace.sim.seeds import MAX_SEED, world_seed
from retrace_cli.output import Commands, Output, add_model_option, table

WORKER_COUNTS = (1, 4, 16, 64)
HEADING = "Seed {seed}, {seconds:.0f} s: {processor}, {cores} cores, {gl_renderer}, {onnx_provider}"
ONLY_BY_NAME = ("queue", "scaling")


def add_commands(commands: Commands) -> None:
    bench = commands.add_parser("bench")
    bench.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="a row, such as tick, training, collection or rendering; the start of several, such "
        "as teach; or a pattern, such as 'tick*' (default: all but queue and scaling)",
    )
    bench.add_argument("--seed", type=int, metavar="K", help="of the inputs (default: a fresh one)")
    bench.add_argument(
        "--scene",
        action="append",
        default=[],
        metavar="FILE",
        help="also time loading and drawing this glTF scene; may be repeated",
    )
    add_model_option(bench)
    bench.set_defaults(run=_bench)


def _bench(options: argparse.Namespace) -> Output:
    seed = secrets.randbelow(MAX_SEED + 1) if options.seed is None else options.seed
    world_seed("evaluation", seed, 0)  # Which refuses one that is out of range.
    cases, began_s = _chosen(options.names, options.scene), time.monotonic()
    model = options.model if options.model == "default" else os.path.abspath(options.model)
    rows, skipped = [], []
    _say(f"Seed {seed}")
    with tempfile.TemporaryDirectory(prefix="retrace-bench-") as scratch:
        runner = Runner(seed, model, Path(scratch))
        machine = runner.result(catalogue.MACHINE)
        for number, case in enumerate(cases, 1):
            _say(f"[{number}/{len(cases)}, {time.monotonic() - began_s:.0f} s] {case.name}")
            try:
                rows.append(row := runner.row(case))
                _say(f"  {_cell(row.ours)} {row.unit}, ratio {_cell(row.ratio)}")
            except (MissingError, ModuleNotFoundError) as error:
                if options.names:
                    raise
                reason = f"it needs {error.name}" if isinstance(error, ImportError) else str(error)
                skipped.append({"name": case.name, "reason": reason})
                _say("  skipped")
    values = {"seed": seed, **machine, "seconds": time.monotonic() - began_s, "skipped": skipped}
    return Output(values | {"rows": [row._asdict() for row in rows]}, _text(values, rows))


def all_cases() -> list[Case]:
    return [*catalogue.cases(), *_service_cases()]


def _service_cases() -> Iterator[Case]:
    def call(function: str, *arguments: Any) -> Call:
        return Call(f"retrace_services.benchmarks:{function}", arguments)

    for end, times in SIZES.items():
        size = f"{KEYFRAMES * times} keyframes"
        journey = call("journey", catalogue.route(KEYFRAMES * times), catalogue.LIVE)
        yield Case(f"startup_grpc{end}", size, "s", journey["startup"], via="grpc")
        yield Case(f"tick_grpc{end}", size, "ms", journey["tick"], catalogue.AUTHORS_TICK, "grpc")
        moves, size = call("transfer", 4 * times), f"{4 * times} MB"
        yield Case(f"registry_push{end}", size, "MB/s", moves["push"], via="grpc")
        yield Case(f"registry_pull{end}", size, "MB/s", moves["pull"], moves["http"], "grpc")
    evaluation = call("evaluation_s", catalogue.EVALUATION_SEED, ROUTES)
    yield Case("evaluation_grpc", f"{ROUTES} routes", "s", evaluation, via="grpc")
    queue, scaling = call("queue"), call("scaling", WORKER_COUNTS)
    yield Case("queue", "12 worlds a core", "frames/s", queue["queued"], queue["local"], "grpc")
    for count in WORKER_COUNTS:
        for kind in ("tasks", "pulls"):
            ours = scaling[f"{kind} {count}"]
            yield Case(f"scaling_{kind}_{count}", f"{count} at once", f"{kind}/s", ours, via="grpc")


def _chosen(names: list[str], scenes: list[str]) -> list[Case]:
    """A user's scenes come first, so that a bad file fails at once."""
    added = [case for name in scenes for case in catalogue.scene_cases(name, Path(name).absolute())]
    known = {case.name: case for case in (*all_cases(), *added)}
    wanted = [case.name for case in added]
    for name in names:
        if not (found := [name] if name in known else fnmatch.filter(known, f"{name}*")):
            subjects = dict.fromkeys(each.partition("_")[0] for each in known)
            raise RetraceError(f"unknown benchmark {name!r}; choose from {', '.join(subjects)}")
        wanted += found
    if not names:
        wanted += [name for name in known if not name.startswith(ONLY_BY_NAME)]
    return [known[name] for name in dict.fromkeys(wanted)]


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _text(values: dict[str, Any], rows: list[Row]) -> str:
    cells = [tuple(map(_cell, row)) for row in rows]
    lines = [HEADING.format(**values), "", table([Row._fields, *cells])]
    return "\n".join(lines + ["Skipped {name}: {reason}".format(**s) for s in values["skipped"]])


def _cell(value: str | float | None) -> str:
    if not value or isinstance(value, str):
        return "-" if value is None else str(value)
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"  # Three figures, or more.
