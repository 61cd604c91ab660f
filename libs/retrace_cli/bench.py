"""`retrace bench`."""

import argparse
import importlib

from retrace.errors import RetraceError
from retrace_cli.output import Commands, Output, add_model_option

BENCHMARKS = {
    "tick": ("retrace.benchmarks.tick", "time_tick"),
    "faint": ("retrace.benchmarks.faint", "time_faint"),
    "services": ("retrace_services.benchmarks", "time_services"),
    "queue": ("retrace_services.benchmarks", "time_queue"),
    "scaling": ("retrace_services.benchmarks", "time_scaling"),
}


def add_commands(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="time things against a baseline in the same run")
    bench.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} (default: tick)"
    )
    bench.add_argument("--seed", type=int, default=0, metavar="K", help="of the worlds")
    add_model_option(bench)
    bench.set_defaults(run=_bench)


def _bench(options: argparse.Namespace) -> Output:
    if unknown := set(options.names) - BENCHMARKS.keys():
        raise RetraceError(
            f"unknown benchmark {min(unknown)!r}; choose from {', '.join(BENCHMARKS)}"
        )
    rows = []
    for module, function in (BENCHMARKS[name] for name in options.names or ["tick"]):
        rows += getattr(importlib.import_module(module), function)(options.model, options.seed)
    lines = [
        "{name}: {ours:.2f} {unit}".format(**row)
        + (" against {baseline:.2f}, a ratio of {ratio:.2f}".format(**row) if row["ratio"] else "")
        for row in rows
    ]
    return Output({"rows": rows}, "\n".join(lines))
