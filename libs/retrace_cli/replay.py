"""`retrace replay`."""

import argparse
import collections
import json
from pathlib import Path

import retrace
from retrace.files import make_folder, write_text
from retrace.navigation.replay import draw_replay
from retrace_cli.output import Commands, Output, add_model_option

STEP_KEYS = ("state", "taught_frame", "confidence", "speed_m_s", "yaw_rate_rad_s")


def add_commands(commands: Commands) -> None:
    replay = commands.add_parser("replay", help="run the navigator over a recording")
    replay.add_argument("route")
    replay.add_argument("recording", help="a folder of pictures, played at 4 Hz")
    replay.add_argument(
        "--out", type=Path, metavar="DIR", help="write steps.json and replay.png here"
    )
    replay.add_argument(
        "--hfov", type=float, metavar="DEG", help="the recording's (default: the route's)"
    )
    replay.add_argument("--robot", default="turtlebot4", help="a profile (default: %(default)s)")
    replay.add_argument("--start-frame", type=int, metavar="N", help="where it most likely starts")
    replay.add_argument("--goal-frame", type=int, metavar="N", help="where it is to stop")
    add_model_option(replay)
    replay.set_defaults(run=_replay)


def _replay(options: argparse.Namespace) -> Output:
    route = retrace.Route.load(options.route)
    if options.out is not None:
        make_folder(options.out)  # Fail now, not after the work.
    steps = retrace.replay(
        route,
        options.recording,
        hfov_deg=options.hfov,
        robot=options.robot,
        model=options.model,
        start_frame=options.start_frame,
        goal_frame=options.goal_frame,
        progress=True,
    )
    values = {"steps": [{key: getattr(step, key) for key in STEP_KEYS} for step in steps]}
    counts = collections.Counter(step.state for step in steps)
    text = f"{len(steps)} frames: " + ", ".join(f"{n} {state}" for state, n in counts.most_common())
    if options.out is not None:
        write_text(options.out / "steps.json", json.dumps(values))
        draw_replay(steps, route.frames, options.out / "replay.png")
        text += f"\nWrote steps.json and replay.png in {options.out}"
    return Output(values, text)
