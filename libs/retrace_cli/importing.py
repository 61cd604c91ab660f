"""The actions of `retrace models` that work on files, and need torch but no registry."""

import argparse
from pathlib import Path
from typing import get_args

from retrace.errors import RetraceError
from retrace.files import atomic_path, refuse_existing
from retrace.models.design import PlacesName
from retrace_cli.output import Commands, Output


def add_actions(actions: Commands) -> None:
    leaf = actions.add_parser("import", help="make a model of a published FAINT checkpoint")
    leaf.add_argument("source", help="`sim` or `real` from the hub, or a checkpoint file")
    leaf.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    leaf.add_argument("--kind", choices=("sim", "real"), help="of a file: their units differ")
    leaf.add_argument(
        "--places",
        choices=get_args(PlacesName),
        default="eigenplaces",
        help="what picks subgoals (default: eigenplaces, as published)",
    )
    leaf.set_defaults(run=_import)

    leaf = actions.add_parser("attention", help="draw the six strongest matches that FAINT finds")
    leaf.add_argument("model", help="a model's folder")
    leaf.add_argument("picture", type=Path, help="what the robot sees")
    leaf.add_argument("goal", type=Path, help="the picture that it heads for")
    leaf.add_argument("--out", type=Path, required=True, metavar="FILE.png")
    leaf.add_argument("--force", action="store_true", help="replace an existing file")
    leaf.set_defaults(run=_attention)


def _import(options: argparse.Namespace) -> Output:
    from retrace.models.published import import_faint
    from retrace.navigation.bundle import Bundle

    folder = import_faint(options.source, options.out, kind=options.kind, places=options.places)
    terms = Bundle(folder).manifest.terms
    text = f"Wrote {folder}. Every key was checked, and no code in the checkpoint was run.\n{terms}"
    return Output({"bundle": str(folder), "terms": terms}, text)


def _attention(options: argparse.Namespace) -> Output:
    from retrace.models import attention
    from retrace.routes.pictures import decode

    if options.out.suffix.lower() != ".png":
        raise RetraceError(f"the figure is a PNG, and {options.out} is not; end its name in .png")
    if not options.force:
        refuse_existing(options.out)
    picture, goal = (decode(path, str(path)) for path in (options.picture, options.goal))
    matches = attention.strongest_matches(options.model, picture, goal)
    with atomic_path(options.out) as scratch:
        attention.figure(picture, goal, matches).save(scratch, "PNG")
    values = {"figure": str(options.out), "matches": [match._asdict() for match in matches]}
    return Output(values, f"Wrote {options.out}")
