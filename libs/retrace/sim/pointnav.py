"""Habitat's PointNav episodes, read into our frame and sorted by floor."""

import gzip
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, TypeAdapter

from retrace.errors import LimitError, RetraceError, describe

MAX_JSON_BYTES = 2**28  # Of one file, unpacked.
LEVEL_M = 0.5  # Habitat's own limit on the rise from a start to its goal.
HALF_STOREY_M = 1.6
SCENE_ROOT = "data/scene_datasets/"
Number = Annotated[float, Field(ge=-1e8, le=1e8)]  # Which also refuses NaN.


class Episode(NamedTuple):
    """A start pose and a goal. Our x is Habitat's x, and our y its -z."""

    x_m: float
    y_m: float
    yaw_rad: float
    goal_x_m: float
    goal_y_m: float
    level: bool = True  # False if it needs stairs, and so cannot be driven.


class _Goal(BaseModel):
    position: tuple[Number, Number, Number]


class _Stored(BaseModel):
    """The fields that we use. The others may be absent or null."""

    scene_id: str = Field(min_length=1)
    start_position: tuple[Number, Number, Number]
    start_rotation: tuple[Number, Number, Number, Number]
    goals: list[_Goal] = Field(min_length=1)

    def on_floor(self, floor_m: float) -> Episode:
        (x_m, up_m, back_m), goal_m = self.start_position, self.goals[0].position
        x, y, z, w = self.start_rotation
        # Where the rotation takes -z, which is forward.
        yaw_rad = math.atan2(w * w + z * z - x * x - y * y, -2 * (x * z + w * y))
        level = max(abs(up_m - floor_m), abs(goal_m[1] - floor_m)) <= LEVEL_M
        return Episode(x_m, -back_m, yaw_rad, goal_m[0], -goal_m[2], level)


def read_pointnav(
    path: Path, limit_per_scene: int
) -> Iterator[tuple[str, dict[float, list[Episode]]]]:
    """Each scene's id, and its first episodes by floor height. One file is in memory at a time."""
    for file in (path, *sorted(path.parent.glob("content/*.json.gz"))):
        scenes = defaultdict(list)
        for stored in _read(file):
            scenes[stored.scene_id.split(SCENE_ROOT)[-1]].append(stored)
        for scene_id, episodes in scenes.items():
            yield scene_id, _by_floor(episodes, limit_per_scene)


def _read(path: Path) -> list[_Stored]:
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            text = file.read(MAX_JSON_BYTES + 1)
        if len(text) > MAX_JSON_BYTES:
            raise LimitError(
                f"{path} unpacks to over the limit of {MAX_JSON_BYTES >> 20} MB; "
                "split it into content/SCENE.json.gz"
            )
        return TypeAdapter(list[_Stored]).validate_python(json.loads(text)["episodes"])
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        KeyError,
        TypeError,
        RecursionError,
    ) as error:
        raise RetraceError(
            f"cannot read the episodes {path} ({describe(error)}); give a PointNav .json.gz, "
            "which holds a list named `episodes`"
        ) from None


def _by_floor(episodes: Sequence[_Stored], limit: int) -> dict[float, list[Episode]]:
    """A floor is a height that many start at. Those on the stairs go to the nearest one."""
    left_m, floors_m = np.array([episode.start_position[1] for episode in episodes]), []
    while len(left_m):
        _, bins, counts = np.unique(left_m.round(1), return_inverse=True, return_counts=True)
        floors_m.append(float(np.median(left_m[bins == counts.argmax()])))
        left_m = left_m[np.abs(left_m - floors_m[-1]) > HALF_STOREY_M]
    floors: dict[float, list[Episode]] = {floor_m: [] for floor_m in sorted(floors_m)}
    for episode in episodes[:limit]:
        floor_m = floors_m[np.abs(np.subtract(floors_m, episode.start_position[1])).argmin()]
        floors[floor_m].append(episode.on_floor(floor_m))
    return floors
