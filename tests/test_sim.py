import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import trimesh
from PIL import Image
from scipy.ndimage import binary_erosion

from drives import room
from retrace import RetraceError
from retrace.benchmarks.rendering import PlainDrawing
from retrace.geometry import length_m
from retrace.navigation.pursuit import Track
from retrace.sim import culling, renderer
from retrace.sim.body import Body
from retrace.sim.catalogue import open_scene
from retrace.sim.culling import Culler
from retrace.sim.floor import map_floor
from retrace.sim.mesh import Mesh
from retrace.sim.occlusion import hidden
from retrace.sim.oracle import Oracle, widened
from retrace.sim.planner import Planner
from retrace.sim.props import Props
from retrace.sim.renderer import MeshScene, projection
from retrace.sim.scene import Camera, Lighting, View
from retrace.sim.seeds import PURPOSES, WORLDS_PER_SEED, world_seed
from retrace.sim.sites import Site
from retrace.sim.teacher import Teacher
from retrace.sim.things import Shape, Thing
from retrace.sim.worlds.building import KIND_BY_SEED, generate_world

WHITE = np.full((1, 1, 1, 3), 255, np.uint8)


def open_file(path):
    return open_scene(Site(path=str(path)))


def opened(scene, path):
    scene.export(path)
    return open_file(path)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.glb", {}),
        ("plain.gltf", {"ceiling": True}),
        ("raised.GLB", {"lift_m": 7.3}),
        ("stray.glb", {"stray": (900, 2, -4000)}),
        ("ground.glb", {"boxes": [((40, 0.1, 40), (0, -0.35, 0))]}),
        ("sky.glb", {"boxes": [((200, 200, 200), (0, 0, 0))]}),
        ("low shelves.glb", {"boxes": [((1.8, 0.02, 5.8), (-3, y, 0)) for y in (0.15, 0.3)]}),
        ("stray below.glb", {"stray": (60, -30, 0)}),
    ],
)
def test_a_gltf_room_has_its_things_where_the_file_puts_them(name, options, tmp_path):
    scene = opened(room(**options), tmp_path / name)
    floor = scene.floor_map(0.6)
    spots = np.array([(0, 0.5), (0, -1.5), (3.5, 0), (0.5, 1.5), (30, 0)])
    assert floor.clearance_at(spots) == pytest.approx([0.5, 1.45, 0.45, 0, 0], abs=0.03)
    assert floor.clearance_m.size < 100_000

    rgb, depth_m = scene.render_with_depth(np.array([-1.0, 0, 0]), Camera(), Lighting())
    assert depth_m[89, 160] == pytest.approx(4.95, abs=0.01)
    assert rgb[89, 160].argmax() == 0  # The red wall is ahead,
    assert rgb[89, 20].argmax() == 2  # and the blue block to the left.


@pytest.mark.parametrize(("hfov_deg", "height_m", "pitch_deg"), [(110, 0.45, 0), (70, 1.3, -20)])
def test_the_camera_sees_the_floor_where_its_lens_height_and_pitch_say(
    hfov_deg, height_m, pitch_deg, tmp_path
):
    camera = Camera(hfov_deg, height_m, pitch_deg)
    _, depth_m = opened(room(), tmp_path / "a.glb").render_with_depth(
        np.zeros(3), camera, Lighting()
    )
    down, pitch = 89.5 / 160 * np.tan(np.radians(hfov_deg / 2)), np.radians(pitch_deg)
    assert depth_m[-1, 160] == pytest.approx(
        height_m / (down * np.cos(pitch) - np.sin(pitch)), rel=0.01
    )


