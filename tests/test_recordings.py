import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from fractions import Fraction
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

import retrace
from retrace import RetraceError, Route
from retrace.routes import pictures, usb
from retrace.routes.recordings import Frame, Recording, open_recording, read_frames
from retrace.routes.ros_messages import Calibration, info_topic, to_rgb

RED, GREEN, BLUE, GREY = (200, 30, 30), (30, 200, 30), (30, 30, 200), (128, 128, 128)
CARD = np.array([[RED, GREEN], [BLUE, GREY]], np.uint8).repeat(24, 0).repeat(32, 1)  # 64x48.


def corners(rgb):
    return rgb[np.ix_((4, -5), (4, -5))].astype(int)


def looks_like(rgb, expected):
    return rgb.shape == expected.shape and abs(corners(rgb) - corners(expected)).max() <= 12


def noise(count):
    blocks = np.random.default_rng(0).integers(0, 255, (count, 12, 16, 3), np.uint8)
    return list(blocks.repeat(4, 1).repeat(4, 2))


def times(source, **options):
    return [frame.time_s for frame in open_recording(source, **options).frames]


# Times


@pytest.mark.parametrize(
    ("stamps", "mended"),
    [
        ([0, 0, 0], [0, 0.25, 0.5]),
        ([5, 5.1, 0, 5.3], [5, 5.1, 5.2, 5.3]),
        ([5, 5.1, 5.1, 5.3], [5, 5.1, 5.2, 5.3]),
        ([5, 5.1, 1, 1.5], [5, 5.1, 5.2, 5.7]),
        ([np.nan, 7, np.inf], [0, 7, 7.25]),
    ],
)
def test_times_rise_whatever_the_stamps(stamps, mended):
    assert times([Frame(CARD, stamp) for stamp in stamps]) == pytest.approx(mended)


def test_a_fast_camera_gives_five_keyframes_a_second_and_its_last_frame():
    frames = (Frame(rgb, index / 30) for index, rgb in enumerate(noise(21)))
    route = retrace.teach(Recording(frames, 75.0))
    assert (route.frames, route.source_indices) == (21, (0, 6, 12, 18, 20))
    assert route.camera.hfov_deg == 75


def test_a_topomap_plays_at_4_hz_without_its_cache(tmp_path):
    for index in range(11):
        Image.new("RGB", (32, 18), (20 * index,) * 3).save(tmp_path / f"{index}.jpg")
    (tmp_path / "global-feats-eigenplaces.h5").write_bytes(b"\x89HDF")
    (tmp_path / "metadata.yaml").write_text("robot: ours")
    frames = open_recording(tmp_path).frames
    assert [(round(rgb.mean() / 20), time_s) for rgb, time_s in frames] == [
        (index, index / 4) for index in range(11)
    ]
    assert retrace.teach(tmp_path / "3.jpg").frames == 1


# Video


def write_video(path, frames, *, times_ms=None, matrix=None, aspect=None, sound_s=0):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(f"file:{path}", "w", options=options) as file:
        sound = file.add_stream("aac", 8000) if sound_s else None
        video = file.add_stream("libx264", 10, {"crf": "12", "preset": "veryfast"})
        video.height, video.width = frames[0].shape[:2]
        if times_ms:
            video.codec_context.time_base = Fraction(1, 1000)
        if matrix:
            a, b, c, d = (value << 16 for value in matrix)
            video.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
        if aspect:
            video.codec_context.sample_aspect_ratio = aspect
        for index, rgb in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(rgb, "rgb24")
            frame.pts = times_ms[index] if times_ms else index
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if sound:
            silence = np.zeros((1, 8000 * sound_s), np.float32)
            frame = av.AudioFrame.from_ndarray(silence, "fltp", "mono")
            frame.sample_rate, frame.pts = 8000, 0
            file.mux(sound.encode(frame) + sound.encode())
    return path


@pytest.mark.parametrize(
    ("matrix", "shown"),
    [
        ((0, 1, -1, 0), np.rot90(CARD, -1)),
        ((0, -1, 1, 0), np.rot90(CARD)),
        ((-1, 0, 0, -1), np.rot90(CARD, 2)),
        ((-1, 0, 0, 1), CARD[:, ::-1]),
        ((1, 0, 0, -1), CARD[::-1]),
        ((0, 1, 1, 0), CARD.transpose(1, 0, 2)),
    ],
)
def test_a_video_is_turned_and_mirrored_as_a_player_shows_it(matrix, shown, tmp_path):
    frames = list(read_frames(write_video(tmp_path / "a.mp4", [CARD] * 2, matrix=matrix)))
    assert [looks_like(rgb, shown) for rgb in frames] == [True, True]


