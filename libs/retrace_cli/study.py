"""`retrace study`."""

import argparse
from pathlib import Path

from retrace.sim.sites import Sources
from retrace.studies.catalogue import STUDIES
from retrace_cli.output import Commands, Output, add_record_options, record_values


def add_commands(commands: Commands) -> None:
    study = commands.add_parser("study")
    study.add_argument("name", help=", ".join(STUDIES))
    study.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="studies in one folder share models"
    )
    study.add_argument(
        "--size",
        choices=("smoke", "reduced", "paper"),
        default="reduced",
        help="(default: %(default)s, for two cores)",
    )
    study.add_argument(
        "--smoke", dest="size", action="store_const", const="smoke", help="only to see that it runs"
    )
    study.add_argument("--routes", type=int, metavar="N", help="for each row, suite and protocol")
    study.add_argument("--seed", type=int, metavar="K", help="of training and of the routes")
    study.add_argument("--workers", type=int, metavar="N", help="processes (default: one a core)")
    study.add_argument(
        "--drives", action="append", metavar="DIR", help="real ones, in place of simulated ones"
    )
    study.add_argument(
        "--config", type=Path, metavar="FILE", help="TOML that changes every row's training"
    )
    add_record_options(study, Sources, "your own scenes")
    study.set_defaults(run=_study)


def _study(options: argparse.Namespace) -> Output:
    from retrace.studies.run import run_study

    given = {name: getattr(options, name) for name in ("seed", "workers", "drives")}
    findings = run_study(
        options.name,
        options.out,
        size=options.size,
        scenes=Sources(**record_values(options, Sources)),
        routes=options.routes,
        config=options.config,
        progress=True,
        **{name: value for name, value in given.items() if value is not None},
    )
    return Output(findings, f"{Path(findings['table']).read_text()}\nPlot: {findings['plot']}")
