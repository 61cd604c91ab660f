import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import retrace
from drives import save_folder
from retrace import RetraceError, Route
from retrace.routes import spool
from retrace.routes.recordings import read_frames


def test_a_route_survives_saving_and_loading(route, tmp_path):
    route.save(tmp_path / "new" / "kitchen")
    assert Route.load(tmp_path / "new" / "kitchen") == route


def test_a_pause_with_noise_and_changing_exposure_adds_no_keyframes(drive, route, rng):
    frames, at = drive.frames, route.source_indices[10]
    noisy = [
        frames[at] * rng.uniform(0.85, 1) + rng.normal(0, 4, frames[at].shape) for _ in range(40)
    ]
    pause = [frame.clip(0, 255).astype(np.uint8) for frame in noisy]
    paused = retrace.teach(frames[: at + 1] + pause + frames[at + 1 :])
    assert paused.jpegs == route.jpegs
    assert paused.source_indices[11] == route.source_indices[11] + 40
    assert len(route) < route.frames


def test_sparse_pictures_are_all_kept(drive):
    assert len(retrace.teach(drive.frames[::12])) == len(drive.frames[::12])


def test_a_camera_may_reuse_its_buffer(drive):
    def camera():
        buffer = np.empty_like(drive.frames[0])
        for frame in drive.frames:
            buffer[:] = frame
            yield buffer
        buffer[:] = 0

    assert retrace.teach(camera()) == retrace.teach(drive.frames)


def test_large_pictures_are_stored_640_wide_and_the_camera_is_kept(drive):
    route = retrace.teach([drive.frames[0].repeat(6, 0).repeat(6, 1)], hfov_deg=80)
    assert route.picture(0).shape == (360, 640, 3)
    assert (route.camera.width, route.camera.height, route.camera.hfov_deg) == (1920, 1080, 80)


@pytest.mark.parametrize(
    "names",
    [
        ["2.png", "10.PNG", "100.JPG"],
        ["img9.bmp", "IMG10.jpeg", "img11.tif"],
        ["1700000000.125.png", "1700000000.5.png", "1700000001.png"],
        ["17.50000000.png", "17.300000000.png", "18.0.png"],
    ],
)
def test_a_folder_plays_in_natural_order_without_its_clutter(names, tmp_path):
    for index, name in enumerate(names):
        Image.new("RGB", (32, 18), (100 * index,) * 3).save(tmp_path / name)
    (tmp_path / "._1.jpg").write_text("a resource fork")
    (tmp_path / "Thumbs.db").write_text("a cache")
    assert [round(rgb.mean() / 100) for rgb in read_frames(tmp_path)] == [0, 1, 2]


def test_exif_rotation_and_16_bit_grey_are_read(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (18, 32)).save(tmp_path / "0.jpg", exif=exif)
    Image.fromarray(np.full((18, 32), 0x200, np.uint16)).save(tmp_path / "1.png")
    turned, deep = read_frames(tmp_path)
    assert turned.shape == (18, 32, 3)
    assert (deep == 128).all()


@pytest.mark.parametrize(
    ("name", "cause"), [("9.jpg", "9.jpg"), ("9.heic", "9.heic"), ("01.png", "comes first")]
)
def test_a_picture_that_would_be_lost_or_misplaced_is_named(name, cause, drive, tmp_path):
    folder = save_folder(drive.frames[:3], tmp_path / "frames")
    (folder / name).write_bytes(retrace.teach(drive.frames[:1]).jpegs[0][:900])
    with pytest.raises(RetraceError, match=cause):
        retrace.teach(folder)


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([], "empty"),
        (7, "not int"),
        ([np.zeros((90, 160, 3))], "float64"),
        ([np.zeros((3, 90, 160), np.uint8)], "shape"),
        ([np.zeros((90, 160, 3), np.uint8), np.zeros((160, 90, 3), np.uint8)], "one camera"),
    ],
)
def test_bad_arrays_are_refused(frames, cause):
    with pytest.raises(RetraceError, match=cause):
        retrace.teach(frames)


@pytest.mark.parametrize("hfov_deg", [0, 1.92, 400, float("nan")])
def test_an_impossible_lens_is_refused(hfov_deg, drive):
    with pytest.raises(RetraceError, match="hfov_deg"):
        retrace.teach(drive.frames, hfov_deg)


def test_an_existing_route_is_replaced_only_on_request(route, drive, tmp_path):
    other, path = retrace.teach(drive.frames[:5]), tmp_path / "a.route"
    route.save(path)
    with pytest.raises(RetraceError, match="already exists"):
        other.save(path)
    for spelling in (f"{path}/", tmp_path / "absent" / ".." / "a.route"):
        with pytest.raises(RetraceError, match="already exists"):
            other.save(spelling)
    assert Route.load(path) == route
    other.save(path, overwrite=True)
    assert Route.load(path) == other


def test_a_pipe_is_never_replaced(route, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RetraceError, match="pipe"):
        route.save(tmp_path / "pipe", overwrite=True)


