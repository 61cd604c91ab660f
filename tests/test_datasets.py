import contextlib
import json
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rosbags import rosbag1, rosbag2
from rosbags.typesys import Stores, get_typestore

from retrace.errors import RetraceError
from retrace.geometry import advance, compose, relative
from retrace.routes import pictures
from retrace.routes.odometry import read_odometry
from retrace.training.datasets import gnm, pickles
from retrace.training.datasets.convert import convert_bags
from retrace.training.datasets.gnm import check, find_trajectories
from retrace.training.datasets.record import record_drives
from retrace_cli.main import main

JPEG = pictures.to_jpeg(np.zeros((16, 16, 3), np.uint8))
START, TWIST = np.array([3.0, -2.0, 2.8]), np.array([0.4, 0.3])


def circling(times_s):
    """Its yaw passes pi within two seconds."""
    return advance(START, np.asarray(times_s)[:, None] * TWIST, 1)


POSES = circling(np.arange(12) / 4)
FIELDS = {"position": POSES[:, :2], "yaw": np.angle(np.exp(1j * POSES[:, 2]))}


def drive_in(folder, stored=FIELDS, frames=12):
    folder.mkdir(parents=True, exist_ok=True)
    data = stored if isinstance(stored, bytes) else pickle.dumps(stored)
    (folder / "traj_data.pkl").write_bytes(data)
    for index in range(frames):
        (folder / f"{index}.jpg").write_bytes(JPEG)
    return find_trajectories([folder])[0]


def names(*paths, split="train"):
    return [each.folder.name for each in find_trajectories(paths, split=split)]


