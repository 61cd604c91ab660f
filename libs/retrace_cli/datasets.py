"""`retrace datasets convert`, `record` and `check`: drives in the GNM layout."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from tqdm import tqdm

from retrace.errors import RetraceError
from retrace_cli.output import Commands, Output, table

OUT_HELP = "a new or empty folder, or a dataset that this command wrote"


def add_commands(commands: Commands) -> None:
    datasets = commands.add_parser("datasets")
    actions = datasets.add_subparsers(required=True, metavar="ACTION", dest="action")

    convert = actions.add_parser("convert", help="make a dataset from bags with odometry")
    convert.add_argument("bags", nargs="+", metavar="BAG", help="ROS 1 or ROS 2 bags")
    convert.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    convert.add_argument("--topic", metavar="T", help="the image topic, where there are several")
    convert.add_argument("--odometry-topic", metavar="T", help="likewise, for nav_msgs/Odometry")
    convert.add_argument(
        "--hfov",
        type=float,
        metavar="DEG",
        help="the angle across the picture (default: from camera_info, or else unknown)",
    )
    convert.set_defaults(run=_convert)

    record = actions.add_parser("record", help="make a dataset of simulated drives")
    record.add_argument("--out", required=True, metavar="DIR", help=OUT_HELP)
    record.add_argument("--worlds", required=True, type=int, metavar="N", help="how many worlds")
    record.add_argument(
        "--drives-per-world", type=int, default=8, metavar="N", help="(default: %(default)s)"
    )
    record.add_argument("--seed", type=int, default=0, metavar="N", help="(default: %(default)s)")
    record.add_argument("--workers", type=int, metavar="N", help="(default: one a core)")
    record.set_defaults(run=_record)

    check = actions.add_parser("check", help="count the drives, and name every broken one")
    check.add_argument(
        "folders", nargs="+", metavar="DIR", help="a dataset, a folder of them, or one trajectory"
    )
    check.add_argument("--quick", action="store_true", help="do not decode the pictures")
    check.set_defaults(run=_check)
    datasets.set_defaults(leaves=[convert, record, check])


def _convert(options: argparse.Namespace) -> Output:
    from retrace.training.datasets.convert import convert_bags

    folders = convert_bags(
        options.bags,
        options.out,
        topic=options.topic,
        odometry_topic=options.odometry_topic,
        hfov_deg=options.hfov,
        progress=True,
    )
    return _written(options.out, folders)


def _record(options: argparse.Namespace) -> Output:
    from retrace.training.datasets.record import record_drives

    folders = record_drives(
        options.out,
        worlds=options.worlds,
        drives_per_world=options.drives_per_world,
        seed=options.seed,
        workers=options.workers,
        progress=True,
    )
    return _written(options.out, folders)


def _written(out: str, folders: list[Path]) -> Output:
    from retrace.training.datasets.header import read_header

    frames = sum(len(list(folder.glob("*.jpg"))) for folder in folders)
    return Output(
        {"dataset": out, "trajectories": len(folders), "frames": frames},
        f"{len(folders)} trajectories of {frames} frames are in {out}: {read_header(Path(out))}",
    )


def _check(options: argparse.Namespace) -> Output:
    from retrace.routes.frames import FRAME_PERIOD_S
    from retrace.training.datasets.gnm import find_trajectories

    train, test = (
        Counter(each.folder.parent for each in find_trajectories(options.folders, split=split))
        for split in ("train", "test")
    )
    rows: dict[Path, dict[str, Any]] = {}
    faults = []
    trajectories = find_trajectories(options.folders, split="all")
    for trajectory in tqdm(trajectories, "trajectories", unit="trajectory", delay=1):
        frames, found = trajectory.inspect(decode=not options.quick)
        faults += found
        if (folder := trajectory.folder.parent) not in rows:
            rows[folder] = {
                "dataset": trajectory.dataset,
                **dict.fromkeys(("trajectories", "broken", "frames", "hours"), 0),
                "train": train[folder],
                "test": test[folder],
                "step_m": trajectory.step_m,
                "simulated": trajectory.simulated,
                "folder": str(folder),
            }
        row = rows[folder]
        row["trajectories"] += 1
        row["broken"] += bool(found)
        row["frames"] += frames
        row["hours"] = row["frames"] * FRAME_PERIOD_S / 3600
    if not rows:
        raise RetraceError(f"{options.folders[0]} holds no trajectories yet; add some")
    listed = list(rows.values())
    cells = [tuple(round(v, 3) if isinstance(v, float) else v for v in r.values()) for r in listed]
    verdict = "Mend or remove the trajectories named." if faults else "No trajectory is broken."
    return Output(
        {
            "datasets": listed,
            "faults": [{**fault._asdict(), "folder": str(fault.folder)} for fault in faults],
        },
        "\n".join([table([tuple(listed[0]), *cells]), *map(str, faults), verdict]),
        int(bool(faults)),
    )
