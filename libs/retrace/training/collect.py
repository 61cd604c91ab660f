"""One task of collection: drive a batch of episodes in one world, and write them as a shard.

It needs no torch. The student is a bundle, run just as a robot would run it.
"""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.navigation.control import WAYPOINT_PERIOD_S, RobotProfile
from retrace.navigation.model import RANGES_M, SECTORS, Model, sector_edges_rad
from retrace.navigation.pursuit import SAMPLE_M, Track
from retrace.routes import pictures
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene, planner_in
from retrace.sim.floor import FloorMap
from retrace.sim.oracle import Oracle, widened
from retrace.sim.props import Props
from retrace.sim.scene import Scene, View
from retrace.sim.sensor import draw_grain
from retrace.sim.sites import Site
from retrace.training import variety
from retrace.training.regimes import Regime, regime_for
from retrace.training.shards import Episode, Footage, TokenCache, encode_jpegs, mount, write_shard

DEPTH_GRID = (30, 18)
ROBOT = RobotProfile()
ORACLE = Oracle()
LINGER_STEPS = 6  # Extra frames scattered about the end, some past it, to learn where to stop.


@dataclass(frozen=True)
class Task:
    """The same task always gives the same shard, so doing one twice does no harm."""

    world: int
    episodes: int
    student: Path
    student_share: float
    shove: float
    shard: Path
    cache: TokenCache
    site: Site | None = None  # In place of the generated world, whose number then only seeds it.
    hard: bool = False  # It dwells on phones and high cameras.


def collect(task: Task) -> Path:
    rng = np.random.default_rng([task.world, 1])
    model = Model.shared(task.student)
    regime, site = regime_for(model.manifest, task.site, hard=task.hard), task.site
    kind = None if site else variety.KINDS[task.world % len(variety.KINDS)]
    with closing(open_scene(site or task.world, kind)) as scene:
        height_m = regime.camera_height_m(rng)
        room_m = max(0.6, height_m + 0.1), regime.radius_m + regime.margin_m(rng)
        if (planner := planner_in(scene, site or task.world, *room_m)) is None:
            write_shard(task.shard, task.world, [])
            return task.shard
        body = Body(planner.floor, regime.radius_m, *regime.noise)
        props = Props(rng, body.floor)
        # The papers' models learn from neither depth nor ranges.
        studio = _Studio(scene, measures=not model.manifest.subgoals)
        routes = [
            regime.teacher(rng).drive(planner, body, rng, site.episode(index) if site else None)
            for index in range(task.episodes)
        ]
        rollouts = [
            _Rollout(studio, body, Track(poses), props, regime, height_m, task.shove, rng)
            for poses in routes
            if poses is not None
        ]
        encodes = task.student_share > 0 or task.cache.budget_bytes > 0
        _drive(studio, rollouts, model if encodes else None, task.student_share, rng)
    if rollouts and encodes:
        tokens = [part for r in rollouts for part in (r.keyframe_tokens, np.stack(r.log["tokens"]))]
        task.cache.put(task.shard, model, np.concatenate(tokens))
    write_shard(task.shard, task.world, [rollout.episode() for rollout in rollouts])
    return task.shard


def _drive(
    studio: "_Studio",
    rollouts: list["_Rollout"],
    model: Model | None,
    share: float,
    rng: np.random.Generator,
) -> None:
    """Step every episode together, so that the renderer and any student see batches."""
    state = model.initial_state(len(rollouts)) if model else {}
    if model:
        for rollout in rollouts:
            rollout.keyframe_tokens = encode_jpegs(model, rollout.taught.jpegs)
    while rollouts:
        jpegs, twists = studio.shoot([rollout.aim() for rollout in rollouts]), None
        if model:
            tokens = encode_jpegs(model, jpegs)
            for rollout, own in zip(rollouts, tokens, strict=True):
                rollout.log["tokens"].append(own)
        if model and share > 0:
            for memory in state.values():
                memory[[rollout.shoved for rollout in rollouts]] = 0
            keyframes = np.stack([rollout.subgoal_tokens() for rollout in rollouts])
            hfov_rad = np.radians([r.taught.camera.hfov_deg for r in rollouts], dtype=np.float32)
            waypoints, state = model.steer(model.match(tokens, keyframes, hfov_rad), state)
            twists = np.array([model.controller(each, ROBOT) for each in waypoints])
        for index, rollout in enumerate(rollouts):
            rollout.act(twists[index] if twists is not None and rng.random() < share else None)
        going = [not rollout.done for rollout in rollouts]
        rollouts = [rollout for rollout in rollouts if not rollout.done]
        state = {name: value[going] for name, value in state.items()}


