"""Simulated recordings and scene files for the tests."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import trimesh
from PIL import Image

from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.planner import Planner
from retrace.sim.scene import Camera, Lighting
from retrace.sim.teacher import Teacher


@dataclass
class Drive:
    scene: object
    body: Body
    poses: np.ndarray
    frames: list

    @classmethod
    def in_world(cls, seed):
        scene = open_scene(seed)
        body = Body(scene.floor_map(0.6), 0.18)
        poses = Teacher((7, 9)).drive(Planner(body.floor, 0.35), body, np.random.default_rng(0))
        return cls(scene, body, poses, [scene.render(pose, Camera(), Lighting()) for pose in poses])

    def look(self, pose, camera=None):
        return self.scene.render(pose, camera or Camera(), Lighting())


class LiveRobot:
    """A robot on rails, in real time: its camera plays a recording as far as it has driven."""

    def __init__(self, frames):
        self.sent, self.camera_works, self.frames_taken = [], True, 0
        self._frames, self.index = frames, 0

    def send(self, *twist):
        self.sent.append(twist)

    def is_moving(self):
        return bool(self.sent) and self.sent[-1][0] > 0

    @contextmanager
    def filming(self, see):
        def film():
            while not done.wait(0.2):
                self.index = min(self.index + self.is_moving(), len(self._frames) - 1)
                if self.camera_works:
                    see(self._frames[self.index], time.time() - 3600)
                    self.frames_taken += 1

        done = threading.Event()
        (thread := threading.Thread(target=film)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def save_folder(frames, folder):
    folder.mkdir()
    for index, rgb in enumerate(frames):
        Image.fromarray(rgb).save(folder / f"{index}.png", compress_level=1)
    return folder


def room(*, floor=True, ceiling=False, stray=None, lift_m=0.0, boxes=()):
    """An 8 x 6 m room in glTF's axes: a red wall at +x, and a 1 m block placed by nested nodes."""
    scene = trimesh.Scene()

    def add(size, at, colour=(200, 200, 200), parent=None):
        shape = trimesh.creation.box(size)
        shape.visual.vertex_colors = (*colour, 255)
        move = trimesh.transformations.translation_matrix(at)
        scene.add_geometry(shape, transform=move, parent_node_name=parent or "building")

    scene.graph.update(
        "building", matrix=trimesh.transformations.translation_matrix((0, lift_m, 0))
    )
    if floor:
        add((8, 0.2, 6), (0, -0.1, 0))
    if ceiling:
        add((8, 0.2, 6), (0, 2.6, 0))
    add((0.1, 2.5, 6), (4, 1.25, 0), (255, 0, 0))
    add((0.1, 2.5, 6), (-4, 1.25, 0))
    add((8, 2.5, 0.1), (0, 1.25, 3))
    add((8, 2.5, 0.1), (0, 1.25, -3))
    if floor:
        quarter_turn = trimesh.transformations.rotation_matrix(np.pi / 2, (0, 1, 0))
        scene.graph.update("group", "building", matrix=quarter_turn @ np.diag([2, 2, 2, 1]))
        add((0.5, 0.5, 0.5), (0.75, 0.25, 0), (0, 0, 255), "group")  # At world (0, 1.5).
    if stray is not None:
        add((4, 4, 4), stray)
    for size, at in boxes:
        add(size, at)
    return scene


# Flags that shrink the paper's recipes.
TINY_FAINT = """--encoder vit-tiny --encoder-blocks 1 --layers 1 --width-px 64 --height-px 32
--places resnet18 --places-width-px 64 --rounds 2 --worlds 1 --episodes 2 --epochs 0.1 --batch 8
--workers 1""".split()  # noqa: SIM905
