"""Users' scenes and episodes, made to order."""

import gzip
import json

import numpy as np
import trimesh

from drives import room
from retrace.sim.sites import Sources

UPSTAIRS_M = 2.7
OFFSET_M = np.array(
    [5.0, -3.0, 2.0]
)  # In glTF's and Habitat's axes, so no mirror maps it to itself.


def house(path, *, up="y", scale=1.0, offset_m=OFFSET_M):
    """`room`, whose block is at (0, 1.5), under a second storey with a block at (2, -1)."""
    walls = [((0.1, 2.5, 6), (x, 3.95, 0)) for x in (-4, 4)]
    walls += [((8, 2.5, 0.1), (0, 3.95, z)) for z in (-3, 3)]
    scene = room(ceiling=True, boxes=[*walls, ((1, 1, 1), (2, 3.2, 1))])
    scene.apply_translation(offset_m)
    if up == "z":
        scene.apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, (1, 0, 0)))
    scene.apply_scale(scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    scene.export(path)
    return path


def in_house(points_m, offset_m=OFFSET_M):
    """From the room's own plane to the world's."""
    return np.add(points_m, (offset_m[0], -offset_m[2]))


def episode(scene_id, start, goal, turn_deg=0):
    """Points are in Habitat's axes about the house, and float over the floor as a navmesh does."""
    half = np.radians(turn_deg) / 2
    start, goal = (OFFSET_M + point + np.array([0, 0.15, 0]) for point in (start, goal))
    return {
        "episode_id": "0",
        "scene_id": scene_id,
        "start_position": start.tolist(),
        "start_rotation": [0, np.sin(half), 0, np.cos(half)],
        "goals": [{"position": goal.tolist(), "radius": None}],
        "info": None,
        "shortest_paths": None,
    }


def write_episodes(path, episodes):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(json.dumps({"episodes": episodes}).encode()))
    return str(path)


def sites_of(path, **values):
    return Sources(scene=path, **values).sites()
