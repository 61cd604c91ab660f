"""One task of collection: drive a batch of episodes in one world, and write them as a shard.

It needs no torch. The student is a bundle, run just as a robot would run it.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from retrace.geometry import Array
from retrace.navigation.control import WAYPOINT_PERIOD_S, RobotProfile, follow
from retrace.navigation.model import Model, window
from retrace.routes import pictures
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.oracle import SAMPLE_M, Oracle, Track
from retrace.sim.planner import Planner
from retrace.sim.scene import Scene
from retrace.training import variety
from retrace.training.shards import Episode, Footage, TokenCache, encode_jpegs, write_shard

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


def collect(task: Task) -> Path:
    rng = np.random.default_rng([task.world, 1])
    model = Model.shared(task.student)
    with closing(open_scene(task.world)) as scene:
        height_m = variety.camera_height_m(rng)
        body = Body(scene.floor_map(max(0.6, height_m + 0.1)), ROBOT.radius_m, 0.1, 0.05)
        planner = Planner(body.floor, ROBOT.radius_m + rng.uniform(0.1, 0.22))
        routes = [variety.teacher(rng).drive(planner, body, rng) for _ in range(task.episodes)]
        rollouts = [
            _Rollout(scene, body, Track(poses), height_m, task.shove, rng)
            for poses in routes
            if poses is not None
        ]
        _drive(rollouts, model, task.student_share, rng)
    if rollouts:
        tokens = [part for r in rollouts for part in (r.keyframe_tokens, np.stack(r.log["tokens"]))]
        task.cache.put(task.shard, model, np.concatenate(tokens))
    write_shard(task.shard, task.world, [rollout.episode() for rollout in rollouts])
    return task.shard


def _drive(
    rollouts: list["_Rollout"], model: Model, share: float, rng: np.random.Generator
) -> None:
    """Step every episode together, so that the encoder and the student see batches."""
    for rollout in rollouts:
        rollout.keyframe_tokens = encode_jpegs(model, rollout.taught.jpegs)
    state = model.initial_state(len(rollouts))
    while rollouts:
        tokens = encode_jpegs(model, [rollout.look() for rollout in rollouts])
        waypoints = None
        if share > 0:
            keyframes = np.stack([r.subgoal_tokens(model.manifest.window_m) for r in rollouts])
            hfov_rad = np.radians([r.taught.camera.hfov_deg for r in rollouts], dtype=np.float32)
            sight = model.match(tokens, keyframes, hfov_rad)
            waypoints, state = model.steer(sight, state)
        for index, rollout in enumerate(rollouts):
            rollout.log["tokens"].append(tokens[index])
            rollout.act(
                waypoints[index] if waypoints is not None and rng.random() < share else None
            )
        going = [not rollout.done for rollout in rollouts]
        rollouts = [rollout for rollout in rollouts if not rollout.done]
        state = {name: value[going] for name, value in state.items()}


class _Rollout:
    """One episode under way. As in the paper, its subgoals come from the true pose."""

    keyframe_tokens: Array

    def __init__(
        self,
        scene: Scene,
        body: Body,
        track: Track,
        height_m: float,
        shove: float,
        rng: np.random.Generator,
    ) -> None:
        self._scene, self._body, self._rng = scene, body, rng
        self._track = track.widened(body.floor)
        teaching, self._conditions = variety.teach_and_repeat_conditions(rng, height_m)
        samples = variety.keyframe_samples(rng, track)
        jpegs, depths_m = zip(
            *(self._shoot(p, teaching) for p in track.poses[samples]), strict=True
        )
        self.taught = Footage(
            teaching.camera, jpegs, track.poses[samples], samples * SAMPLE_M, np.stack(depths_m)
        )
        # Pushes spread the data. A quarter of episodes have few, so the student's own drift shows.
        self._shove = shove * (0.1 if rng.random() < 0.25 else 1)
        self._pose, self._progress = track.poses[0], np.zeros(1, int)
        self._steps_left = track.end + 20
        self._shoved = shove > 0 and self._push(0)
        self.log: defaultdict[str, list[Any]] = defaultdict(list)

    @property
    def done(self) -> bool:
        return self._steps_left <= 0

    def look(self) -> bytes:
        jpeg, depths_m = self._shoot(self._pose, self._conditions)
        self._note(jpegs=jpeg, depths_m=depths_m, poses=self._pose, progress=self._progress[0])
        return jpeg

    def subgoal_tokens(self, window_m: Sequence[float]) -> Array:
        return np.asarray(
            self.keyframe_tokens[window(self.taught.arcs_m, self._progress[0] * SAMPLE_M, window_m)]
        )

    def act(self, student_waypoints: Array | None) -> None:
        """Take the student's step if one is offered and it hits nothing, or else the oracle's."""
        by_student = False
        if student_waypoints is not None:
            twist = np.array(follow(student_waypoints, ROBOT))
            pose, hit = self._body.move(self._pose, twist, WAYPOINT_PERIOD_S, self._rng)
            by_student = not hit
        if not by_student:
            twist = ORACLE.twists(self._track, self._pose[None], self._progress)[0]
            pose, hit = self._body.move(self._pose, twist, WAYPOINT_PERIOD_S, self._rng)
        self._note(commands=twist, by_student=by_student, shoved=self._shoved)
        self._pose, self._progress = pose, self._track.progress(pose[None], self._progress)
        self._steps_left -= 1
        at_end = self._progress[0] >= self._track.end - 4
        if at_end:
            self._steps_left = min(self._steps_left, LINGER_STEPS)
        self._shoved = False
        if hit or self._rng.random() < self._shove or (at_end and self._shove):
            self._shoved = self._push(self._progress[0] + self._rng.integers(16))

    def episode(self) -> Episode:
        poses, progress = np.stack(self.log["poses"]), np.array(self.log["progress"])
        depths_m = np.stack(self.log["depths_m"])
        repeat = Footage(
            self._conditions.camera, self.log["jpegs"], poses, progress * SAMPLE_M, depths_m
        )
        labels = ORACLE.waypoints(self._track, poses, progress).astype(np.float32)
        steps = (np.array(self.log[name]) for name in ("commands", "by_student", "shoved"))
        return Episode(self.taught, repeat, labels, *steps)

    def _push(self, sample: int) -> bool:
        sample = min(sample, self._track.end)
        for _ in range(4):
            pose = self._track.poses[sample] + variety.push(self._rng)
            if not self._body.touches(np.linspace(self._track.poses[sample], pose, 8)):
                self._pose = pose
                self._progress = self._track.progress(pose[None], np.array([sample]))
                return True
        return False

    def _shoot(self, pose: Array, conditions: variety.Conditions) -> tuple[bytes, Array]:
        rgb, depth_m = self._scene.render_with_depth(pose, conditions.camera, conditions.lighting)
        samples_m = cv2.resize(depth_m, DEPTH_GRID, interpolation=cv2.INTER_NEAREST_EXACT)
        return pictures.to_jpeg(conditions.sensor.capture(rgb, self._rng)), samples_m.astype(
            np.float16
        )

    def _note(self, **values: Any) -> None:
        for name, value in values.items():
            self.log[name].append(value)
