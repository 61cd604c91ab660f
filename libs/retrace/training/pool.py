"""The shards now in memory, and batches drawn from them. Memory is bounded whatever is on disk."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from retrace.geometry import Array, relative
from retrace.models.encoder import COLUMNS, ROWS, WIDTH
from retrace.models.matcher import TOKENS, WINDOW_M
from retrace.navigation.control import WAYPOINTS
from retrace.navigation.model import Model, window
from retrace.training.shards import Footage, TokenCache, read_shard

TAUGHT_SHARE = 0.15  # Of live pictures: surveying a route matches keyframes to each other.
NARROW_RAD = np.radians(85)
EPISODE_GAP_M = 1000.0  # All routes lie on one line of arc, too far apart for a window to cross.


class Batch(NamedTuple):
    """B live pictures, each with its window, a keyframe further off, and one from anywhere."""

    tokens: Array
    keyframe_tokens: Array
    keyframe_poses: Array  # In the robot's frame.
    same_world: Array
    cameras: Array  # (hfov_rad, height_m, pitch_rad, roll_rad).
    keyframe_cameras: Array
    depths_m: Array  # At the middle of each live token.
    ranges_m: Array
    is_new: Array
    comparable: Array  # Whether the lookout may see how well the picture matches its window.
    waypoints: Array
    labelled: Array  # A keyframe, which stands in for the live picture in a survey, has no label.

    def share(self, rank: int, processes: int) -> dict[str, Array]:
        return {name: array[rank::processes] for name, array in self._asdict().items()}


class Pool:
    def __init__(
        self,
        shards: Sequence[Path],
        cache: TokenCache,
        model: Model,
        budget_bytes: int,
        *,
        hard: bool = False,
    ) -> None:
        """Take shards in order until the budget is full; always at least one."""
        self._hard = hard
        columns: dict[str, list[Array]] = {}
        self._tokens = np.empty((0, TOKENS, WIDTH), np.int8)
        size = routes = 0
        for world, shard in enumerate(shards):
            if not (episodes := read_shard(shard, with_jpegs=False)):
                continue
            tokens = cache.get(shard, model)
            if size == 0:  # Pages cost nothing until they are written.
                capacity = max(len(tokens), budget_bytes // tokens[0].nbytes)
                self._tokens = np.empty((capacity, TOKENS, WIDTH), np.int8)
            if size + len(tokens) > len(self._tokens):
                break
            self._tokens[size : size + len(tokens)] = tokens
            size += len(tokens)
            for episode in episodes:
                unlabelled = np.zeros((len(episode.taught.poses), WAYPOINTS, 3), np.float32)
                columns.setdefault("waypoints", []).extend([unlabelled, episode.waypoints])
                for is_live, footage in enumerate((episode.taught, episode.repeat)):
                    rows = _rows(footage, bool(is_live), world, routes * EPISODE_GAP_M)
                    for name, value in rows.items():
                        columns.setdefault(name, []).append(value)
                routes += 1
        self._frames = {name: np.concatenate(parts) for name, parts in columns.items()}
        self._live = np.flatnonzero(self._frames["is_live"])
        self._taught = np.flatnonzero(~self._frames["is_live"])
        self._taught_arcs_m = self._frames["arcs_m"][self._taught]

    def draw(self, rng: np.random.Generator, size: int) -> Batch:
        frames = self._frames
        labelled = rng.random(size) >= TAUGHT_SHARE
        live = np.where(labelled, rng.choice(self._live, size), rng.choice(self._taught, size))
        # The localiser is never exact, and it misjudges how far apart keyframes are.
        error_m = rng.normal(0, rng.choice([0.08, 0.25], (size, 1), p=[0.75, 0.25]))
        # Through a narrow lens it is further out. A matcher that is not shown so only ever
        # repeats the usual offsets, and cannot correct the localiser.
        error_m *= 1 + self._hard * 1.5 * (frames["cameras"][live, :1] < NARROW_RAD)
        window_m = error_m + np.exp(rng.normal(0, 0.2, (size, 1))) * WINDOW_M
        further_m = rng.normal(0, (1.2, 5.0), (size, 2))
        wanted_m = frames["arcs_m"][live, None] + np.hstack([window_m, further_m])
        keyframes = window(self._taught_arcs_m, 0.0, wanted_m)
        # The last is often from another route: of the same world, stored alongside, or of any.
        reach = rng.choice([0, 150, len(self._taught)], size, p=[0.25, 0.4, 0.35])
        keyframes[:, -1] = (keyframes[:, -1] + rng.integers(-reach, reach + 1)) % len(self._taught)
        taught = self._taught[keyframes]
        tokens = self._tokens[live]
        occluded = _occlude(tokens, rng)
        return Batch(
            tokens=tokens,
            keyframe_tokens=self._tokens[taught],
            keyframe_poses=relative(frames["poses"][live, None], frames["poses"][taught]).astype(
                np.float32
            ),
            same_world=frames["worlds"][live, None] == frames["worlds"][taught],
            cameras=frames["cameras"][live],
            keyframe_cameras=frames["cameras"][taught],
            depths_m=frames["depths_m"][live].reshape(size, TOKENS).astype(np.float32),
            ranges_m=np.where(occluded[:, None], np.nan, frames["ranges_m"][live]).astype(
                np.float32
            ),
            is_new=frames["is_new"][live],
            comparable=rng.random(size) < 0.9,
            waypoints=frames["waypoints"][live],
            labelled=labelled,
        )


def _rows(footage: Footage, is_live: bool, world: int, first_arc_m: float) -> dict[str, Array]:
    count, hfov_rad = len(footage.poses), np.radians(footage.camera.hfov_deg)
    down, across = footage.depths_m.shape[1] // ROWS, footage.depths_m.shape[2] // COLUMNS
    return {
        "is_live": np.full(count, is_live),
        "worlds": np.full(count, world),
        "poses": footage.poses,
        "arcs_m": footage.arcs_m + first_arc_m,
        "cameras": np.insert(footage.mounts, 0, hfov_rad, axis=1),
        "ranges_m": footage.ranges_m,
        "is_new": footage.is_new,
        "depths_m": footage.depths_m[:, down // 2 :: down, across // 2 :: across].copy(),
    }


def _occlude(tokens: Array, rng: np.random.Generator) -> Array:
    """Paste part of another picture over some, as glare or dirt would spoil it. Say which."""
    chosen = rng.random(len(tokens)) < 0.08
    grids = tokens.reshape(-1, ROWS, COLUMNS, WIDTH)
    for index in np.flatnonzero(chosen):
        top, left, height, width = rng.integers((0, 0, 2, 1), (ROWS - 1, COLUMNS, ROWS, 5))
        patch = np.s_[top : top + height, left : left + width]
        grids[index][patch] = grids[index - 1][patch]
    return chosen