def test_wide_pixels_are_made_square(tmp_path):
    (rgb,) = read_frames(write_video(tmp_path / "a.mp4", [CARD], aspect=Fraction(2)))
    assert looks_like(rgb, CARD.repeat(2, 1))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_keeps_its_times_behind_a_longer_sound_track(name, tmp_path):
    video = write_video(tmp_path / name, noise(5), times_ms=[0, 33, 50, 400, 433], sound_s=2)
    found = np.array(times(video))
    assert found - found[0] == pytest.approx([0, 0.033, 0.05, 0.4, 0.433], abs=0.002)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.avi"])
def test_a_cut_video_is_refused_and_never_shortened(name, tmp_path):
    data = write_video(video := tmp_path / name, noise(40)).read_bytes()
    assert len(times(video)) == 40
    for share in (0, 0.02, 0.3, 0.6, 0.85):
        video.write_bytes(data[: int(share * len(data))])
        with pytest.raises(RetraceError, match="truncated"):
            retrace.teach(video)


def test_a_video_that_cannot_show_a_cut_says_so(tmp_path, caplog):
    assert len(times(write_video(tmp_path / "a.ts", [CARD] * 5))) == 5
    assert "states no length" in caplog.text


@pytest.mark.parametrize("name", ["pipe:0", "12:30 küche #1 %d?.mp4", "-i", "caf\udce9.MOV"])
def test_a_name_is_only_ever_a_file(name, tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", [CARD] * 3).rename(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert retrace.teach(name).frames == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.mp4", "ffconcat version 1.0\nfile a.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n"),
        ("notes.txt", "Not a video.\n" * 500),
    ],
)
def test_playlists_and_text_are_not_videos(name, text, tmp_path):
    write_video(tmp_path / "a.ts", [CARD] * 5)
    (tmp_path / name).write_text(text)
    with pytest.raises(RetraceError, match="not a video"):
        retrace.teach(tmp_path / name)


# ROS messages


def image(encoding, values, *, padding=0, big=False):
    height, width = values.shape[:2]
    rows = np.pad(
        np.ascontiguousarray(values).view(np.uint8).reshape(height, -1), ((0, 0), (0, padding))
    )
    return SimpleNamespace(
        height=height,
        width=width,
        encoding=encoding,
        is_bigendian=int(big),
        step=rows.shape[1],
        data=rows.ravel(),
    )


def yuv422(luma_first):
    red, green, blue = CARD.astype(float).transpose(2, 0, 1) / 255
    luma = 16 + 65.5 * red + 128.6 * green + 25 * blue
    chroma = 128 - 37.8 * red - 74.2 * green + 112 * blue
    chroma[:, 1::2] = (128 + 112 * red - 93.8 * green - 18.2 * blue)[:, 1::2]
    return np.dstack([luma, chroma] if luma_first else [chroma, luma]).astype(np.uint8)


def mosaic(order):
    channels = np.tile(np.reshape(["rgb".index(letter) for letter in order], (2, 2)), (24, 32))
    return np.take_along_axis(CARD, channels[..., None], 2)[..., 0]


ALPHA, MONO = np.full((48, 64), 255, np.uint8), CARD[..., [0, 0, 0]]
ENCODED = {
    "rgb8": CARD,
    "bgr8": CARD[..., ::-1],
    "8UC3": CARD[..., ::-1],
    "rgba8": np.dstack([CARD, ALPHA]),
    "bgra8": np.dstack([CARD[..., ::-1], ALPHA]),
    "yuv422": yuv422(luma_first=False),
    "yuv422_yuy2": yuv422(luma_first=True),
    "mono8": CARD[..., 0],
    "mono16": CARD[..., 0].astype("<u2") << 4,
    "bayer_rggb16": mosaic("rggb").astype("<u2") << 8,
    **{f"bayer_{order}8": mosaic(order) for order in ("rggb", "bggr", "gbrg", "grbg")},
}


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("encoding", ENCODED)
def test_every_encoding_gives_the_same_colours(encoding, padding):
    rgb = to_rgb(image(encoding, ENCODED[encoding], padding=padding))
    assert looks_like(rgb, MONO if "mono" in encoding else CARD)


