"""Adapting to a real robot, from a bag of its round trips."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from retrace.errors import RetraceError
from retrace.files import digest, write_text
from retrace.geometry import Array, relative
from retrace.mapping import figures
from retrace.mapping.consistency import LEAST_OVERLAP_M2, disagreement
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.egocentric import CAMERA, OBSTACLE, REACH_M, SURE, camera_of
from retrace.mapping.folder import (
    CORRECTOR_FILE,
    MAP_FILE,
    REPORT_FILE,
    RESULTS_FILE,
    Crew,
    Results,
    claimed,
)
from retrace.mapping.maps import GlobalMap
from retrace.mapping.methods import RANKING, Lesson, best_lesson, outcome_figures
from retrace.mapping.networks import read_part
from retrace.mapping.pretraining import pretrain
from retrace.mapping.progress import Progress, Report
from retrace.mapping.recipes import NEED_TRUTH, AdaptRecipe, BagSource
from retrace.mapping.report import write_report
from retrace.mapping.runs import Run, chain, load_all, save_all
from retrace.mapping.tracker import eyes, is_step
from retrace.routes.bags import open_bag
from retrace.routes.frames import Reel
from retrace.routes.odometry import Odometry, read_odometry
from retrace.sim.actuation import actions_in

ABOUT_TURN_RAD, ABOUT_TURN_M = math.radians(150), 1.0  # At least this far round, in at most this.
LEAST_LEG_M = 0.5
MAP_BEFORE_FILE = "map-before.yaml"


def adapt_to_bag(
    source: BagSource, recipe: AdaptRecipe, out: Path, report: Report = lambda _: None
) -> Results:
    """Run it, or resume it, in the folder `out`. The methods that need truth are left out."""
    odometry = read_odometry(source.bag, source.odometry_topic or None)
    reel = open_bag(Path(source.bag), source.topic or None, depth=recipe.mapper == "depth")
    first = next(reel.shots)
    recipe = _fitted_to(recipe, reel.hfov_deg, first.picture())
    if not set(RANKING[recipe.mapper]) & set(recipe.methods):
        raise RetraceError(
            "a bag has no true poses; give --methods one that needs none, as constant"
        )
    settings = recipe.lasting() | source.model_dump()
    # A bag that is recorded again under one name must not be taken for the first.
    settings["bag_contents"] = digest((odometry.poses.tobytes(), reel.total))
    with claimed(out, settings):
        pretrain(recipe, pretrained := recipe.pretrained_folder(out), Crew(recipe.workers, report))
        if not (path := out / "recordings" / "bag.npz").exists():
            mapper = read_part(pretrained, "mapper") if recipe.mapper == "rgb" else {}
            see = eyes(
                PoseCorrector(networks=recipe.networks, camera=camera_of(recipe), mapper=mapper)
            )
            reel = reel._replace(shots=itertools.chain([first], reel.shots))
            save_all(path, [_in_steps(reel, odometry, see, report)])
        (drive,) = load_all(path, Run)
        trips = round_trips(drive, recipe.steps)
        _refuse_blind(trips)
        recipe = recipe.model_copy(update={"trips": len(trips)})
        lessons = {
            str(m): Lesson(m, m, recipe, out / "correctors", pretrained) for m in recipe.methods
        }
        maps = {}
        for name, lesson in lessons.items():
            lesson.learn(trips, list, report)
            maps[name] = GlobalMap(drive.maps, lesson.corrector().replay(drive))
        default = (best := best_lesson(lessons.values()) or lessons["unadapted"]).name
        replace(best.corrector(), lens=reel.lens).save(out / CORRECTOR_FILE)
        maps["unadapted"].export(out / MAP_BEFORE_FILE)
        maps[default].export(out / MAP_FILE)

        unknown = dict.fromkeys(("position_error_m", "heading_error_deg", "map_iou", "coverage_m2"))
        results = Results(
            methods={name: unknown | outcome_figures([each]) for name, each in lessons.items()},
            default=default,
            details={"trips": len(trips), "steps": len(drive.odometry)},
        )
        whole = figures.map_row([(each, each) for each in maps.values()], figures.GREY)
        write_report(out / REPORT_FILE, recipe, results, lessons, trips, whole=whole)
        write_text(out / RESULTS_FILE, results.model_dump_json(indent=2))
    return results


def round_trips(drive: Run, steps: int) -> list[Run]:
    """Up to `steps` steps about each about-turn. The turn at home makes a round trip too."""
    yaw_rad = chain(drive.odometry)[:, 2]
    gone_m = np.append(0, np.abs(drive.odometry[:, 0]).cumsum())
    turns, start = list[int](), 0
    while start < len(yaw_rad):
        near = slice(start, np.searchsorted(gone_m, gone_m[start] + ABOUT_TURN_M))
        turned_rad = np.abs(yaw_rad[near] - yaw_rad[start])
        if turned_rad.max() >= ABOUT_TURN_RAD:
            turn = start + int(np.argmax(turned_rad >= math.pi / 2))
            if turns and gone_m[turn] - gone_m[turns[-1]] < LEAST_LEG_M:
                turns.pop()  # Two on one spot leave it facing the same way.
            else:
                turns.append(turn)
        start += 1 + int(np.argmax(turned_rad >= ABOUT_TURN_RAD))
    trips, ends = [], [0, *turns, len(drive.odometry)]
    for before, turn, after in zip(ends, turns, ends[2:], strict=False):
        first, last = max(before, turn - steps // 2), min(after, turn + steps // 2)
        if np.diff(gone_m[[first, turn, last]]).min() >= LEAST_LEG_M:
            part, maps = slice(first, last), drive.maps[first : last + 1]
            trips.append(Run(maps, drive.odometry[part], drive.actions[part], turn - first))
    if not trips:
        raise RetraceError(
            f"the bag holds no round trip in its {gone_m[-1]:.1f} m; record the robot driving "
            "a few metres, turning about on the spot, and driving back"
        )
    return trips


def _refuse_blind(trips: list[Run]) -> None:
    """Maps that show nothing agree perfectly, and would pass any odometry for good."""
    overlaps_m2 = disagreement(trips, [chain(trip.odometry) for trip in trips])[1]
    seen = any((trip.maps[..., OBSTACLE] >= SURE).any() for trip in trips)
    if not seen or overlaps_m2.max() < LEAST_OVERLAP_M2:
        raise RetraceError(
            "the ways out and back show nothing in common; check the depth's units, "
            f"--camera-height-m and --camera-pitch-deg, and drive within {REACH_M:.0f} m of walls"
        )


def _fitted_to(recipe: AdaptRecipe, hfov_deg: float | None, picture: Array) -> AdaptRecipe:
    if recipe.camera_height_m is None:
        raise RetraceError("a bag does not say how high its camera is; give --camera-height-m")
    if not (hfov_deg := recipe.hfov or hfov_deg):
        raise RetraceError("the bag has no camera_info beside its pictures; give --hfov")
    changes = {
        "hfov": hfov_deg,
        "camera_rows": round(CAMERA.width_px * picture.shape[0] / picture.shape[1]),
        "methods": ["unadapted", *(each for each in recipe.methods if each not in NEED_TRUTH)],
    }
    return AdaptRecipe(**recipe.model_dump() | changes)


def _in_steps(reel: Reel, odometry: Odometry, see: Callable[[Array], Array], report: Report) -> Run:
    """Keep a frame whenever the robot has moved about as far as one of the agent's actions."""
    poses: list[Array] = []
    maps = []
    for count, shot in enumerate(reel.shots, 1):
        pose = odometry.poses_at(np.array(shot.time_s))
        if np.isfinite(pose).all() and (not poses or is_step(relative(poses[-1], pose))):
            poses.append(pose)
            maps.append(see(shot.picture()))
        report(Progress(stage="reading the bag", done=count, total=reel.total or count))
    if not poses:
        raise RetraceError(
            "no picture was taken while there was odometry; stamp both from the same clock"
        )
    steps = relative(np.array(poses)[:-1], np.array(poses)[1:])
    return Run(np.array(maps), steps, actions_in(steps))
