"""What adaptation gives: a corrector of odometry, and its file."""

import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from retrace.arrays import save_arrays
from retrace.errors import RetraceError
from retrace.files import Header, PathLike
from retrace.geometry import Array, compose
from retrace.mapping.egocentric import CAMERA
from retrace.mapping.matching import ScanMatcher
from retrace.mapping.recipes import SIZES, Size
from retrace.mapping.runs import Run
from retrace.mapping.weights import Weights, load_weights, under, within
from retrace.routes.calibration import Calibration
from retrace.sim.scene import Camera

if TYPE_CHECKING:
    from retrace.mapping.estimator import PoseEstimator


class _Header(Header):
    networks: Size
    camera: Camera
    lens: Calibration | None = None


@dataclass(frozen=True, eq=False)
class PoseCorrector:
    """Adds a constant for each action and a network's output to a step, then matches scans.

    Any of the three may be absent, and with none it is dead reckoning. Only a network needs torch.
    """

    per_action: Array = field(default_factory=lambda: np.zeros((3, 3)))
    estimator: Weights = field(default_factory=dict)
    spread: Array | None = None  # Of each action's error, for the matcher.
    networks: Size = "reduced"
    camera: Camera = CAMERA  # The one that it was adapted with.
    mapper: Weights = field(default_factory=dict)  # If that gave RGB and not depth.
    lens: Calibration | None = None  # Its pictures are redrawn by this, as a bag's were.

    def follow(self, first_map: Array) -> "Follower":
        return Follower(self, first_map)

    def replay(self, run: Run) -> Array:
        follower = self.follow(run.maps[0])
        steps = zip(run.odometry, run.actions, run.maps[1:], strict=True)
        return np.array([follower.pose, *(follower.step(*step) for step in steps)])

    def save(self, path: PathLike) -> None:
        weights = within("estimator", self.estimator) | within("mapper", self.mapper)
        weights["per_action"] = self.per_action
        if self.spread is not None:
            weights["spread"] = self.spread
        save_arrays(
            path, _Header(networks=self.networks, camera=self.camera, lens=self.lens), weights
        )

    @classmethod
    def load(cls, path: PathLike) -> "PoseCorrector":
        header, weights = load_weights(path, _Header)
        tables = [weights.get("per_action", np.empty(0)), weights.get("spread", np.ones((3, 3)))]
        if not (
            all(table.shape == (3, 3) and table.dtype.kind == "f" for table in tables)
            and (tables[1] > 0).all()
        ):
            raise RetraceError(f"{path} holds no sound pose corrector; run `retrace adapt` again")
        estimator, mapper = under("estimator", weights), under("mapper", weights)
        return cls(
            tables[0],
            estimator,
            weights.get("spread"),
            header.networks,
            header.camera,
            mapper,
            header.lens,
        )

    @functools.cached_property
    def network(self) -> "PoseEstimator":
        from retrace.mapping.estimator import PoseEstimator
        from retrace.mapping.fitting import restored

        return restored(PoseEstimator(SIZES[self.networks]), self.estimator)


class Follower:
    """A corrector on one drive."""

    def __init__(self, corrector: PoseCorrector, first_map: Array) -> None:
        self._corrector, self._last_map, self._matcher = (
            corrector,
            first_map,
            ScanMatcher(first_map),
        )
        self.pose = np.zeros(3)

    def step(self, odometry: Array, actions: Array, egocentric: Array) -> Array:
        corrector = self._corrector
        step = odometry + actions @ corrector.per_action
        if corrector.estimator:
            pair = corrector.network.pairs([self._last_map, egocentric], odometry[None])
            step += corrector.network(pair)[0].numpy()
        self.pose, self._last_map = compose(self.pose, step), egocentric
        if corrector.spread is not None:
            spread = corrector.spread[np.abs(actions).argmax()]
            self.pose = self._matcher.locate(self.pose, spread, egocentric)
        return self.pose
