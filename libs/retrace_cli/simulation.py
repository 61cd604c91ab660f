"""`retrace demo`, `eval` and `bench`. The demo is an evaluation of one route, at full size."""

import argparse
from pathlib import Path

from retrace.errors import RetraceError
from retrace.files import make_folder
from retrace_cli.output import Commands, Output, add_model_option


def add_commands(commands: Commands) -> None:
    demo = commands.add_parser("demo", help="teach and repeat a route in the simulator")
    demo.set_defaults(suite="standard", routes=None, oracle_subgoals=False, workers=None)

    evaluate = commands.add_parser("eval", help="measure success over many routes")
    evaluate.add_argument(
        "--suite", default="standard", help="the kind of route (default: %(default)s)"
    )
    evaluate.add_argument(
        "--routes", type=int, default=50, metavar="N", help="in all (default: %(default)s)"
    )
    evaluate.add_argument(
        "--oracle-subgoals", action="store_true", help="the FAINT paper's protocol"
    )
    evaluate.add_argument(
        "--workers", type=int, metavar="N", help="processes (default: one a core)"
    )

    for name, parser in (("demo", demo), ("eval", evaluate)):
        add_model_option(parser)
        parser.add_argument(
            "--scene",
            action="append",
            default=[],
            metavar="FILE",
            help="a .glb or .gltf in place of generated worlds; may be repeated",
        )
        parser.add_argument(
            "--seed", type=int, default=0, metavar="K", help="of worlds, routes and noise"
        )
        parser.add_argument(
            "--out",
            type=Path,
            default=Path("runs", name),
            metavar="DIR",
            help="for report.html (default: %(default)s)",
        )
        parser.set_defaults(run=_evaluate)

    bench = commands.add_parser("bench", help="time a control tick against the FAINT authors'")
    bench.add_argument("names", nargs="*", metavar="NAME", help="tick")
    bench.add_argument(
        "--seed", type=int, default=0, metavar="K", help="of the world and the route"
    )
    add_model_option(bench)
    bench.set_defaults(run=_bench)


def _bench(options: argparse.Namespace) -> Output:
    from retrace.benchmarks.tick import time_tick

    if unknown := set(options.names) - {"tick"}:
        raise RetraceError(f"unknown benchmark {min(unknown)!r}; choose from tick")
    row = time_tick(options.model, options.seed)
    text = "{name}: {ours:.2f} {unit} against {baseline:.1f} {unit}, {ratio:.1f} times faster"
    return Output({"rows": [row]}, text.format(**row))


def _evaluate(options: argparse.Namespace) -> Output:
    from retrace.evaluation import metrics, report, suite, trial
    from retrace.sim.scene import Camera

    rules, routes = trial.PAPER_RULES if options.oracle_subgoals else trial.Rules(), options.routes
    if options.command == "demo":
        rules, routes = (
            trial.Rules(camera=Camera(width_px=640, height_px=360)),
            len(options.scene) or 1,
        )
    make_folder(options.out)  # Fail now, not after the work.
    evaluation = suite.evaluate(
        options.model,
        options.scene,
        routes=routes,
        seed=options.seed,
        suite=options.suite,
        rules=rules,
        workers=options.workers,
        progress=True,
    )
    summary, path = metrics.summarise(evaluation), options.out / "report.html"
    report.write_report(evaluation, summary, path)
    lines = [f"{summary['routes']} driven, {summary['skipped']} skipped; 95% intervals in brackets"]
    lines += [
        f"{name:<15}{summary[name]:.3f}  ({low:.3f} to {high:.3f})"
        for name, (low, high) in summary["intervals"].items()
    ]
    return Output(summary | {"report": str(path)}, "\n".join([*lines, f"Report: {path}"]))
