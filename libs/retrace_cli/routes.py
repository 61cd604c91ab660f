"""`retrace teach`, `route show` and `export`, which the base install can run."""

import argparse
import math
import os
import sys
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path

from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.files import make_folder, refuse_existing
from retrace.navigation.bundle import Bundle
from retrace.routes.flaws import flaw_of, stretches
from retrace.routes.live import Take
from retrace.routes.pictures import DEFAULT_HFOV_DEG
from retrace.routes.recordings import Recording, open_reel
from retrace.routes.route import Route, teach, teach_reel
from retrace.routes.sheet import draw_sheet
from retrace.routes.usb import usb_frames
from retrace_cli.output import Commands, Output

LISTED_STRETCHES = 20
RECORDING = "Recording. Press Ctrl-C at the end of the route to save it."


def add_commands(commands: Commands) -> None:
    teach = commands.add_parser("teach")
    teach.add_argument(
        "source",
        help="a video, a ROS 1 or ROS 2 bag, a folder of pictures, a camera such as /dev/video0, "
        "or `ros` for a live topic",
    )
    teach.add_argument("--out", required=True, metavar="ROUTE", help="the route file to write")
    teach.add_argument(
        "--hfov",
        type=float,
        metavar="DEG",
        help="the angle across the upright picture "
        f"(default: from camera_info, or else {DEFAULT_HFOV_DEG:g})",
    )
    teach.add_argument("--topic", metavar="T", help="the image topic, where there are several")
    teach.add_argument(
        "--seconds", type=float, metavar="S", help="how long to record live (default: to Ctrl-C)"
    )
    teach.add_argument("--force", action="store_true", help="replace an existing route")
    teach.set_defaults(run=_teach)

    route = commands.add_parser("route")
    actions = route.add_subparsers(required=True, metavar="ACTION", dest="action")
    show = actions.add_parser("show", help="draw a contact sheet, and flag what is hard to follow")
    show.add_argument("route", metavar="ROUTE", help="a route file")
    show.add_argument("--out", metavar="PNG", help="the sheet (default: ROUTE.png, in this folder)")
    route.set_defaults(run=_show, leaves=[show])

    export = commands.add_parser("export")
    export.add_argument("model", help="`default`, or a model's folder")
    export.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    export.set_defaults(run=_export)


def _teach(options: argparse.Namespace) -> Output:
    # Before the work, as well as at the save.
    if os.path.isdir(options.out):
        raise RetraceError(f"{options.out} is a folder; give --out the name of a file")
    if os.path.realpath(options.out) == os.path.realpath(options.source):
        raise RetraceError(f"{options.out} is the recording itself; give --out another name")
    if not options.force:
        refuse_existing(options.out)
    usb = (
        options.source.startswith(("/dev/video", "/dev/v4l/"))
        or Path(options.source).is_char_device()
    )
    if usb or (options.source == "ros" and not os.path.exists("ros")):
        route, stated_deg = _teach_live(options, usb)
    elif options.seconds is not None:
        raise RetraceError("--seconds is for a live camera; leave it out for a recording")
    else:
        reel = open_reel(options.source, topic=options.topic, progress=True)
        route, stated_deg = teach_reel(reel, options.hfov), reel.hfov_deg
        route.save(options.out, overwrite=options.force)
    text = f"Kept {len(route)} keyframes of {route.frames} frames in {options.out}"
    if options.hfov is None:
        text += f"\nThe field of view is {route.camera.hfov_deg:.0f} degrees, " + (
            "from camera_info."
            if stated_deg
            else "which is only assumed; give --hfov if you know the camera's."
        )
    return Output(_summary(route), text)


def _teach_live(options: argparse.Namespace, usb: bool) -> tuple[Route, float | None]:
    if options.seconds is not None and not 0 < options.seconds < math.inf:
        raise RetraceError(f"--seconds is {options.seconds:g}; give a time above zero")
    if usb and options.topic is not None:
        raise RetraceError(f"{options.source} has no topics; leave out --topic")
    make_folder(Path(options.out).parent)  # A drive cannot be read a second time.
    with ExitStack() as stack:
        if usb:
            camera = Recording(stack.enter_context(closing(usb_frames(options.source))))
        else:
            from retrace_services.robot.ros import live_recording

            camera = stack.enter_context(live_recording(options.topic))
        take = stack.enter_context(Take(camera.frames, options.seconds))
        frames = take.frames(lambda: tqdm.write(RECORDING, sys.stderr))
        route = teach(Recording(frames, camera.hfov_deg), options.hfov, progress=True)
        if take.fault:
            route.save(unfinished := f"{options.out}.unfinished", overwrite=True)
            raise RetraceError(f"{take.fault}. The route up to there is in {unfinished}")
        route.save(options.out, overwrite=options.force)
    return route, camera.hfov_deg


def _show(options: argparse.Namespace) -> Output:
    route, sheet = Route.load(options.route), options.out or f"{Path(options.route).name}.png"
    if zipfile.is_zipfile(sheet):
        raise RetraceError(f"{sheet} is not a picture; give --out another name, such as sheet.png")
    keyframes = tqdm(range(len(route)), "keyframes", unit="keyframe", delay=1)
    flaws = [flaw_of(route.picture(keyframe)) for keyframe in keyframes]
    draw_sheet(route, flaws, sheet)
    flagged = stretches(route, flaws)
    lines = [f"Drew {sheet}: {len(route)} keyframes of {route.frames} frames."]
    lines += [
        f"  frames {each.first_frame} to {each.last_frame}: {each.flaw}"
        for each in flagged[:LISTED_STRETCHES]
    ]
    if len(flagged) > LISTED_STRETCHES:
        lines.append(f"  and {len(flagged) - LISTED_STRETCHES} more, which --json lists")
    lines.append(
        "Where a stretch is long, teach again: with more light, more in view, or more slowly."
        if flagged
        else "No stretch is too blank, dark or blurred."
    )
    values = {"sheet": sheet, "stretches": [each._asdict() for each in flagged]}
    return Output({**_summary(route), **values}, "\n".join(lines))


def _summary(route: Route) -> dict[str, float]:
    return {"frames": route.frames, "keyframes": len(route), **route.camera.model_dump()}


def _export(options: argparse.Namespace) -> Output:
    Bundle(options.model).export(options.out)
    return Output({"bundle": options.out}, f"Wrote {options.out}")
