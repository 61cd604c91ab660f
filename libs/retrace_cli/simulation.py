"""`retrace demo` and `eval`. The demo is an evaluation of one route, at full size."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from retrace.files import make_folder
from retrace.sim.sites import Sources
from retrace_cli.output import Commands, Output, add_model_option, add_record_options, record_values

if TYPE_CHECKING:
    from retrace.evaluation.suite import Job, Result


def add_commands(commands: Commands) -> None:
    demo = commands.add_parser("demo")
    demo.set_defaults(suite="standard", routes=None, oracle_subgoals=False, workers=None)

    evaluate = commands.add_parser("eval")
    evaluate.add_argument(
        "--suite",
        default="standard",
        help="such as tight, light, phone or reverse (default: %(default)s)",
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
        add_record_options(parser, Sources, "your own scenes")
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
        parser.add_argument(
            "--remote",
            action="store_true",
            help="through the services: --model may be a version or tag, and --scene is a name",
        )
        parser.set_defaults(run=_evaluate)


def _evaluate(options: argparse.Namespace) -> Output:
    from retrace.evaluation import metrics, report, suite, trial
    from retrace.sim.scene import Camera

    rules, routes = trial.PAPER_RULES if options.oracle_subgoals else trial.Rules(), options.routes
    sources = Sources(**record_values(options, Sources))
    if options.command == "demo":
        routes = len(sources.scene) or 1
        if not options.remote:
            rules = trial.Rules(camera=Camera(width_px=640, height_px=360))
    jobs = suite.plan_jobs(
        sources,
        routes=routes,
        seed=options.seed,
        suite=options.suite,
        rules=rules,
        remote=options.remote,
    )
    make_folder(options.out)  # Fail now, not after the work.
    if options.remote:
        batches = _run_remotely(options.command, options.model, jobs)
    else:
        batches = suite.run_locally(options.model, jobs, options.workers)
    evaluation = suite.gather(jobs, batches, progress=True)
    summary, path = metrics.summarise(evaluation), options.out / "report.html"
    report.write_report(evaluation, summary, path)
    lines = [f"{summary['routes']} driven, {summary['skipped']} skipped; 95% intervals in brackets"]
    lines += [
        f"{name:<15}{summary[name]:.3f}  ({low:.3f} to {high:.3f})"
        for name, (low, high) in summary["intervals"].items()
    ]
    if len(summary["scenarios"]) > 1:
        lines += [
            f"  {name:<15}{part['success']:.3f} of {part['routes']}"
            for name, part in summary["scenarios"].items()
        ]
    return Output(summary | {"report": str(path)}, "\n".join([*lines, f"Report: {path}"]))


def _run_remotely(command: str, model: str, jobs: "list[Job]") -> "Iterator[list[Result]]":
    """An evaluation is queued. A demo is driven through the policy and place services."""
    from retrace_rpc.clients.registry import RegistryClient
    from retrace_rpc.clients.rollout import repeat_through_services
    from retrace_rpc.clients.trainer import TrainerClient
    from retrace_rpc.settings import Settings

    settings = Settings.from_environment()
    if command == "demo" and model == "default":
        model = ""  # The robot services' own.
    elif model == "default" or Path(model).is_dir():
        model = RegistryClient(settings).push(model).id
    if command == "demo":
        return (repeat_through_services(settings, job, model) for job in jobs)
    return TrainerClient(settings).evaluate(model, jobs)
