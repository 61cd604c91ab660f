"""`retrace replay` and `drives`."""

import argparse
import collections
import json
from pathlib import Path

from retrace.files import default_home, make_folder, write_text
from retrace.robot.drives import STEP_KEYS, list_drives
from retrace.robot.replay import ASKED, Replay
from retrace.robot.report import Findings
from retrace.routes.route import Route
from retrace_cli.output import Commands, Output, add_errand_options, add_model_option, table


def add_commands(commands: Commands) -> None:
    replay = commands.add_parser("replay")
    replay.add_argument("route")
    replay.add_argument("recording", help="a run log, a video, a bag or a folder of pictures")
    replay.add_argument(
        "--out", type=Path, metavar="DIR", help="write steps.json and report.html here"
    )
    replay.add_argument(
        "--hfov",
        type=float,
        dest="hfov_deg",
        metavar="DEG",
        help="the recording's (default: what it states, or else the route's)",
    )
    replay.add_argument("--topic", metavar="T", help="the image topic, where there are several")
    replay.add_argument("--robot", help="a profile (default: the log's, or else turtlebot4)")
    add_errand_options(replay)
    add_model_option(replay)
    replay.set_defaults(run=_replay)

    drives = commands.add_parser("drives")
    drives.add_argument("folder", nargs="?", type=Path, help="default: drives in RETRACE_HOME")
    drives.set_defaults(run=_drives)


def _replay(options: argparse.Namespace) -> Output:
    route = Route.load(options.route)
    if options.out is not None:
        make_folder(options.out)  # Fail now, not after the work.
    given = {name: value for name in ASKED if (value := getattr(options, name)) is not None}
    replay = Replay(
        route, options.recording, topic=options.topic, model=options.model, progress=True, **given
    )
    findings = Findings(replay, route)
    steps, values = findings.steps, findings.summary()
    counts = collections.Counter(step.state for step in steps)
    lines = [
        f"{len(steps)} frames: " + ", ".join(f"{n} {state}" for state, n in counts.most_common())
    ]
    if replay.drive:
        lines += [f"The run ended {values['state']}: {values['reason']}", findings.agreement()]
        lines += [f"The stage that failed: {values['failed_stage']}"] * bool(values["failed_stage"])
    values["steps"] = [{key: getattr(step, key) for key in STEP_KEYS} for step in steps]
    if options.out is not None:
        write_text(options.out / "steps.json", json.dumps(values))
        write_text(options.out / "report.html", findings.page())
        lines.append(f"Wrote steps.json and report.html in {options.out}")
    return Output(values, "\n".join(lines))


def _drives(options: argparse.Namespace) -> Output:
    rows = [
        {"log": str(log), "route": drive.route, "state": drive.state, "reason": drive.reason}
        for log, drive in list_drives(options.folder or default_home() / "drives")
    ]
    return Output({"drives": rows}, table(tuple(row.values()) for row in rows))
