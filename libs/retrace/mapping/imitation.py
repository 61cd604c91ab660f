"""Training the RGB mapper and the local policy, on drives without noise."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from retrace.geometry import Array
from retrace.mapping.agent import Parts, steer_by_bearing
from retrace.mapping.corrector import PoseCorrector
from retrace.mapping.driving import Venue
from retrace.mapping.fitting import Loss, Session
from retrace.mapping.networks import LocalPolicy, RgbMapper, Trunk
from retrace.mapping.recipes import SIZES, Pretraining
from retrace.mapping.rover import Ground, Noise
from retrace.mapping.runs import load_all, save_all
from retrace.models import places

LEARNING_RATE, BATCH, SEQUENCE = 1e-4, 72, 24
SLIP_SHARE = 0.15  # Of random actions, so that the lessons show how to recover.


@dataclass(frozen=True)
class Demonstration:
    """With exact poses and depth, so that the teacher plans on the true map of all it has seen."""

    pictures: Array
    maps: Array
    goals: Array  # The short-term goal's bearing, and the distance to go.
    actions: Array  # The teacher's, whether or not it slipped.


@dataclass(frozen=True)
class Demonstrating:
    venue: Venue
    count: int
    folder: Path

    @property
    def output(self) -> Path:
        return self.folder / "recordings" / f"lessons-{self.venue.index:03d}.npz"

    def record(self) -> None:
        with self.venue.opened() as ground:
            save_all(self.output, [self._drive(ground, number) for number in range(self.count)])

    def _drive(self, ground: Ground, number: int) -> Demonstration:
        rng, rows, settings = self.venue.rng("lessons", number), [], self.venue.settings

        def steer(rgb: Array, bearing_rad: float, distance_m: float) -> int:
            action = steer_by_bearing(rgb, bearing_rad, distance_m)
            rows.append((rgb, agent.rover.depth_map, (bearing_rad, distance_m), action))
            return int(rng.integers(3)) if rng.random() < SLIP_SHARE else action

        parts = Parts(steering=lambda: steer, replan_steps=settings.replan_steps)
        agent = self.venue.agent(ground, rng, Noise(), parts, PoseCorrector())
        for _ in itertools.islice(agent.explore(), settings.steps):
            pass
        return Demonstration(*map(np.array, zip(*rows, strict=True)))


class Teacher:
    def __init__(self, jobs: Sequence[Demonstrating], settings: Pretraining) -> None:
        self._settings, self._sizes = settings, SIZES[settings.networks]
        self._imagenet = places.pretrained("resnet18")
        trunk, columns = self._start(Trunk(self._sizes)), []
        for job in jobs:
            for drive in load_all(job.output, Demonstration):
                seen = trunk.resized(drive.pictures)
                labels = map(torch.from_numpy, (drive.maps, drive.goals, drive.actions))
                # A trunk that does not learn need see each picture only once.
                columns.append((seen if self._sizes.trains_trunk else trunk(seen), *labels))
        self._seen, self._maps, self._goals, self._actions = map(
            torch.stack, zip(*columns, strict=True)
        )

    def mapper(self, session: Session) -> RgbMapper:
        mapper, weights = RgbMapper(self._sizes), torch.tensor([self._sizes.obstacle_weight, 1.0])

        def loss(rng: np.random.Generator, _progress: float) -> Tensor:
            picks = tuple(
                torch.from_numpy(rng.integers(n, size=BATCH)) for n in self._actions.shape
            )
            logits = mapper(self._features(mapper.trunk, self._seen[picks]))
            return 2 * functional.binary_cross_entropy_with_logits(
                logits, self._maps[picks] / 255, pos_weight=weights
            )

        self._fit(mapper, loss, session)
        return mapper

    def steering(self, session: Session) -> LocalPolicy:
        policy = LocalPolicy(self._sizes)

        def loss(rng: np.random.Generator, _progress: float) -> Tensor:
            shape, (drives, steps) = (BATCH // SEQUENCE, 1), self._actions.shape
            starts = torch.from_numpy(rng.integers(steps - SEQUENCE + 1, size=shape))
            picks = (
                torch.from_numpy(rng.integers(drives, size=shape)),
                starts + torch.arange(SEQUENCE),
            )
            features = self._features(policy.trunk, self._seen[picks].flatten(0, 1))
            logits, _ = policy(features, self._goals[picks].float())
            return functional.cross_entropy(logits.flatten(0, 1), self._actions[picks].flatten())

        self._fit(policy, loss, session)
        return policy

    def _fit(self, model: RgbMapper | LocalPolicy, loss: Loss, session: Session) -> None:
        self._start(model.trunk)
        iterations = self._settings.pretraining_iterations
        session.fit(model, loss, iterations, LEARNING_RATE * self._sizes.pace)

    def _start(self, trunk: Trunk) -> Trunk:
        trunk.load_state_dict({name: self._imagenet[name] for name in trunk.state_dict()})
        return trunk.train(self._sizes.trains_trunk).requires_grad_(self._sizes.trains_trunk)

    def _features(self, trunk: Trunk, seen: Tensor) -> Tensor:
        return trunk(seen) if self._sizes.trains_trunk else seen
