"""The simulator's own work: worlds, scenes, pictures, labels and trials."""

from contextlib import closing
from pathlib import Path

import numpy as np

from retrace.benchmarks.inputs import open_drive
from retrace.benchmarks.measure import Job, MissingError, Reading, median_s
from retrace.benchmarks.rendering import frames_per_s
from retrace.evaluation.suite import ROBOT_HEIGHT_M, evaluate
from retrace.navigation.pursuit import Track
from retrace.sim.catalogue import SceneId, open_scene
from retrace.sim.gltf import load_gltf
from retrace.sim.oracle import Oracle
from retrace.sim.seeds import world_seed
from retrace.sim.sites import Site
from retrace.sim.worlds.building import KIND_BY_SEED


def generation_ms(job: Job) -> Reading:
    """The mean over one round of the kinds."""
    worlds = [world_seed("training", job.seed, index) for index in range(len(KIND_BY_SEED))]
    return Reading(1000 * median_s(lambda: list(map(_open, worlds))) / len(worlds))


def scene_load_ms(_job: Job, path: Path) -> Reading:
    return Reading(1000 * median_s(lambda: _open(Site(path=str(path)))))


def scene_read_ms(_job: Job, path: Path) -> Reading:
    return Reading(1000 * median_s(lambda: load_gltf(path)))


def trimesh_read_ms(_job: Job, path: Path) -> Reading:
    try:
        import trimesh
    except ModuleNotFoundError:
        raise MissingError("the baseline needs trimesh; run `pip install trimesh`") from None

    def read() -> None:
        for mesh in trimesh.load_scene(path, process=False).geometry.values():
            np.asarray(mesh.visual.material.baseColorTexture)  # Or it would not be decoded.

    return Reading(1000 * median_s(read))


def rendering(job: Job, scene: int | Path, size_px: tuple[int, int]) -> dict[str, Reading]:
    scene_id = scene if isinstance(scene, int) else Site(path=str(scene))
    ours, plain = frames_per_s(scene_id, job.seed, size_px)
    return {"ours": Reading(ours), "plain": Reading(plain)}


def labels_per_s(job: Job, count: int) -> Reading:
    _, scene, poses = open_drive(job.seed, 0)
    scene.close()
    track, rng = Track(poses), np.random.default_rng(job.seed)
    progress = rng.integers(track.end, size=count)
    astray = track.poses[progress] + rng.normal(0, 0.1, (count, 3))
    return Reading(count / median_s(lambda: Oracle().waypoints(track, astray, progress), 0.3))


def evaluation_s(job: Job, seed: int, routes: int) -> Reading:
    return Reading(median_s(lambda: evaluate(job.model, routes=routes, seed=seed)))


def _open(scene_id: SceneId) -> None:
    """Until it is ready to plan in and to draw."""
    with closing(open_scene(scene_id)) as scene:
        scene.floor_map(ROBOT_HEIGHT_M)