def test_big_endian_and_compressed_images_are_read():
    assert (to_rgb(image("mono16", ENCODED["mono16"].astype(">u2"), big=True)) == MONO).all()
    for label, stored in (
        ("rgb8; jpeg compressed bgr8", CARD),
        ("bayer_grbg8; png compressed ", mosaic("grbg")),
    ):
        data = cv2.imencode(".png", stored[..., ::-1] if stored.ndim == 3 else stored)[1].tobytes()
        assert looks_like(to_rgb(SimpleNamespace(format=label, data=data)), CARD)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (image("16UC1", ENCODED["mono16"]), r"depth images \(16UC1"),
        (SimpleNamespace(format="32FC1; compressedDepth png", data=b""), "depth"),
        (image("nv24", CARD), "nv24"),
        (image("bgra8", CARD), "not a 64x48 bgra8"),
        (SimpleNamespace(format="jpeg", data=b"\xff\xd8"), "cannot read a jpeg"),
    ],
)
def test_an_unusable_image_is_refused_by_name(message, cause):
    with pytest.raises(RetraceError, match=cause):
        to_rgb(message)


def test_camera_info_lies_beside_the_images():
    topics = ("/a/image_raw", "/a/image_raw/compressed", "/image", "image")
    found = ["/a/camera_info", "/a/camera_info", "/camera_info", "camera_info"]
    assert list(map(info_topic, topics)) == found


def camera_info(k, d=(), model="plumb_bob", size=(640, 480), p=(0,) * 12):
    fx, fy, cx, cy = k
    return SimpleNamespace(
        width=size[0],
        height=size[1],
        distortion_model=model,
        k=np.array([fx, 0, cx, 0, fy, cy, 0, 0, 1.0]),
        d=np.array(d, float),
        p=np.array(p, float),
    )


@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize(
    ("model", "k", "d"),
    [
        ("plumb_bob", (400, 380, 335, 228), ()),
        ("plumb_bob", (400, 400, 330, 235), (-0.3, 0.08, 0.002, -0.001, 0)),
        ("plumb_bob", (400, 400, 320, 240), (0.2, 0, 0, 0, 0)),
        ("rational_polynomial", (350, 352, 318, 244), (0.5, -0.1, 0, 0, 0.01, 0.8, 0, 0)),
        ("equidistant", (260, 260, 325, 238), (0.02, -0.01, 0, 0)),
    ],
)
def test_an_undistorted_picture_is_a_full_centred_pinhole(model, k, d, scale):
    info = camera_info(k, d, model)
    lens, rays = Calibration.of(info), np.array([[[0, 0, 1.0]], [[0.5, 0, 1]], [[-0.5, 0.35, 1]]])
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    spots = project(rays, np.zeros(3), np.zeros(3), info.k.reshape(3, 3), np.array(d or [0.0] * 4))
    rgb, (rows, columns) = np.zeros((480, 640, 3), np.uint8), np.indices((480, 640))
    for channel, (x, y) in enumerate(spots[0].reshape(3, 2)):
        rgb[..., channel] = 255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18)
    width, height = int(640 * scale), int(480 * scale)
    seen = lens.undistort(pictures.resized(rgb, width, height))
    focal_px = width / 2 / np.tan(np.radians(lens.hfov_deg) / 2)
    for channel, ray in enumerate(rays[:, 0]):
        spot = cv2.moments(seen[..., channel].copy())
        expected = ray[:2] * focal_px + ((width - 1) / 2, (height - 1) / 2)
        assert np.array([spot["m10"], spot["m01"]]) / spot["m00"] == pytest.approx(
            expected, abs=0.3
        )

    # The view reaches the real picture's rim, and is not smeared along it.
    rim = np.pad(np.zeros((476, 636, 3), np.uint8), ((2, 2), (2, 2), (0, 0)), constant_values=255)
    assert 0 < (lens.undistort(rim) > 0).mean() < 0.015


