import base64
import io
import json
import sys

import numpy as np
import pytest
from PIL import Image

from houses import sites_of
from retrace import RetraceError
from retrace.sim import gltf
from retrace.sim.contract import check_scene
from retrace.sim.gltf import load_gltf
from retrace.sim.gltf_file import GltfFile
from retrace.sim.mesh import LAYER, POSITION, UV


def uri(data):
    return f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}"


def square(path, *, side_px=4, **changes):
    """A quantised fan, whose positions and texture coordinates are interleaved."""
    rows = np.array([(x, 0, z, 0, -x, -z) for x, z in ((0, 0), (1, 0), (1, 1), (0, 1))], "<i2")
    Image.new("RGB", (side_px, side_px), "red").save(webp := io.BytesIO(), "WEBP", lossless=True)
    shift = {"KHR_texture_transform": {"offset": [0, 1], "rotation": np.pi / 2, "scale": [2, 3]}}
    accessor = {"bufferView": 0, "componentType": 5123, "count": 4}
    document = {
        "extensionsRequired": ["KHR_mesh_quantization", "EXT_texture_webp", *shift],
        "scenes": [{"nodes": [0]}],
        "nodes": [{"mesh": 0, "scale": [5, 1, 4], "translation": [0, 2, 0]}],
        "meshes": [
            {
                "primitives": [
                    {"attributes": {"POSITION": 0, "TEXCOORD_1": 1}, "material": 0, "mode": 6}
                ]
            }
        ],
        "materials": [
            {
                "pbrMetallicRoughness": {
                    "baseColorTexture": {"index": 0, "texCoord": 1, "extensions": shift}
                }
            }
        ],
        "textures": [{"extensions": {"EXT_texture_webp": {"source": 0}}}],
        "images": [{"uri": uri(webp.getvalue())}],
        "accessors": [
            accessor | {"type": "VEC3"},
            accessor | {"type": "VEC2", "byteOffset": 8, "normalized": True},
        ],
        "bufferViews": [{"buffer": 0, "byteLength": 48, "byteStride": 12}],
        "buffers": [{"uri": uri(rows.tobytes())}],
    }
    path.write_text(json.dumps(document | changes))
    return path


def test_a_quantised_mesh_is_unpacked_and_its_texture_transformed(tmp_path):
    mesh, textures = load_gltf(square(tmp_path / "a.gltf"))
    assert mesh.vertices[:, POSITION].tolist() == [[0, 2, 0], [5, 2, 0], [5, 2, 4], [0, 2, 4]]
    assert mesh.triangles.tolist() == [[0, 1, 2], [0, 2, 3]]
    # A quarter turn takes u to -v, as in the extension's own example.
    assert mesh.vertices[:, UV] == pytest.approx(np.array([(0, 1), (0, -1), (3, -1), (3, 1)]))
    assert (textures[int(mesh.vertices[0, LAYER])] == (255, 0, 0)).all()


@pytest.mark.parametrize(
    ("mode", "triangles"), [(5, [{0, 1, 2}, {1, 2, 3}]), (6, [{0, 1, 2}, {0, 2, 3}])]
)
def test_strips_and_fans_become_triangles_and_lines_are_left_out(mode, triangles, tmp_path):
    primitives = [{"attributes": {"POSITION": 0}, "mode": each} for each in (1, mode)]
    mesh, _ = load_gltf(square(tmp_path / "a.gltf", meshes=[{"primitives": primitives}]))
    assert list(map(set, mesh.triangles.tolist())) == triangles


@pytest.mark.parametrize("from_zeros", [False, True])
def test_a_sparse_accessor_replaces_only_the_rows_that_it_names(from_zeros, tmp_path):
    document = json.loads((path := square(tmp_path / "a.gltf")).read_text())
    data = np.array([1, 3, 2, 1, 0, 0, 3, 2], "<u2").tobytes()  # Two indices, then two rows.
    document["buffers"].append({"uri": uri(data)})
    document["bufferViews"].append({"buffer": 1, "byteLength": len(data)})
    document["accessors"][0]["sparse"] = {
        "count": 2,
        "indices": {"bufferView": 1, "componentType": 5123},
        "values": {"bufferView": 1, "byteOffset": 4},
    }
    if from_zeros:
        del document["accessors"][0]["bufferView"]
    path.write_text(json.dumps(document))
    untouched = [0, 2, 0] if from_zeros else [5, 2, 4]
    positions = load_gltf(path)[0].vertices[:, POSITION].tolist()
    assert positions == [[0, 2, 0], [10, 3, 0], untouched, [0, 5, 8]]


def test_a_large_atlas_is_shrunk_to_the_budget(monkeypatch, tmp_path):
    monkeypatch.setattr(gltf, "TEXTURE_BUDGET_PX", 2 * 64**2)
    assert load_gltf(square(tmp_path / "a.gltf", side_px=256))[1].shape == (2, 64, 64, 3)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"extensionsRequired": ["ACME_zip"]}, "ACME_zip"),
        ({"extensionsUsed": ["EXT_mesh_gpu_instancing"]}, "EXT_mesh_gpu_instancing"),
        ({"textures": [{"extensions": {"MSFT_texture_dds": {"source": 0}}}]}, "MSFT_texture_dds"),
        ({"images": [{"uri": uri(b"sB cut"), "mimeType": "image/x-basis"}]}, "image/x-basis"),
        ({"images": [{"uri": uri(b"no picture"), "name": "oak"}]}, "oak"),
        ({"nodes": [{"mesh": 0, "children": [0]}]}, "two parents"),
    ],
)
def test_what_cannot_be_decoded_is_refused_by_name(changes, name, tmp_path):
    with pytest.raises(RetraceError, match=name):
        load_gltf(square(tmp_path / "a.gltf", **changes))


@pytest.mark.parametrize(
    ("name", "module", "triangles"),
    [
        ("compressed-rooms/hotel-room.glb", "meshopt", 99_029),
        ("compressed-rooms/room-draco.glb", "DracoPy", 47_402),
        ("gltf-basis/CesiumBalloonKTX2.glb", "opengl_basisu", 13_224),
    ],
)
def test_a_compressed_file_is_decoded_or_names_its_decoder(
    name, module, triangles, shared_data, monkeypatch
):
    pytest.importorskip(module)
    mesh, textures = load_gltf(shared_data / name)
    assert len(mesh.triangles) == triangles
    assert textures[1:, ::16, ::16].std((1, 2)).max() > 20
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RetraceError, match=f"pip install {module}"):
        load_gltf(shared_data / name)


def test_a_basis_picture_matches_its_png_the_right_way_up(shared_data):
    file = GltfFile(shared_data / "gltf-basis/image-basis-embedded.glb")
    png, basis = (np.asarray(file.picture(index), float) for index in (0, file.image_of(0)))
    assert np.abs(basis - png).mean() < min(6, np.abs(basis[::-1] - png).mean())


def test_a_floor_is_told_from_the_ledges_that_its_walls_stand_on(shared_data):
    (site,) = sites_of(shared_data / "compressed-rooms/room-draco.glb", scale=0.2)
    assert site.floor_m == pytest.approx(-0.35, abs=0.015)


def test_a_room_in_millimetres_is_used_at_the_scale_that_is_suggested(shared_data):
    pytest.importorskip("meshopt")
    path = shared_data / "compressed-rooms/hotel-room.glb"
    with pytest.raises(RetraceError, match=r"--scale 0\.001"):
        sites_of(path)
    (site,) = sites_of(path, scale=0.001)
    assert all(ok for _, ok, _ in check_scene(site))
