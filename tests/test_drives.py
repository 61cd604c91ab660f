import base64
import json
import os
from pathlib import Path

import numpy as np
import pytest
from mcap.reader import make_reader

import retrace
from retrace import Model, RetraceError
from retrace.robot.drives import list_drives
from retrace.robot.run import Run, logged_jpeg
from retrace.routes import pictures


def record(route, frames, folder, ending=("stopped", "it was told to stop"), **options):
    """Log a run over these frames, of which None is a missing one. Returns its steps."""
    run, steps = Run(route, "hall", Model.shared(), **options), []
    run.begin(folder, 10**9)
    for index, rgb in enumerate(frames):
        now_s = 7 + 0.21 * index
        if rgb is None:
            run.miss("no frames come from the camera", now_s)
        else:
            run.see(logged_jpeg(rgb), now_s - 0.013 * (index % 3), now_s)
            steps.append(run.step)
        run.log.sent((run.step.speed_m_s, run.step.yaw_rate_rad_s), now_s)
    if ending:
        run.log.close(*ending)
    return run.log.path, steps


@pytest.fixture
def saved(route, tmp_path):
    route.save(tmp_path / "hall.route")
    return tmp_path / "hall.route"


def test_a_replay_gives_the_very_commands_of_the_run(route, saved, drive, tmp_path, cli):
    frames = [*drive.frames[:9], *[None] * 5, *drive.frames[9:25]]
    log, steps = record(route, frames, tmp_path, robot="generic", hfov_deg=100, goal_frame=60)
    assert retrace.replay(route, log) == steps
    assert any(step.speed_m_s for step in steps)
    assert cli("replay", saved, log)["same_commands"]
    assert not cli("replay", saved, log, "--robot", "drone")["same_commands"]


@pytest.mark.parametrize("stage", ["camera", "localiser", "policy"])
def test_the_report_names_the_stage_that_failed(
    stage, route, saved, drive, elsewhere, tmp_path, cli
):
    ends = {"camera": [None] * 4, "localiser": elsewhere.frames[:4], "policy": []}
    ending = "stopped", "the base reported a bump <b>"
    log, _ = record(route, drive.frames[:8] + ends[stage], tmp_path, ending)
    told = cli("replay", saved, log, "--out", tmp_path / "out")
    assert (told["state"], told["reason"], told["failed_stage"]) == (*ending, stage)
    page = (tmp_path / "out" / "report.html").read_text()
    assert f"The stage that failed: {stage}" in page
    assert "bump &lt;b&gt;" in page


def test_a_log_is_indexed_mcap_in_foxgloves_schemas(route, drive, tmp_path):
    log, steps = record(route, drive.frames[:6], tmp_path)
    with log.open("rb") as file:
        reader = make_reader(file, validate_crcs=True)
        assert reader.get_summary().statistics.message_count == 24
        last = {
            schema.name: json.loads(message.data) for schema, _, message in reader.iter_messages()
        }
    image = last["foxglove.CompressedImage"]
    assert image.keys() == {"timestamp", "frame_id", "data", "format"}
    assert pictures.decode(base64.b64decode(image["data"])).shape == drive.frames[0].shape
    assert last["foxglove.PosesInFrame"]["poses"][4]["position"]["x"] == pytest.approx(
        steps[-1].waypoints[4, 0], abs=1e-4
    )


def test_the_log_of_a_killed_run_replays_up_to_the_cut(route, saved, drive, tmp_path, cli):
    log, steps = record(route, drive.frames[:40], tmp_path, ending=None)
    whole = log.read_bytes()
    log.write_bytes(whole[:-999])
    told = cli("replay", saved, log)
    assert 10 < len(told["steps"]) < len(steps)
    assert (told["state"], told["same_commands"]) == ("interrupted", True)
    assert list_drives(tmp_path)[0][1].state == "interrupted"
    log.write_bytes(whole[:9000] + b"?" + whole[9001:])
    with pytest.raises(RetraceError, match="damaged"):
        retrace.replay(route, log)


def test_a_disk_that_fills_ends_the_log_and_not_the_run(route, drive, tmp_path):
    run = Run(route, "hall", Model.shared())
    run.begin(tmp_path, 10**9)
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), run.log._file.fileno())
    for index, rgb in enumerate(drive.frames[:30]):
        run.see(logged_jpeg(rgb), index / 4, index / 4)
    run.log.close("stopped", "done")
    assert run.step.speed_m_s > 0
    assert list_drives(tmp_path)[0][1].reason == "done"


def test_a_run_that_stands_for_a_minute_gives_up(route, tmp_path):
    run = Run(route, "hall", Model.shared())
    run.begin(tmp_path, 10**9)
    for now_s, ending in ((0, None), (59, None), (61, ("no_camera", "unplugged"))):
        run.miss("unplugged", now_s)
        assert run.ending == ending


def test_a_run_that_was_held_up_for_a_minute_does_not_set_off_again(route, drive, tmp_path):
    run = Run(route, "hall", Model.shared())
    run.begin(tmp_path, 10**9)
    for index, now_s in enumerate((0, 0.25, 0.5, 70)):
        run.see(logged_jpeg(drive.frames[index]), now_s, now_s)
    assert run.ending == ("no_camera", "the program was held up")


@pytest.mark.parametrize("minutes", [5, pytest.param(480, marks=pytest.mark.soak)])
def test_a_long_run_has_flat_memory_and_keeps_to_its_disk_budget(minutes, route, drive, tmp_path):
    """One run at 4 Hz, carried back to the start each time that it nears the goal."""
    jpegs = [logged_jpeg(pictures.at_most(rgb, 160)) for rgb in drive.frames[:-15]]
    budget_bytes = minutes * 400_000
    run, following, resident_mb = Run(route, "hall", Model.shared()), 0, []
    run.begin(tmp_path, budget_bytes)
    for tick in range(240 * minutes):
        run.see(jpegs[tick % len(jpegs)], tick / 4, tick / 4)
        following += run.step.state == "following"
        if tick % 120 == 0:
            resident_mb.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6)
            assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= budget_bytes
    print(f"resident memory from {resident_mb[2]:.0f} to {resident_mb[-1]:.0f} MB")
    assert following > 0.8 * 240 * minutes
    assert np.max(resident_mb[2:]) - resident_mb[2] < 5
    assert list_drives(tmp_path)[0][1].part > 0  # The oldest went.


def test_a_route_of_ten_thousand_keyframes_is_followed(route, drive, elsewhere, monkeypatch):
    other = retrace.teach(elsewhere.frames)
    filler = [other.jpegs[k % len(other)] for k in range(10_000 - len(route))]
    indices = (*range(len(filler)), *(len(filler) + index for index in route.source_indices))
    long = retrace.Route(route.camera, indices[-1] + 1, indices, [*filler, *route.jpegs])
    # The filler repeats, so each of its pictures and matches need be worked out only once.
    model = Model()
    for name in ("encode_views", "match"):
        monkeypatch.setattr(model, name, remembering(getattr(model, name)))
    steps = retrace.replay(long, drive.frames + drive.frames[-1:] * 3, model=model)
    assert steps[40].taught_frame == pytest.approx(len(filler) + 40, abs=2)
    assert steps[-1].state == "arrived"


def remembering(function):
    results = {}

    def remembered(first, *rest):
        key = hash(b"".join(np.asarray(part).tobytes() for part in (first, *rest)))
        return results[key] if key in results else results.setdefault(key, function(first, *rest))

    return remembered