def test_a_pinhole_or_a_rectified_picture_is_left_alone():
    rgb, p = np.zeros((240, 320, 3), np.uint8), (320, 0, 319.5, 0, 0, 320, 239.5, 0, 0, 0, 1, 0)
    pinhole = Calibration.of(camera_info((320, 320, 320, 240), [0] * 5))
    rectified = Calibration.of(camera_info((400, 400, 300, 200), [-0.3], p=p), rectified=True)
    for lens in (pinhole, rectified):
        assert lens.hfov_deg == pytest.approx(90)
        assert lens.undistort(rgb) is rgb


def test_an_absent_or_unusable_calibration_is_told_apart():
    assert Calibration.of(camera_info((0, 0, 0, 0))) is None
    assert Calibration.of(camera_info((1, 1, 0, 0))) is None
    with pytest.raises(RetraceError, match="double_sphere"):
        Calibration.of(camera_info((320, 320, 320, 240), [0.5], "double_sphere"))


# Bags


def write_bag(path, kind, topics, *, stamps=None, zstd=None):
    """`topics` maps names to lists of pictures, or to one camera_info. They play at 4 Hz."""
    ros1 = kind == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)

    def make(name, **fields):
        return store.types[name.replace("/", "/msg/")](**fields)

    def message(topic, content, index):
        nanoseconds = round(1e9 * (stamps[index] if stamps else 100 + index / 4))
        stamp = make(
            "builtin_interfaces/Time", sec=nanoseconds // 10**9, nanosec=nanoseconds % 10**9
        )
        header = make("std_msgs/Header", stamp=stamp, frame_id="", **({"seq": 0} if ros1 else {}))
        if topic.endswith("camera_info"):
            fields = {**vars(content), "r": np.eye(3).ravel(), "binning_x": 0, "binning_y": 0}
            fields = {k.upper() if ros1 and len(k) == 1 else k: v for k, v in fields.items()}
            sides = dict.fromkeys(("x_offset", "y_offset", "height", "width", "do_rectify"), 0)
            roi = make("sensor_msgs/RegionOfInterest", **sides)
            return make("sensor_msgs/CameraInfo", header=header, roi=roi, **fields)
        if topic.endswith("compressed"):
            data = np.frombuffer(pictures.to_jpeg(content), np.uint8)
            return make("sensor_msgs/CompressedImage", header=header, format="jpeg", data=data)
        raw = (
            image("16UC1", ENCODED["mono16"])
            if "depth" in topic
            else image("rgb8", content, padding=4)
        )
        return make("sensor_msgs/Image", header=header, **vars(raw))

    plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
    writer = (
        rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=8, storage_plugin=plugin)
    )
    if zstd:
        writer.set_compression(rosbag2.CompressionMode[zstd], rosbag2.CompressionFormat.ZSTD)
    with writer:
        for topic, contents in topics.items():
            listed = contents if isinstance(contents, list) else [contents]
            messages = [message(topic, content, index) for index, content in enumerate(listed)]
            msgtype = messages[0].__msgtype__
            connection = writer.add_connection(topic, msgtype, typestore=store)
            for index, each in enumerate(messages):
                data = (store.serialize_ros1 if ros1 else store.serialize_cdr)(each, msgtype)
                writer.write(connection, 200 * 10**9 + index * 10**8, data)
    return path


PINHOLE_90 = camera_info((32, 32, 31.5, 23.5), size=(64, 48))


@pytest.mark.parametrize("topic", ["/cam/image_raw", "/cam/image_raw/compressed"])
@pytest.mark.parametrize("kind", ["ros1", "db3", "mcap"])
def test_a_bag_gives_its_frames_times_and_lens(kind, topic, tmp_path):
    topics = {topic: [CARD] * 3, "/cam/camera_info": PINHOLE_90}
    bag = write_bag(tmp_path / "drive.bag", kind, topics)
    recording = open_recording(bag)
    assert recording.hfov_deg == pytest.approx(90)
    frames = [(looks_like(rgb, CARD), time_s) for rgb, time_s in recording.frames]
    assert frames == [(True, 100), (True, 100.25), (True, 100.5)]
    assert retrace.teach(bag, 70).camera.hfov_deg == 70


@pytest.mark.parametrize("zstd", ["FILE", "MESSAGE"])
def test_a_compressed_bag_is_read(zstd, tmp_path):
    assert len(times(write_bag(tmp_path / "a", "db3", {"/image": noise(3)}, zstd=zstd))) == 3


