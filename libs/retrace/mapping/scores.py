"""Localisation and mapping on replayed runs, and exploration driven afresh."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from retrace.geometry import Array, relative, wrap
from retrace.mapping.agent import GOAL_STEPS
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import Recording, load_parts
from retrace.mapping.egocentric import EXPLORED, OBSTACLE, SURE
from retrace.mapping.maps import GlobalMap, overlaid
from retrace.mapping.rover import Noise
from retrace.mapping.runs import load_all, save_all

RESAMPLES = 1000


@dataclass(frozen=True)
class Scores:
    """One method in one scene. The first axis is the run, or the exploration."""

    poses: Array  # As estimated.
    position_error_m: Array  # At each step, with no alignment.
    heading_error_deg: Array
    step_error: Array  # The mean by action and axis, in metres and radians.
    map_iou: Array
    map_mse: Array
    coverage_m2: Array  # After each GOAL_STEPS.
    coverage_ratio: Array  # At the end.


@dataclass(frozen=True)
class Scoring:
    """With no corrector it scores the true poses, which is the mapper's ceiling."""

    recording: Recording
    method: str
    corrector: Path | None
    explorations: int
    exploration_steps: int

    @property
    def output(self) -> Path:
        return (
            self.recording.folder / "scores" / f"{self.method}-{self.recording.venue.index:03d}.npz"
        )

    def scores(self) -> Scores:
        return load_all(self.output, Scores)[0]

    def score(self) -> None:
        corrector, rows = self.corrector and PoseCorrector.load(self.corrector), []
        for run, truth in zip(self.recording.runs(), self.recording.truths(), strict=True):
            poses = corrector.replay(run) if corrector else truth.poses
            off = poses - truth.poses
            missed = relative(poses[:-1], poses[1:]) - relative(truth.poses[:-1], truth.poses[1:])
            by_action = run.actions.T @ missed / run.actions.sum(0).clip(1)[:, None]
            errors = np.hypot(off[:, 0], off[:, 1]), np.degrees(np.abs(wrap(off[:, 2]))), by_action
            maps = GlobalMap(run.maps, poses), GlobalMap(truth.maps, truth.poses)
            rows.append((poses, *errors, *map_scores(*maps)))
        explored = (
            self._explore(corrector) if corrector and self.explorations else np.zeros((2, 0, 1))
        )
        save_all(self.output, [Scores(*map(np.array, zip(*rows, strict=True)), *explored)])

    def _explore(self, corrector: PoseCorrector) -> tuple[Array, Array]:
        venue, noise, curves = self.recording.venue, self.recording.noise or Noise(), []
        parts = load_parts(venue.settings, self.recording.pretrained)
        with venue.opened() as ground:
            for number in range(self.explorations):
                agent = venue.agent(
                    ground, venue.rng("explorations", number), noise, parts, corrector
                )
                ticks = itertools.islice(
                    agent.explore(), GOAL_STEPS - 1, self.exploration_steps, GOAL_STEPS
                )
                curves.append([agent.rover.coverage_m2() for _ in ticks])
        return np.array(curves), np.array(curves)[:, -1:] / ground.area_m2


def map_scores(estimated: GlobalMap, true: GlobalMap) -> tuple[float, float]:
    """The IoU of the obstacles, and their MSE over the cells that either map explored."""
    ours, theirs = overlaid(estimated, true)
    counted = np.maximum(ours, theirs)[..., EXPLORED] >= SURE
    pair = np.array([ours[..., OBSTACLE][counted], theirs[..., OBSTACLE][counted]]).astype(float)
    both, either = (pair.min(0) >= SURE).sum(), (pair.max(0) >= SURE).sum()
    mse = np.square(np.diff(pair, axis=0) / 255).sum() / max(counted.sum(), 1)
    return (float(both / either) if either else 1.0), float(mse)


def summarise(scenes: Sequence[Scores]) -> dict[str, Any]:
    """Means, with 95% intervals bootstrapped over scenes, or over runs if there is one scene."""
    by_scene = [
        {
            "position_error_m": each.position_error_m.mean(1),
            "final_position_error_m": each.position_error_m[:, -1],
            "heading_error_deg": each.heading_error_deg.mean(1),
            "final_heading_error_deg": each.heading_error_deg[:, -1],
            "map_iou": each.map_iou,
            "map_mse": each.map_mse,
            "coverage_m2": each.coverage_m2[:, -1],
            "coverage_ratio": each.coverage_ratio[:, -1],
        }
        for each in scenes
    ]
    summary: dict[str, Any] = dict.fromkeys(by_scene[0]) | {"intervals": {}}
    for name, first in by_scene[0].items():
        if len(first):
            values = (
                np.array([each[name].mean() for each in by_scene]) if len(scenes) > 1 else first
            )
            means = np.random.default_rng(0).choice(values, (RESAMPLES, len(values))).mean(1)
            summary[name] = float(values.mean())
            summary["intervals"][name] = np.percentile(means, (2.5, 97.5)).tolist()
    step_error = np.mean([each.step_error for each in scenes], axis=(0, 1))
    return summary | {"step_error_mm_mm_deg": (step_error * (1e3, 1e3, 180 / np.pi)).tolist()}