class _Rollout:
    """One episode under way. As in the paper, its subgoals come from the true pose."""

    keyframe_tokens: Array

    def __init__(
        self,
        studio: "_Studio",
        body: Body,
        track: Track,
        props: Props,
        regime: Regime,
        height_m: float,
        shove: float,
        rng: np.random.Generator,
    ) -> None:
        self._rng, self._floor, self._regime = rng, body.floor, regime
        teaching, repeating = regime.conditions(rng, height_m)
        before, after = (body.floor.among(t) for t in regime.things(rng, props, track))
        self._body, self._track = replace(body, floor=after), widened(track, before)
        teacher, samples = (
            _Recorder(teaching, before, before, rng),
            regime.keyframe_samples(rng, track),
        )
        studio.shoot([teacher.aim(track.poses[sample], sample) for sample in samples])
        self.taught, self._recorder = teacher.footage(), _Recorder(repeating, after, before, rng)
        # Pushes spread the data. A quarter of episodes have few, so the student's own drift shows.
        self._shove = shove * (0.1 if rng.random() < 0.25 else 1)
        self._pose, self._progress = track.poses[0], np.zeros(1, int)
        self._steps_left = track.end + 20
        self.shoved = shove > 0 and self._push(0)
        self.log: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def done(self) -> bool:
        return self._steps_left <= 0

    def aim(self) -> "_Shot":
        return self._recorder.aim(self._pose, self._progress[0])

    def subgoal_tokens(self) -> Array:
        shown = self._regime.shown(self.taught.arcs_m, self._progress[0] * SAMPLE_M)
        return np.asarray(self.keyframe_tokens[shown])

    def act(self, twist: Array | None) -> None:
        """Take the student's step if one is offered and it hits nothing, or else the oracle's."""
        by_student = False
        if twist is not None:
            pose, hit = self._body.move(self._pose, twist, WAYPOINT_PERIOD_S, self._rng)
            by_student = not hit
        if not by_student:
            twist = ORACLE.twists(self._track, self._pose[None], self._progress)[0]
            pose, hit = self._body.move(self._pose, twist, WAYPOINT_PERIOD_S, self._rng)
        _note(self.log, commands=twist, by_student=by_student, shoved=self.shoved)
        self._pose, self._progress = pose, self._track.progress(pose[None], self._progress)
        self._steps_left -= 1
        at_end = self._progress[0] >= self._track.end - 4
        if at_end:
            self._steps_left = min(self._steps_left, LINGER_STEPS)
        self.shoved = False
        if hit:  # Something new stands on the route, so go on from beside it or past it.
            self.shoved = any(self._push(self._progress[0] + past) for past in range(25, 200, 25))
        elif self._rng.random() < self._shove or (at_end and self._shove):
            self.shoved = self._push(self._progress[0] + self._rng.integers(16))

    def episode(self) -> Episode:
        repeat = self._recorder.footage()
        progress = np.rint(repeat.arcs_m / SAMPLE_M).astype(int)
        # The policy follows the route whatever stands on it. Obstacles are the lookout's job.
        labels = ORACLE.waypoints(self._track, repeat.poses, progress).astype(np.float32)
        steps = (np.array(self.log[name]) for name in ("commands", "by_student", "shoved"))
        return Episode(self.taught, repeat, labels, *steps)

    def _push(self, sample: int) -> bool:
        sample = min(sample, self._track.end)
        on_route = self._track.poses[sample]
        crowded = self._body.floor.clearance_at(on_route) < min(
            0.6, self._floor.clearance_at(on_route)
        )
        for attempt in range(8):
            pose = on_route + variety.push(
                self._rng, wide=bool(crowded and attempt + self._rng.random() > 0.5)
            )
            way = self._floor.clearance_at(np.linspace(on_route, pose, 8))
            if way.min() >= self._body.radius_m and not self._body.touches(pose):
                self._pose = pose
                self._progress = self._track.progress(pose[None], np.array([sample]))
                return True
        return False