def test_unset_stamps_give_way_to_the_recorders_clock(tmp_path):
    bag = write_bag(tmp_path / "a", "db3", {"/image": noise(3)}, stamps=[0, 0, 0])
    assert times(bag) == pytest.approx([200, 200.1, 200.2])


def test_several_image_topics_are_listed(cli, refusal, tmp_path):
    topics = {"/cam/image": noise(2), "/cam/image/compressed": noise(3), "/depth/image": noise(1)}
    teach = "teach", write_bag(tmp_path / "a", "mcap", topics), "--out", tmp_path / "a.route"
    listed = "/cam/image (2 frames), /cam/image/compressed (3 frames), /depth/image (1 frames)"
    assert listed in refusal(*teach)
    assert listed in refusal(*teach, "--topic", "/rear")
    assert "depth images" in refusal(*teach, "--topic", "/depth/image")
    assert cli(*teach, "--topic", "cam/image/compressed")["frames"] == 3


def test_a_calibration_for_another_size_is_passed_over_aloud(tmp_path, caplog):
    info = camera_info((320, 320, 320, 180), size=(640, 360))
    bag = write_bag(tmp_path / "a", "db3", {"/image": [CARD], "/camera_info": info})
    assert retrace.teach(bag).camera.hfov_deg == 110
    assert "camera_info is for 640x360" in caplog.text


@pytest.mark.parametrize("kind", ["db3", "mcap"])
def test_a_bag_is_read_from_its_files_alone_under_any_name(kind, tmp_path):
    for part, count in ((10, 3), (2, 2)):
        bag = write_bag(
            tmp_path / f"a{part}",
            kind,
            {"/image": noise(count)},
            stamps=[part + n for n in range(3)],
        )
        (folder := tmp_path / "lab #2? 100%41").mkdir(exist_ok=True)
        file = next(bag.glob(f"*.{kind}")).rename(folder / f"a#_{part}.{kind}")
    assert times(file) == [2, 3]
    assert times(folder) == [2, 3, 10, 11, 12]


def test_a_humble_bag_needs_no_type_definitions(tmp_path):
    bag = write_bag(tmp_path / "a", "db3", {"/image": noise(3)})
    (bag / "metadata.yaml").unlink()
    with closing(sqlite3.connect(next(bag.glob("*.db3")))) as database:
        database.executescript("DROP TABLE message_definitions; UPDATE schema SET schema_version=3")
    assert len(times(bag)) == 3


def test_a_killed_recorders_mcap_is_used_up_to_the_cut_aloud(tmp_path, caplog):
    frames = [rgb.repeat(8, 0).repeat(8, 1) for rgb in noise(8)]
    bag = write_bag(tmp_path / "a", "mcap", {"/image": frames})
    (bag / "metadata.yaml").unlink()
    os.truncate(file := next(bag.glob("*.mcap")), int(file.stat().st_size * 0.6))
    assert np.array_equal(list(read_frames(bag)), frames[:4])
    assert "cut short" in caplog.text


@pytest.mark.parametrize("kind", ["ros1", "db3", "mcap"])
def test_a_bad_copy_of_a_bag_is_refused(kind, tmp_path):
    bag = write_bag(tmp_path / "a.bag", kind, {"/image": noise(20)})
    file = bag if kind == "ros1" else next(bag.glob(f"*.{kind}"))
    for share in (0.9, 0.5, 0.01, 0):
        os.truncate(file, int(file.stat().st_size * share))
        with pytest.raises(RetraceError, match="truncated"):
            retrace.teach(bag)


# Real files


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("phone-video/iphone_rotated.mov", (66, 320, 568, 110)),
        ("ros1-bag/aruco_images.bag", (1, 1280, 960, 62)),
        ("ros2-bag-converted/aruco_images", (1, 1280, 960, 62)),
        ("ros2-bag-converted/aruco_images/aruco_images.mcap", (1, 1280, 960, 62)),
        ("exif-orientation", (2, 1800, 1200, 110)),
    ],
)
def test_real_recordings_are_taught(name, expected, shared_data, cli, tmp_path):
    taught = cli("teach", shared_data / name, "--out", tmp_path / "a.route")
    assert (
        tuple(round(taught[key]) for key in ("frames", "width", "height", "hfov_deg")) == expected
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ros2-bag-tiny/images.bag", "2x2"),
        ("compressed-rooms/hotel-room.glb", "not a video"),
        ("gardens-point", "day_left"),
    ],
)
def test_real_files_that_are_no_route_are_refused(name, cause, shared_data):
    with pytest.raises(RetraceError, match=cause):
        retrace.teach(shared_data / name)


