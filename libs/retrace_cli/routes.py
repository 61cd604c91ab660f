"""`retrace teach` and `export`, which the base install can run."""

import argparse

import retrace
from retrace.files import refuse_existing
from retrace.navigation.bundle import Bundle
from retrace.routes.pictures import DEFAULT_HFOV_DEG
from retrace_cli.output import Commands, Output


def add_commands(commands: Commands) -> None:
    teach = commands.add_parser("teach", help="make a route from a folder of pictures")
    teach.add_argument("source", help="a folder of pictures, taken in the order of their names")
    teach.add_argument("--out", required=True, metavar="ROUTE", help="the route file to write")
    teach.add_argument(
        "--hfov",
        type=float,
        default=DEFAULT_HFOV_DEG,
        metavar="DEG",
        help="horizontal field of view (default: %(default)g)",
    )
    teach.add_argument("--force", action="store_true", help="replace an existing route")
    teach.set_defaults(run=_teach)

    export = commands.add_parser("export", help="write a model bundle that needs no network")
    export.add_argument("model", help="`default`, or a model's folder")
    export.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    export.set_defaults(run=_export)


def _teach(options: argparse.Namespace) -> Output:
    if not options.force:
        refuse_existing(options.out)  # Before the work, as well as at the save.
    route = retrace.teach(options.source, options.hfov, progress=True)
    route.save(options.out, overwrite=options.force)
    size = {"width": route.camera.width, "height": route.camera.height}
    return Output(
        {"frames": route.frames, "keyframes": len(route), **size},
        f"Kept {len(route)} keyframes of {route.frames} frames in {options.out}",
    )


def _export(options: argparse.Namespace) -> Output:
    Bundle(options.model).export(options.out)
    return Output({"bundle": options.out}, f"Wrote {options.out}")