def test_a_texture_is_drawn_upright(tmp_path):
    image = Image.new("RGB", (8, 8), "blue")
    image.paste("lime", (0, 0, 4, 4))
    corners = [(2, 0, -1), (2, 0, 1), (2, 0.9, 1), (2, 0.9, -1)]
    poster = trimesh.Trimesh(corners, [(0, 1, 2), (0, 2, 3)])
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image)
    poster.visual = trimesh.visual.TextureVisuals([(0, 0), (1, 0), (1, 1), (0, 1)], material)
    scene = room()
    scene.add_geometry(poster)
    rgb = opened(scene, tmp_path / "a.glb").render(np.array([1.0, 0, 0]), Camera(), Lighting())
    assert rgb[[65, 65, 115], [105, 215, 105]].argmax(1).tolist() == [1, 2, 2]


@pytest.mark.parametrize("ceiling", [False, True])
def test_a_scene_with_no_floor_is_refused(ceiling, tmp_path):
    with pytest.raises(RetraceError, match="no floor"):
        Planner(opened(room(floor=False, ceiling=ceiling), tmp_path / "a.glb").floor_map(0.6), 0.3)


def test_an_incomplete_scene_is_refused(tmp_path):
    (tmp_path / "cut.glb").write_bytes(room().export(file_type="glb")[:-500])
    with pytest.raises(RetraceError, match=r"cut\.glb"):
        open_file(tmp_path / "cut.glb")
    room().export(tmp_path / "a.gltf")
    next(tmp_path.glob("*.bin")).unlink()
    with pytest.raises(RetraceError, match=r"needs the file .*\.bin"):
        open_file(tmp_path / "a.gltf")


def test_a_gltf_finds_files_whose_names_are_escaped(tmp_path):
    room().export(path := tmp_path / "a.gltf")
    for part in tmp_path.glob("gltf_buffer*"):
        part.rename(tmp_path / part.name.replace("gltf_", "my "))
    path.write_text(path.read_text().replace("gltf_buffer", "my%20buffer"))
    assert open_file(path).floor_map(0.6).clearance_at(np.zeros(2)) == pytest.approx(1, abs=0.03)