# Live cameras


@pytest.fixture
def webcam(monkeypatch):
    """Stands in for a 200 Hz camera at /dev/null. Its red level counts its frames."""
    state = SimpleNamespace(count=0, released=False, on_grab=lambda: True)

    def grab():
        time.sleep(0.005)
        state.count += 1
        return state.on_grab()

    capture = SimpleNamespace(
        isOpened=lambda: True,
        set=lambda *_: True,
        grab=grab,
        retrieve=lambda: (True, np.full((48, 64, 3), (0, 0, state.count % 256), np.uint8)),
        release=lambda: setattr(state, "released", True),
    )
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    return state


def test_a_slow_reader_gets_fresh_frames_and_frees_the_camera(webcam):
    with closing(usb.usb_frames(os.devnull)) as frames:
        next(frames)
        while webcam.count < 10:
            time.sleep(0.01)
        asked_s, frame = time.time(), next(frames)
    assert frame.rgb[0, 0, 0] >= 10
    assert asked_s - 0.1 < frame.time_s <= time.time()
    assert webcam.released


def test_a_camera_that_goes_quiet_is_reported(webcam, monkeypatch):
    monkeypatch.setattr(usb, "SILENCE_S", 0.05)
    webcam.on_grab = lambda: time.sleep(0.2)
    with pytest.raises(RetraceError, match="stopped sending"):
        next(usb.usb_frames(os.devnull))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_live_recording_and_saves_it(number, webcam, cli, tmp_path):
    def on_grab():
        if webcam.count == 30:
            os.kill(os.getpid(), number)
        return True

    webcam.on_grab, handler = on_grab, signal.getsignal(number)
    taught = cli("teach", os.devnull, "--out", tmp_path / "a.route")
    assert 1 <= taught["frames"] == Route.load(tmp_path / "a.route").frames <= 31
    assert signal.getsignal(number) == handler


def test_a_camera_that_drops_out_loses_neither_route(webcam, refusal, tmp_path):
    webcam.on_grab = lambda: webcam.count < 10
    (out := tmp_path / "a.route").write_text("old")
    assert "a.route.unfinished" in refusal("teach", os.devnull, "--out", out, "--force")
    assert out.read_text() == "old"
    assert Route.load(f"{out}.unfinished").camera.width == 64


def test_a_live_topic_is_recorded_for_its_seconds(cli, tmp_path, monkeypatch):
    @contextmanager
    def live_recording(topic):
        assert topic == "/front"
        yield Recording(iter(lambda: Frame(CARD, time.time()), None), 80.0)

    module = SimpleNamespace(live_recording=live_recording)
    monkeypatch.setitem(sys.modules, "retrace_services.robot.ros", module)
    monkeypatch.chdir(tmp_path)
    taught = cli("teach", "ros", "--topic", "/front", "--seconds", 0.05, "--out", "a.route")
    assert (taught["keyframes"], taught["hfov_deg"]) == (1, 80)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("/dev/video-absent --out a", "no camera"),
        ("/dev/video-absent --out a --seconds 0", "above zero"),
        ("1.png --out a --seconds 5", "live camera"),
        ("1.png --out a --topic /image", "not a ROS bag"),
        ("1.png --out 1.png --force", "recording itself"),
        ("1.png --out . --force", "is a folder"),
        ("pipe --out a", "pipe"),
    ],
)
def test_a_wrong_teach_command_is_refused(line, cause, refusal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(CARD).save("1.png")
    os.mkfifo("pipe")
    assert cause in refusal("teach", *line.split())


def test_teaching_pictures_loads_no_video_or_bag_library_and_owns_up_to_its_lens(tmp_path):
    Image.fromarray(CARD).save(tmp_path / "1.png")
    script = (
        "import sys; from retrace_cli.main import main; main(['teach', '1.png', '--out', 'a']); "
        "assert not {'av', 'rosbags'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert "110 degrees, which is only assumed" in printed
