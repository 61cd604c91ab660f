"""What every back end must do in any scene, as checks that the tests and `retrace doctor` share.

They need no ground truth: pictures, depth and the floor map must agree with each other.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from retrace.geometry import Array
from retrace.sim.catalogue import SceneId, open_scene
from retrace.sim.floor import FloorMap
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting, Scene, View
from retrace.sim.sites import Site

Finding = tuple[str, bool, str]  # A name, whether it holds, and what was measured.
ROBOT_HEIGHT_M, CLEARANCE_M = 0.6, 0.33
LEVEL = Camera(110, 0.45, 0, 96, 54)
TILTED = (Camera(70, 0.55, -60, 48, 36, 25), Camera(120, 0.3, -30, 40, 56, -15))
PLACES = 8
LEVEL_M = 0.1  # A scanned floor is no flatter.


def check_scene(scene_id: SceneId) -> Iterator[Finding]:
    with closing(open_scene(scene_id)) as scene:
        floor, rng = scene.floor_map(ROBOT_HEIGHT_M), np.random.default_rng(0)
        places_m = Planner(floor, CLEARANCE_M).places_m
        poses = np.column_stack([rng.choice(places_m, PLACES), np.linspace(0.3, 6, PLACES)])
        free_m2 = np.count_nonzero(floor.clearance_m) * floor.cell_m**2
        yield (
            "floor",
            not floor.clearance_at(np.array([[1e9] * 2, [-1e9] * 2])).any(),
            f"{free_m2:.0f} square metres are free",
        )
        yield (pictures := _pictures(scene, poses))
        if pictures[1]:
            yield _camera(scene, floor, poses)
            yield _axes(scene, floor, poses)
        if isinstance(scene_id, Site) and scene_id.episodes:
            starts_m = np.array([episode[:2] for episode in scene_id.episodes])
            share = (floor.clearance_at(starts_m) > 0).mean()
            yield "episodes", bool(share >= 0.7), f"{share:.0%} start on free floor"


def _pictures(scene: Scene, poses: Array) -> Finding:
    for camera in (*TILTED, LEVEL):
        rgb, depth_m = scene.render_with_depth(poses[0], camera, Lighting())
        size = camera.height_px, camera.width_px
        shaped = rgb.shape == (*size, 3) and depth_m.shape == size
        if not shaped or rgb.dtype != np.uint8 or depth_m.dtype != np.float32:
            return "pictures", False, f"{rgb.shape} {rgb.dtype} came for a camera of {size}"
    views = np.array([scene.render(pose, LEVEL, Lighting()) for pose in poses])
    dim = scene.render(poses[0], LEVEL, Lighting(gain_rgb=(0.5, 0.5, 0.5)))
    mixed = [View(*each, Lighting()) for each in zip(poses, (*TILTED, LEVEL, LEVEL), strict=False)]
    batch = [array for arrays in scene.render_batch(mixed, depth=True) for array in arrays]
    alone = [array for view in mixed for array in scene.render_with_depth(*view)]
    faults = {
        "a batch differs from its views drawn singly": len(batch) != len(alone)
        or not all(map(np.array_equal, batch, alone)),
        "they are blank": views.std((1, 2)).max() < 2,
        "one pose gives two pictures": not np.array_equal(views[0], rgb),
        "less light does not dim them": dim.mean() > 0.7 * rgb.mean(),
    }
    detail = ", and ".join(fault for fault, found in faults.items() if found)
    return "pictures", not detail, detail or "RGB and depth come at each size asked for"


def _camera(scene: Scene, floor: FloorMap, poses: Array) -> Finding:
    """Whatever the lens, height, pitch and roll, open floor must be seen at height 0."""
    errors_m = []
    for camera in TILTED:
        points_m = _points_m(scene, poses, camera)
        heights_m = points_m[floor.clearance_at(points_m) > 0.15, 2]
        errors_m.append(np.percentile(np.abs(heights_m), 70) if len(heights_m) else np.inf)
    return "camera", bool(max(errors_m) < LEVEL_M), f"the floor is seen {max(errors_m):.2f} m off"


def _axes(scene: Scene, floor: FloorMap, poses: Array) -> Finding:
    """What is seen at the robot's height must be an obstacle on the map."""
    points_m = _points_m(scene, poses, LEVEL)
    standing_m = points_m[(points_m[:, 2] > 0.2) & (points_m[:, 2] < ROBOT_HEIGHT_M - 0.1)]
    share = (floor.clearance_at(standing_m) < 0.12).mean() if len(standing_m) else 0.0
    return "axes", bool(share > 0.9), f"{share:.0%} of the obstacles seen are on the floor map"


def _points_m(scene: Scene, poses: Array, camera: Camera) -> Array:
    """Where depth puts all that is seen from the poses, in the world."""
    rows, columns = np.indices((camera.height_px, camera.width_px)) + 0.5
    focal_px = camera.focal_px
    right, down = columns - camera.width_px / 2, rows - camera.height_px / 2
    rays, points_m = np.dstack([right / focal_px, down / focal_px, np.ones_like(rows)]), []
    for pose in poses:
        depth_m = scene.render_with_depth(pose, camera, Lighting())[1]
        seen_m = (rays * depth_m[..., None])[depth_m > 0]
        points_m.append(seen_m @ camera.axes(pose[2]) + (*pose[:2], camera.height_m))
    return np.concatenate(points_m)