def test_a_missing_egl_names_the_fix(tmp_path):
    command = [sys.executable, "-m", "retrace_cli", "demo", "--out", tmp_path]
    environment = os.environ | {"GLCONTEXT_LINUX_LIBEGL": "absent.so"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert "apt-get install libegl1" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_seed_always_gives_the_same_world():
    (first, paint), (again, repaint), (other, _) = map(generate_world, (5, 5, 11))
    assert np.array_equal(first.vertices, again.vertices)
    assert np.array_equal(paint, repaint)
    assert not np.array_equal(first.vertices, other.vertices)


def test_a_floor_map_is_the_same_to_the_last_bit_wherever_it_lies_in_memory():
    corners = generate_world(3)[0].corners()
    maps = [(np.ones(1001 * n), map_floor(corners, 0.6).clearance_m) for n in range(30)]
    assert len({clearance_m.tobytes() for _, clearance_m in maps}) == 1


def test_no_seed_makes_training_and_evaluation_share_a_world():
    ends = [
        world_seed(p, s, i) for s in range(5) for p in PURPOSES for i in (0, WORLDS_PER_SEED - 1)
    ]
    assert (np.diff(ends) > 0).all()


def test_culling_and_shading_give_the_pictures_of_plain_drawing(drive, rng):
    lighting = replace(Lighting.random(rng), pool_depth=0.4)
    plain = PlainDrawing(900_000, Camera(), lighting)
    for pose in drive.poses[::10]:
        errors = np.abs(drive.scene.render(pose, Camera(), lighting) - 1.0 * plain.render(pose))
        assert np.median(errors) <= 1  # Plain drawing blends two mipmaps, and we take the nearer.
        assert (errors > 24).mean() < 0.01


def mesh_of(*shapes):
    parts = (Mesh.of(s.vertices, 0, np.full(3, 0.3), 0, np.array(s.faces)) for s in shapes)
    return Mesh.join(parts)


def depths_m(mesh, pose):
    """As drawn, and with every triangle drawn in full."""
    scene = MeshScene(mesh, WHITE)
    nothing = MeshScene(mesh.moved(0, 0, 1000).only([0]), WHITE)
    whole = Thing(Shape(mesh, WHITE, np.ones(2), 0), np.zeros(3))
    return [
        scene.render_with_depth(pose, Camera(), Lighting())[1],
        nothing.render_with_depth(pose, Camera(), Lighting(), [whole])[1],
    ]


def chosen(mesh, pose):
    camera = Camera()
    view = projection(pose, camera), np.append(pose[:2], camera.height_m), camera.focal_px
    return sum(map(len, Culler(mesh, closed=False).visible(*view)))


@pytest.mark.parametrize("form", ["solid", "inside out", "open", "mixed windings"])
@pytest.mark.parametrize("x_m", [-3, 0])
def test_only_backs_that_cannot_be_seen_are_left_out(form, x_m):
    box, pose = mesh_of(trimesh.creation.box((2, 2, 2))), np.array([x_m, 0.1, 0.1])
    near = (box.corners()[:, :, 0] < 0).all(1)
    triangles = {
        "solid": box.triangles,
        "inside out": box.triangles[:, ::-1],
        "open": box.triangles[~near],
        "mixed windings": np.where(near[:, None], box.triangles[:, ::-1], box.triangles),
    }[form]
    drawn_m, whole_m = depths_m(mesh := Mesh(box.vertices, triangles), pose)
    assert whole_m[90, 160] > 0
    assert np.isclose(drawn_m, whole_m, atol=0.001).mean() > 0.999
    assert (chosen(mesh, pose) == 2) == (x_m < 0 and form in ("solid", "inside out"))


def test_far_detail_is_thinned_with_no_hole_and_no_thin_leg_lost():
    ball = trimesh.creation.icosphere(6, 0.7).apply_translation((0, 0, 0.7))  # In several tiles.
    leg = trimesh.creation.cylinder(0.008, 2).apply_translation((0, 1.2, 0))
    mesh = mesh_of(ball, leg)
    assert chosen(mesh, np.array([-8.0, 0, 0])) < 0.3 * chosen(mesh, np.array([-1.5, 0, 0]))
    legs_seen = 0
    for x_m in (-1.5, -2.5, -3.3, -5.2, -8):
        drawn_m, whole_m = depths_m(mesh, np.array([x_m, 0, 0]))
        inside = binary_erosion(whole_m > 0)
        assert np.abs(drawn_m - whole_m)[inside].max() < -x_m / Camera().focal_px
        left = slice(round(160 + Camera().focal_px / x_m))
        assert np.array_equal(drawn_m[:, left] > 0, whole_m[:, left] > 0)
        legs_seen += whole_m[:, left].any()
    assert legs_seen >= 2


def test_finely_modelled_thin_poles_are_still_seen_nearby(rng):
    outline = np.column_stack([np.full(200, 0.005), np.linspace(0, 1, 200)])
    pole = trimesh.creation.revolve(outline, sections=12)
    mesh = mesh_of(*(pole.copy().apply_translation((0, y, 0)) for y in rng.uniform(-0.8, 0.8, 16)))
    for x_m in (-1.2, -2.3, -3.5):
        drawn_m, whole_m = depths_m(mesh, np.array([x_m, 0, 0]))
        assert np.count_nonzero(drawn_m) > 0.7 * np.count_nonzero(whole_m) > 0


def test_leaving_out_what_walls_hide_changes_no_depth(drive, monkeypatch):
    camera, found = Camera(100, 0.5, -10, 203, 117, 8), []

    def depths_m():
        return [drive.scene.render_with_depth(p, camera, Lighting())[1] for p in drive.poses[::4]]

    def noted(*given):
        found.append(hidden(*given))
        return found[-1]

    whole_m = depths_m()
    monkeypatch.setattr(culling, "WORTH_A_LOOK", 1)
    monkeypatch.setattr(culling, "hidden", noted)
    monkeypatch.setattr(renderer, "_is_software", lambda: True)
    np.testing.assert_equal(depths_m(), whole_m)
    assert np.concatenate(found).mean() > 0.3


def test_a_batch_is_its_views_drawn_singly_in_any_order(drive, rng):
    crate = Thing(Props(rng, drive.body.floor).crate(), drive.poses[12])
    views = [
        View(*Camera(90, 0.5, 0, 97, 55 + n).swayed(drive.poses[n], rng), Lighting.random(rng), on)
        for n, on in enumerate([[crate], [], [crate], [], []])
    ]
    both, pictures = drive.scene.render_batch(views, depth=True), drive.scene.render_batch(views)
    for index in rng.permutation(len(views)):
        rgb, depth_m = drive.scene.render_with_depth(*views[index])
        np.testing.assert_equal(both[index], [rgb, depth_m])
        np.testing.assert_equal(pictures[index], [rgb])
    assert drive.scene.render_batch([]) == []


def test_a_view_of_nothing_is_sky():
    scene = MeshScene(mesh_of(trimesh.creation.box()), WHITE)
    toward, away = (
        scene.render_with_depth(np.array([3, 0, yaw]), Camera(), Lighting())[1] for yaw in (3, 0)
    )
    assert toward.any()
    assert not away.any()


@pytest.mark.parametrize("seed", range(2 * len(KIND_BY_SEED)))
def test_every_kind_of_world_has_routes_that_the_oracle_repeats_untouched(seed, rng):
    body = Body(open_scene(seed).floor_map(0.6), 0.18)
    taught = Teacher().drive(Planner(body.floor, 0.33), body, rng)
    assert 5 <= length_m(taught) <= 25
    repeated = Oracle().drive(widened(Track(taught), body.floor), 600)
    assert not body.touches(repeated)
    assert np.linalg.norm(repeated[-1, :2] - taught[-1, :2]) < 0.12


def test_a_path_is_straight_where_it_can_be_and_keeps_its_distance(tmp_path, rng):
    floor = opened(room(), tmp_path / "a.glb").floor_map(0.6)
    planner, kinds = Planner(floor, 0.4), set()
    for _ in range(40):
        corners, _ = planner.random_leg(rng, planner.random_place(rng), (3, 9))
        assert floor.clearance_at(Track.through(corners).poses).min() > 0.35
        if floor.clearance_at(np.linspace(corners[0], corners[-1], 400)).min() > 0.4:
            assert len(corners) == 2
        kinds.add(len(corners) == 2)
    assert kinds == {True, False}


def test_the_robot_cannot_jump_through_a_wall(tmp_path, rng):
    body, pose = (
        Body(opened(room(), tmp_path / "a.glb").floor_map(0.6), 0.18),
        np.array([-1.5, 1.5, 0]),
    )
    assert body.move(pose, np.array([0.3, 0]), 1, rng)[0] == pytest.approx([-1.2, 1.5, 0])
    after, hit = body.move(pose, np.array([3.0, 0]), 1, rng)
    assert hit
    assert (after == pose).all()


@pytest.mark.parametrize(("yaw", "sign"), [(-2.5, 1), (-0.5, 1), (0.5, -1), (2.5, -1)])
def test_the_oracle_turns_the_short_way_from_every_quadrant(yaw, sign):
    track = Track.through(np.array([(0.0, 0.0), (5.0, 0.0)]))
    (waypoints,) = Oracle().waypoints(track, np.array([[1, 0, yaw]]), np.array([50]))
    assert (sign * waypoints[:, 2] > 0).all()
    assert (waypoints[0, 0] == 0) == (abs(yaw) > 1)  # Well off course, it turns on the spot.


@pytest.mark.parametrize("offset_m", [(0.2, 0), (-0.2, 0), (0, 0.2), (0, -0.2)])
def test_the_oracle_turns_on_the_spot_with_the_track_even_from_beside_the_corner(offset_m):
    track = Track.through(np.array([(0.0, 0.0), (2.0, 0.0), (0.0, 0.5)]))
    pose = np.array([[*np.add(track.poses[110, :2], offset_m), track.poses[110, 2]]])
    ((speed, yaw_rate),) = Oracle().twists(track, pose, np.array([110]))
    assert speed < 0.01
    assert yaw_rate > 0.5