def contents(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.*")}


# The layout


@pytest.mark.parametrize(
    ("folder", "facts"),
    [
        ("recon_release", ("recon", 0.25, 3)),
        ("go_stanford_cropped", ("go_stanford", 0.12, 0)),
        ("GoStanford2", ("go_stanford", 0.12, 0)),
        ("huron", ("sacson", 0.255, 3)),
        ("SCAND", ("scand", 0.38, 0)),
        ("tartan-drive", ("tartan_drive", 0.72, 3)),
        ("reconstruction", ("reconstruction", pytest.approx(0.1, abs=1e-3), 0)),
    ],
)
def test_labels_are_the_next_poses_in_the_robots_frame(folder, facts, tmp_path):
    drive_in(tmp_path / folder / "a")
    (drive,) = find_trajectories([tmp_path, tmp_path / folder])
    assert (drive.dataset, drive.step_m, drive.skip_last) == facts
    assert pickle.loads(pickle.dumps(drive)) == drive
    expected = relative(POSES[0], POSES[1:6])
    assert drive.labels() == pytest.approx(np.tile(expected, (7 - drive.skip_last, 1, 1)))
    assert drive.picture(11).shape == (16, 16, 3)


def test_a_short_trajectory_is_sound_and_has_no_labels(tmp_path):
    drive = drive_in(tmp_path / "a", {name: value[:1] for name, value in FIELDS.items()}, 1)
    assert (drive.labels().shape, list(check([drive]))) == ((0, 5, 3), [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("place", ["data/huron", "data/data_splits/huron", "data_splits/sacson"])
def test_split_lists_are_honoured_as_people_save_them(place, encoding, tmp_path):
    for name in ("a b", "c", "é", "unlisted"):
        drive_in(tmp_path / "data/huron" / name, frames=0)
    for split, text in {"test": "c", "train": "é \r\n\r\n./huron/a b/\r\né\r\n"}.items():
        (tmp_path / place / split).mkdir(parents=True)
        (tmp_path / place / split / "traj_names.txt").write_bytes(text.encode(encoding))
        assert "c" not in names(tmp_path / "data")
    assert names(tmp_path / "data") == ["a b", "é"]
    assert names(tmp_path / "data", split="test") == ["c"]
    assert len(names(tmp_path / "data", split="all")) == 4


def test_listing_reads_only_a_sample(tmp_path, monkeypatch):
    drive_in(tmp_path / "0")
    for index in range(1, 1000):
        (tmp_path / str(index)).mkdir()
    read, load = [], pickles.load
    monkeypatch.setattr(pickles, "load", lambda path: read.append(path) or load(path))
    assert len(names(tmp_path)) == 1000
    assert len(read) <= gnm.MEASURED


def test_every_fault_is_named_with_its_field(tmp_path, capsys):
    frame_7 = np.arange(12) == 7
    broken = {
        "nan": ({"yaw": np.where(frame_7, np.nan, 0)}, "yaw: it is nan at frame 7"),
        "short": ({"yaw": np.zeros(11)}, "yaw: it has 11 rows, and position has 12"),
        "flat": ({"position": np.zeros(12)}, "position: its shape is [12], not [T, 2]"),
        "words": ({"yaw": np.array(["1"] * 12)}, "yaw: it is not an array of numbers"),
        "jump": ({"position": np.outer(frame_7, [90, 0])}, "position: it jumps 90.0 m at frame 7"),
    }
    for name, (change, fault) in broken.items():
        with pytest.raises(RetraceError) as refused:
            drive_in(tmp_path / name, FIELDS | change).labels()
        assert f"{name}: {fault}" in str(refused.value)
    drive_in(tmp_path / "sound")
    drive_in(tmp_path / "extra", frames=13)
    drive_in(tmp_path / "many", {"position": POSES[:, :2]})
    (tmp_path / "many/3.jpg").unlink()
    (tmp_path / "many/5.jpg").write_bytes(JPEG[:100])
    (tmp_path / "test").mkdir()
    (tmp_path / "test/traj_names.txt").write_text("gone")
    assert main(["datasets", "check", str(tmp_path), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [report["datasets"][0][key] for key in ("trajectories", "broken", "test")] == [9, 8, 1]
    found = {(os.path.basename(fault["folder"]), fault["field"]) for fault in report["faults"]}
    assert found == {
        *((name, fault.split(":")[0]) for name, (_, fault) in broken.items()),
        *(("many", field) for field in ("yaw", "3.jpg", "5.jpg")),
        ("extra", "pictures"),
        ("gone", "folder"),
    }


def test_a_folder_without_drives_is_refused(tmp_path, refusal):
    assert "holds no trajectories" in refusal("datasets", "check", tmp_path)
    assert "No such file" in refusal("datasets", "check", tmp_path / "a")
    (tmp_path / "dataset.json").write_text('{"format_version": 2}')
    assert "upgrade" in refusal("datasets", "check", tmp_path)


# Pickles

FORMS = {
    **{code: lambda a, code=code: a.astype(code) for code in ("f2", "f4", ">f8", "g", "O")},
    "fortran": np.asfortranarray,
    "columns": lambda a: a.reshape(len(a), -1),
    "lists": np.ndarray.tolist,
    "rows": list,
    "object rows": lambda a: np.fromiter(a, object),
}


@pytest.mark.parametrize("form", FORMS)
def test_poses_are_read_however_they_were_pickled(form, tmp_path):
    stored = {name: FORMS[form](value) for name, value in FIELDS.items()}
    stored |= {"name": np.array(["a"]), "none": np.zeros(0), 3: None}
    versions = [pickle.dumps(stored, protocol) for protocol in range(2, 6)]
    for data in (*versions, versions[0].replace(b"numpy._core", b"numpy.core")):
        assert drive_in(tmp_path, data, 0).poses() == pytest.approx(POSES, abs=5e-3)


class Call:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_pickle_can_neither_run_code_nor_claim_memory(tmp_path):
    reconstruct, huge = np.zeros(1).__reduce__()[0], (10**5, 10**5)
    empty = np.ndarray, (0,), b"b"
    values = [
        Call(os.mkdir, (str(tmp_path / "ran"),)),
        Call(np.ndarray, (huge,)),
        Call(reconstruct, (np.ndarray, huge, b"b")),
        Call(reconstruct, empty, (1, huge, np.dtype(object), False, [])),
        Call(reconstruct, empty, (1, (12, 2), np.dtype(object), False, [1.0])),
        [[[0.0] * 1000] * 1000] * 1000,
    ]
    huge_slot, huge_bytes = b"Nr\xff\xff\xff\x0f.", b"\x96\0\0\0\0\1\0\0\0."
    deep_key = b"})" + b"\x85" * (pickles.MAX_TUPLES + 1) + b"Ns."
    files = [pickle.dumps(FIELDS | {"position": value}) for value in values]
    tracemalloc.start()
    try:
        for data in (*files, huge_slot, huge_bytes, deep_key):
            with pytest.raises(RetraceError):
                drive_in(tmp_path, data, 0).poses()
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()
    assert not (tmp_path / "ran").exists()


@given(st.integers(2, 5), st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255))))
def test_a_damaged_pickle_gives_poses_or_a_message(tmp_path_factory, protocol, changes):
    data = bytearray(pickle.dumps(FIELDS, protocol))
    for index, value in changes:
        data[index % len(data)] = value
    with contextlib.suppress(RetraceError):
        drive = drive_in(tmp_path_factory.getbasetemp() / "damaged", bytes(data), 0)
        assert np.isfinite(drive.labels()).all()


# Bags


def write_bag(path, frames_s, odometry, kind="mcap", width=32):
    """`odometry` maps topics to (times_s, poses). A picture's grey level is its number."""
    ros1 = kind == "ros1"
    store = get_typestore(Stores.ROS1_NOETIC if ros1 else Stores.ROS2_HUMBLE)

    def make(name, *fields):
        return store.types[name.replace("/", "/msg/")](*fields)

    def header(time_s):
        stamp = make("builtin_interfaces/Time", *divmod(round(1e9 * (100 + time_s)), 10**9))
        return make("std_msgs/Header", *[0] * ros1, stamp, "")

    def picture(index, time_s):
        jpeg = pictures.to_jpeg(np.full((width // 2, width, 3), index % 256, np.uint8))
        data = np.frombuffer(jpeg, np.uint8)
        return make("sensor_msgs/CompressedImage", header(time_s), "jpeg", data)

    def located(time_s, pose):
        turn = (0, 0, np.sin(pose[2] / 2), np.cos(pose[2] / 2)) if pose[2] < 99 else (0,) * 4
        point, zero = (
            make("geometry_msgs/Point", *pose[:2], 0),
            make("geometry_msgs/Vector3", 0, 0, 0),
        )
        where = make("geometry_msgs/Pose", point, make("geometry_msgs/Quaternion", *turn))
        twist = make("geometry_msgs/Twist", zero, zero)
        return make(
            "nav_msgs/Odometry",
            header(time_s),
            "",
            make("geometry_msgs/PoseWithCovariance", where, np.zeros(36)),
            make("geometry_msgs/TwistWithCovariance", twist, np.zeros(36)),
        )

    topics = {topic: list(map(located, *track)) for topic, track in odometry.items()}
    topics["/image/compressed"] = [picture(*each) for each in enumerate(frames_s)]
    plugin = rosbag2.StoragePlugin.MCAP if kind == "mcap" else rosbag2.StoragePlugin.SQLITE3
    serialize = store.serialize_ros1 if ros1 else store.serialize_cdr
    with (
        rosbag1.Writer(path) if ros1 else rosbag2.Writer(path, version=8, storage_plugin=plugin)
    ) as writer:
        for topic, messages in topics.items():
            connection = writer.add_connection(topic, messages[0].__msgtype__, typestore=store)
            for index, each in enumerate(messages):
                writer.write(connection, 10**12 + index * 10**8, serialize(each, each.__msgtype__))
    return path


TIMES_S = np.arange(51) / 10
ODOMETRY = {"/odom": (TIMES_S, circling(TIMES_S))}


def test_odometry_outlives_bad_messages_and_resets_and_bridges_no_gap(tmp_path, caplog):
    poses = circling(TIMES_S)
    poses[40:] = relative(poses[40], poses[40:])
    poses[5, 2], poses[8, 0] = 100, np.nan
    order = np.r_[0:10, 11, 10, 12:20, 30:51]
    odometry = read_odometry(write_bag(tmp_path / "a", [0], {"/o": (TIMES_S[order], poses[order])}))
    assert "leaving out 2 messages" in caplog.text
    assert "reset or jumps 1 times, first 3.9 s in" in caplog.text
    known_s = np.array([0, 0.5, 1.05, 1.5, 3.0, 5.0])
    assert odometry.poses_at(100 + known_s) == pytest.approx(circling(known_s), abs=0.06)
    assert np.isnan(odometry.poses_at(100 + np.array([-0.1, 2.0, 2.9, 5.1]))).all()


@pytest.mark.parametrize(("kind", "rate_hz"), [("ros1", 4), ("db3", 10), ("mcap", 30)])
def test_a_bag_becomes_pictures_at_4_hz_with_their_own_poses(kind, rate_hz, tmp_path):
    frames_s = np.arange(5 * rate_hz) / rate_hz
    bag = write_bag(tmp_path / "a.bag", frames_s, ODOMETRY, kind, 800 if rate_hz == 4 else 32)
    convert_bags([bag], tmp_path / "recon", hfov_deg=70)
    (drive,) = find_trajectories([tmp_path / "recon"])
    assert (drive.hfov_deg, drive.simulated, drive.skip_last) == (70, False, 0)
    assert drive.picture(0).shape[1] <= 640
    shown_s = frames_s[[drive.picture(i)[0, 0, 0] for i in range(len(drive.poses()))]]
    assert shown_s[:20] == pytest.approx(np.arange(20) / 4, abs=0.051)
    assert drive.poses() == pytest.approx(circling(shown_s), abs=1e-3)
    data = (drive.folder / "traj_data.pkl").read_bytes()
    assert b"_core" not in data  # numpy 1 has no such module.
    assert pickle.loads(data)["position"] == pytest.approx(drive.poses()[:, :2])


def test_a_drive_is_cut_at_gaps_reversing_and_long_standstills(tmp_path):
    go, pause, pivot = [(0.1, 0, 0)] * 15, [(0, 0, 0)] * 4, [(0, 0, 0.2)] * 12
    poses = [START]
    for step in go + pause + pivot + pause * 3 + go + [(-0.05, 0, 0)] * 3 + go * 4:
        poses.append(compose(poses[-1], np.array(step)))
    times_s = np.arange(len(poses)) / 4
    odometry = [np.delete(each, range(100, 105), 0) for each in (times_s, poses)]
    bag = write_bag(tmp_path / "a", np.delete(times_s, 80), {"/odom": odometry})
    convert_bags([bag], tmp_path / "out")
    drives = find_trajectories([tmp_path / "out"])
    assert [len(drive.poses()) for drive in drives] == [32, 16, 19, 19, 17]
    assert not list(check(drives))


def test_bags_are_added_once_and_nothing_is_replaced(tmp_path, cli, refusal):
    (tmp_path / "other").mkdir()
    first = write_bag(tmp_path / "a", TIMES_S, ODOMETRY)
    second = write_bag(tmp_path / "other/a", TIMES_S[5:], ODOMETRY)
    convert = "datasets", "convert", "--out", tmp_path / "out"
    cli(*convert, first)
    before = contents(tmp_path / "out")
    assert cli(*convert, first, second)["trajectories"] == 2
    assert before.items() < contents(tmp_path / "out").items()
    assert cli("datasets", "check", tmp_path / "out")["datasets"][0]["trajectories"] == 2
    assert "a 70 degree lens" in refusal(*convert, first, "--hfov", 70)
    assert "has no dataset.json" in refusal(*convert[:3], tmp_path / "other", first)
    assert "holds real drives" in refusal("datasets", "record", *convert[2:], "--worlds", 1)
    assert "no bag at" in refusal(*convert, tmp_path / "b.bag")


@pytest.mark.parametrize(
    ("frames_s", "odometry", "cause"),
    [
        (TIMES_S, {}, "holds no odometry"),
        (TIMES_S, ODOMETRY | {"/b": ODOMETRY["/odom"]}, "/b (51 poses), /odom (51 poses)"),
        (TIMES_S, {"/o": (TIMES_S % 3, circling(TIMES_S))}, "time goes back by 2.9 s"),
        (TIMES_S, {"/o": (TIMES_S, np.full((51, 3), 100.0))}, "not a unit quaternion"),
        (TIMES_S, {"/o": (TIMES_S, np.zeros((51, 3)))}, "of driving forward"),
        (TIMES_S + 900, ODOMETRY, "one clock"),
        (TIMES_S[::5], ODOMETRY, "2.0 pictures a second"),
        (TIMES_S[:1], {"/o": (TIMES_S[:1], POSES[:1])}, "of driving forward"),
    ],
)
def test_a_bag_that_cannot_teach_is_refused(frames_s, odometry, cause, tmp_path, refusal):
    bag = write_bag(tmp_path / "a", frames_s, odometry)
    assert cause in refusal("datasets", "convert", bag, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


# Simulated drives


def test_recording_resumes_to_the_same_files(tmp_path, cli):
    folders = record_drives(tmp_path, worlds=1, drives_per_world=2)
    whole, drives = contents(tmp_path), find_trajectories([tmp_path])
    assert [(each.hfov_deg, each.simulated) for each in drives] == [(110, True)] * 2
    assert drives[0].picture(0).shape == (126, 224, 3)
    assert not list(check(drives))
    shutil.rmtree(folders[1])
    cli("datasets", "record", "--out", tmp_path, "--worlds", 1, "--drives-per-world", 2)
    assert contents(tmp_path) == whole
