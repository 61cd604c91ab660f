"""Choosing the one picture to head for, as FAINT, PlaceNav and ViNT do.

These are here to compare with. They always name a place, so they cannot tell that they are lost.
"""

import math

import numpy as np
from tqdm import tqdm

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.navigation.control import MODEL_SPEED_M_S
from retrace.navigation.localiser import Fix, Motion, checked_errand
from retrace.navigation.model import Model
from retrace.routes.route import Route

REACHED_M = 0.25  # By the true pose: a subgoal this close gives way to the next.
# ViNT's settings: the nodes that it scores each way, and the frames within which one is reached.
SCORED_NODES, REACHED_FRAMES = 4, 3


def next_node(arcs_m: Array, at_m: Array | float) -> Array:
    """The subgoal of a robot whose true place is known."""
    return np.minimum(np.searchsorted(arcs_m, np.add(at_m, REACHED_M)), len(arcs_m) - 1)


class Nodes:
    """A route as those papers keep it: a picture every few seconds, and the last."""

    def __init__(self, route: Route, model: Model, *, progress: bool = False) -> None:
        assert model.manifest.subgoals
        self.model, self.frames = model, route.frames
        gap_s = model.manifest.subgoals.node_gap_s
        self.gap_m = gap_s * MODEL_SPEED_M_S
        gaps = math.ceil((route.frames - 1) * route.frame_period_s / gap_s)
        wanted = np.linspace(0, route.frames - 1, min(gaps, route.frames) + 1)
        keyframes = sorted({route.keyframe_at(round(frame)) for frame in wanted})
        self.source_indices = np.array(route.source_indices)[keyframes]
        tokens, descriptors = [], []
        for keyframe in tqdm(keyframes, "encoding the route", delay=2, disable=not progress):
            tokens.append(model.encode([rgb := route.picture(keyframe)])[0])
            if model.manifest.subgoals.places_px:
                descriptors.append(model.describe_place(rgb))
        self.tokens, self.descriptors = np.stack(tokens), np.array(descriptors)

    def fix(self, tokens: Array, subgoal: int, taught_frame: int, remaining_m: float) -> Fix:
        sight = self.model.match(tokens, self.tokens[None, [subgoal]], np.zeros(1, np.float32))
        return Fix(taught_frame, 1.0, remaining_m, sight)


class PlaceFilter:
    """PlaceNav's Bayesian filter over nodes, with no bias forward, as FAINT deploys it."""

    def __init__(self) -> None:
        self._belief: Array | None = None
        self._sharpness = 0.0

    def update(self, cosines: Array) -> int:
        """The likeliest node, given the picture's likeness to each."""
        # Rounding can put a cosine above 1, and the root of that would spoil the belief for good.
        distances = np.sqrt(np.maximum(2 - 2 * cosines.astype(float), 0))
        if self._belief is None:
            spread = np.ptp(np.quantile(distances, (0.025, 0.975)))
            self._sharpness = math.log(10) / max(float(spread), 1e-3)
        likelihood = np.exp(-self._sharpness * (distances - distances.min())) + 1e-30
        before = likelihood if self._belief is None else self._belief
        belief = np.convolve(np.pad(before, 1, "edge"), np.ones(3), "valid") * likelihood
        self._belief = belief / belief.sum()
        return int(belief.argmax())


class SubgoalLocaliser:
    """The subgoal is the node after the robot's. At the goal's own node, it has arrived."""

    reverse = False

    def __init__(
        self,
        nodes: Nodes,
        start_frame: int | None = None,
        goal_frame: int | None = None,
        *,
        reverse: bool = False,
    ) -> None:
        if reverse:
            architecture = nodes.model.manifest.architecture
            raise RetraceError(f"a {architecture} model cannot drive in reverse; use the default")
        self._node, self._goal = (
            int(np.abs(nodes.source_indices - frame).argmin())
            for frame in checked_errand(nodes.frames, start_frame, goal_frame, reverse=False)
        )
        self.length_m = (self._goal - self._node) * nodes.gap_m
        self._nodes, self._filter = nodes, PlaceFilter()
        self._memory = nodes.model.initial_state(1)

    def update(self, rgb: Array, motion: Motion) -> Fix:
        nodes, model = self._nodes, self._nodes.model
        tokens = model.encode([rgb])
        if len(nodes.descriptors):
            self._node = self._filter.update(nodes.descriptors @ model.describe_place(rgb))
            subgoal = self._node + 1
        else:
            first = max(0, self._node - SCORED_NODES)
            nearby = nodes.tokens[None, first : min(self._node + SCORED_NODES, self._goal) + 1]
            frames, self._memory = model.distances(tokens, nearby, self._memory)
            self._node = first + int(frames.argmin())
            subgoal = self._node + int(frames.min() < REACHED_FRAMES)
        remaining_m = (self._goal - self._node) * nodes.gap_m
        taught_frame = int(nodes.source_indices[self._node])
        return nodes.fix(tokens, min(subgoal, self._goal), taught_frame, remaining_m)