def test_a_full_disk_leaves_the_old_route_whole(route, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    route.save(tmp_path / "a.route")
    monkeypatch.setattr(zipfile.ZipFile, "writestr", fail)
    with pytest.raises(RetraceError, match="No space"):
        route.save(tmp_path / "a.route", overwrite=True)
    assert [Route.load(path) for path in tmp_path.iterdir()] == [route]


@given(where=st.floats(0, 0.9999), flip=st.integers(0, 255))
def test_a_damaged_route_is_refused_or_reads_the_same(where, flip, tmp_path_factory):
    route = retrace.teach(np.random.default_rng(0).integers(0, 255, (2, 16, 16, 3), np.uint8))
    path = tmp_path_factory.mktemp("damage") / "a.route"
    route.save(path)
    data = bytearray(path.read_bytes())
    at = int(where * len(data))
    path.write_bytes(data[:at])
    with pytest.raises(RetraceError, match="truncated"):
        Route.load(path)
    data[at] ^= flip
    path.write_bytes(data)
    try:
        loaded = Route.load(path)
    except RetraceError:
        return
    assert loaded == route


@pytest.mark.parametrize(
    ("header", "cause"),
    [('{"format_version": 2}', "upgrade"), ("[" * 100_000, "damaged"), (" " * 10**7, "unpacks")],
    ids=["newer", "nested", "swelling"],
)
def test_a_route_that_we_did_not_write_is_refused(header, cause, tmp_path):
    method = zipfile.ZIP_DEFLATED if cause == "unpacks" else zipfile.ZIP_STORED
    with zipfile.ZipFile(tmp_path / "a.route", "w", method) as file:
        file.writestr("route.json", header)
    with pytest.raises(RetraceError, match=cause):
        Route.load(tmp_path / "a.route")


def test_a_kill_during_a_save_leaves_the_old_route_whole(route, tmp_path):
    route.save(tmp_path / "a.route")
    script = """
import dataclasses, os, retrace
class Fatal(list):
    def __iter__(self):
        yield from self[:20]
        os.kill(os.getpid(), 9)
route = retrace.Route.load("a.route")
dataclasses.replace(route, jpegs=Fatal(route.jpegs[::-1])).save("a.route", overwrite=True)
"""
    killed = subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert killed.returncode == -signal.SIGKILL
    assert Route.load(tmp_path / "a.route") == route


def test_a_long_route_waits_on_disk_and_outlives_its_file(route, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 50_000)
    route.save(path := tmp_path / "a.route")
    tracemalloc.start()
    loaded = Route.load(path)
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held_bytes < path.stat().st_size / 3
    path.write_text("overwritten in place")
    with ThreadPoolExecutor(4) as threads:
        read = list(threads.map(loaded.jpegs.__getitem__, range(len(route))))
    assert read == list(route.jpegs)
    assert (loaded.jpegs[-1], loaded.jpegs[2:9:3]) == (read[-1], read[2:9:3])
    assert pickle.loads(pickle.dumps(loaded)).to_bytes() == route.to_bytes()


def test_no_room_for_a_long_route_is_not_called_damage(route, tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MEMORY_BYTES", 0)
    monkeypatch.setenv("TMPDIR", str(tmp_path / "absent"))
    with pytest.raises(RetraceError, match="set TMPDIR"):
        Route.load(route.to_bytes())


def test_show_flags_dark_blank_and_blurred_stretches(drive, rng, cli, tmp_path):
    frames = drive.frames[::4][:20]
    frames[3:6] = [rgb // 12 for rgb in frames[3:6]]
    frames[9:13] = rng.normal(170, 3, (4, *frames[0].shape)).astype(np.uint8)
    frames[15:18] = [cv2.blur(rgb, (21, 1)) for rgb in frames[15:18]]
    retrace.teach(frames).save(tmp_path / "a.route")
    shown = cli("route", "show", tmp_path / "a.route", "--out", tmp_path / "sheet")
    found = [(each["flaw"], each["first_frame"], each["last_frame"]) for each in shown["stretches"]]
    assert found == [("dark", 3, 5), ("blank", 9, 12), ("blurred", 15, 17)]
    with Image.open(tmp_path / "sheet") as sheet:
        assert (sheet.format, sheet.size) == ("PNG", (1608, 340))


@pytest.mark.parametrize(("count", "size"), [(1, (640, 204)), (10_000, (1608, 1156))])
def test_the_shortest_and_a_very_long_route_both_work(count, size, rng, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    retrace.teach(rng.integers(0, 255, (count, 18, 32, 3), np.uint8) // 128 * 255).save("a.route")
    shown = cli("route", "show", "a.route")
    assert (shown["keyframes"], shown["stretches"]) == (count, [])
    with Image.open("a.route.png") as sheet:
        assert sheet.size == size


def test_a_sheet_never_replaces_a_route(route, refusal, tmp_path):
    route.save(path := tmp_path / "a.route")
    assert "not a picture" in refusal("route", "show", path, "--out", path)