class _Shot(NamedTuple):
    """A picture yet to be drawn. All its chances are settled, so batching changes no shard."""

    recorder: "_Recorder"
    view: View
    sample: int
    grain: Array


@dataclass(frozen=True)
class _Studio:
    scene: Scene
    measures: bool  # Whether depth and ranges are recorded, or left unknown.

    def shoot(self, shots: list[_Shot]) -> list[bytes]:
        drawn = self.scene.render_batch([shot.view for shot in shots], depth=self.measures)
        return [shot.recorder.record(shot, *seen) for shot, seen in zip(shots, drawn, strict=True)]


class _Recorder:
    """One camera on one drive, with the truth about each of its pictures."""

    def __init__(
        self,
        conditions: variety.Conditions,
        floor: FloorMap,
        taught_floor: FloorMap,
        rng: np.random.Generator,
    ) -> None:
        self._conditions, self._rng, self._floor = conditions, rng, floor
        known = [t for t in floor.things if any(t is old for old in taught_floor.things)]
        self._known_floor = floor.among(known)
        self._bearings_rad = sector_edges_rad(np.radians(conditions.camera.hfov_deg), 2 * SECTORS)
        self._log: defaultdict[str, list[Any]] = defaultdict(list)

    def aim(self, pose: Array, sample: int) -> _Shot:
        conditions, camera = self._conditions, self._conditions.camera
        if conditions.sways:
            pose, camera = camera.swayed(pose, self._rng)
        # A lifted picture is the top of a taller one.
        rows = camera.height_px + 2 * round(conditions.lift * camera.height_px)
        view = View(pose, replace(camera, height_px=rows), conditions.lighting, self._floor.things)
        grain = draw_grain(3 * camera.width_px * camera.height_px, self._rng)
        return _Shot(self, view, sample, grain)

    def record(self, shot: _Shot, rgb: Array, depth_m: Array | None = None) -> bytes:
        pose, camera, _, things = shot.view
        rows = self._conditions.camera.height_px
        jpeg = pictures.to_jpeg(self._conditions.sensor.develop(rgb[:rows], shot.grain))
        # To the losses a lifted picture is a pitched one, which is right to a third of a token.
        lifted = (len(rgb) - rows) / camera.width_px * np.tan(np.radians(camera.hfov_deg) / 2)
        camera = replace(camera, pitch_deg=camera.pitch_deg + np.degrees(np.arctan(lifted)))
        samples_m: Array = np.zeros(DEPTH_GRID[::-1])
        ranges_m = known_m = np.full(SECTORS, np.nan)
        if depth_m is not None:
            samples_m = cv2.resize(
                depth_m[:rows], DEPTH_GRID, interpolation=cv2.INTER_NEAREST_EXACT
            )
            ranges_m = known_m = self._ranges_m(self._floor, pose)
            if len(self._known_floor.things) < len(things):
                known_m = self._ranges_m(self._known_floor, pose)
        _note(
            self._log,
            jpegs=jpeg,
            poses=pose,
            arcs_m=shot.sample * SAMPLE_M,
            depths_m=samples_m.astype(np.float16),
            mounts=mount(camera),
            ranges_m=ranges_m.astype(np.float16),
            is_new=ranges_m < known_m,
        )
        return jpeg

    def footage(self) -> Footage:
        arrays = {name: np.array(rows) for name, rows in self._log.items() if name != "jpegs"}
        return Footage(self._conditions.camera, self._log["jpegs"], **arrays)

    def _ranges_m(self, floor: FloorMap, pose: Array) -> Array:
        """The least of three rays in each sector: its edges and its middle."""
        near = floor.among(t for t in floor.things if t.clearance_at(pose) < RANGES_M[-1])
        rays_m = near.ranges_m(pose, self._bearings_rad, RANGES_M[-1])
        return np.minimum.reduce([rays_m[:-1:2], rays_m[1::2], rays_m[2::2]])


def _note(log: defaultdict[str, list[Any]], **values: Any) -> None:
    for name, value in values.items():
        log[name].append(value)
