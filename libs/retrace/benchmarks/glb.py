"""Generated worlds as a `.glb` file, so that timing a scene's load needs no one's scene."""

import json
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from retrace.benchmarks.measure import Job
from retrace.geometry import Array
from retrace.routes.pictures import to_jpeg
from retrace.sim.mesh import COLOUR, LAYER, POSITION, UV
from retrace.sim.orientation import WORLD_FROM_FILE
from retrace.sim.seeds import world_seed
from retrace.sim.worlds.building import generate_world

PLOT_M, PLOTS_ACROSS = 18.0, 4  # Wider than any flat.
FLOAT, UNSIGNED_INT = 5126, 5125


def flats(job: Job, count: int) -> Path:
    """Side by side, with a mesh and a JPEG for each of their textures."""
    file = _Glb()
    for index in range(count):
        mesh, textures = generate_world(world_seed("evaluation", job.seed, index), "flat")
        mesh = mesh.moved(PLOT_M * (index % PLOTS_ACROSS), PLOT_M * (index // PLOTS_ACROSS))
        layers = mesh.vertices[mesh.triangles[:, 0], LAYER].astype(int)
        for layer in np.unique(layers):
            used, indices = np.unique(mesh.triangles[layers == layer], return_inverse=True)
            file.add_surface(mesh.vertices[used], indices.ravel(), textures[layer])
    (path := job.folder / "flats.glb").write_bytes(file.to_bytes())
    return path


class _Glb:
    def __init__(self) -> None:
        self._lists: defaultdict[str, list[Any]] = defaultdict(list)
        self._data = bytearray()

    def add_surface(self, vertices: Array, indices: Array, texture: Array) -> None:
        image = self._add("images", bufferView=self._view(to_jpeg(texture)), mimeType="image/jpeg")
        paint = {"baseColorTexture": {"index": self._add("textures", source=image)}}
        columns = {
            "POSITION": vertices[:, POSITION] @ WORLD_FROM_FILE["y"],
            "TEXCOORD_0": vertices[:, UV],
            "COLOR_0": vertices[:, COLOUR].clip(0, 1) ** 2.2,
        }
        primitive = {
            "attributes": {name: self._accessor(a.astype("<f4")) for name, a in columns.items()},
            "indices": self._accessor(indices.astype("<u4")[:, None]),
            "material": self._add("materials", pbrMetallicRoughness=paint),
        }
        self._add("nodes", mesh=self._add("meshes", primitives=[primitive]))

    def to_bytes(self) -> bytes:
        document = {
            "asset": {"version": "2.0"},
            "buffers": [{"byteLength": len(self._data)}],
            "scenes": [{"nodes": list(range(len(self._lists["nodes"])))}],
        }
        text = json.dumps(document | self._lists).encode()
        chunks = (b"JSON", text + b" " * (-len(text) % 4)), (b"BIN\0", bytes(self._data))
        body = b"".join(struct.pack("<I4s", len(data), kind) + data for kind, data in chunks)
        return struct.pack("<4sII", b"glTF", 2, 12 + len(body)) + body

    def _accessor(self, rows: Array) -> int:
        return self._add(
            "accessors",
            bufferView=self._view(rows.tobytes()),
            componentType=FLOAT if rows.dtype.kind == "f" else UNSIGNED_INT,
            count=len(rows),
            type=f"VEC{rows.shape[1]}" if rows.shape[1] > 1 else "SCALAR",
            min=rows.min(0).tolist(),
            max=rows.max(0).tolist(),
        )

    def _view(self, data: bytes) -> int:
        view = self._add("bufferViews", buffer=0, byteOffset=len(self._data), byteLength=len(data))
        self._data += data + bytes(-len(data) % 4)
        return view

    def _add(self, kind: str, /, **entry: Any) -> int:
        self._lists[kind].append(entry)
        return len(self._lists[kind]) - 1
