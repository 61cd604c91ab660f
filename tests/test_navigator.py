import cv2
import numpy as np
import pytest

import retrace
from retrace import Navigator, RetraceError
from retrace.geometry import wrap
from retrace.navigation.appearance import SHORTLIST, Appearance
from retrace.navigation.localiser import Fix, Guide, Localiser, Motion
from retrace.navigation.model import Scan
from retrace.navigation.pilot import Pilot
from retrace.navigation.pursuit import Track
from retrace.navigation.survey import Survey
from retrace.sim.oracle import Oracle
from retrace.sim.scene import Camera


def repeat(navigator, drive, pose, camera=None):
    """Drive closed loop. Returns the steps and the last pose."""
    steps, rng = [], np.random.default_rng(0)
    while len(steps) < 600 and (not steps or steps[-1].state not in ("arrived", "lost")):
        steps.append(navigator.step(drive.look(pose, camera), len(steps) / 4))
        twist = np.array([steps[-1].speed_m_s, steps[-1].yaw_rate_rad_s])
        pose, hit = drive.body.move(pose, twist, 0.25, rng)
        assert not hit
    return steps, pose


def share_located(steps, tolerance):
    return np.mean(
        [
            s.taught_frame is not None and abs(s.taught_frame - i) <= tolerance
            for i, s in enumerate(steps)
        ]
    )


@pytest.mark.parametrize(("start", "turn_rad"), [(0, 0.2), (45, -0.2), (30, 3.0)])
def test_it_repeats_from_anywhere_on_the_route(start, turn_rad, route, drive):
    steps, pose = repeat(Navigator(route), drive, drive.poses[start] + (0.05, 0.05, turn_rad))
    assert steps[-1].state == "arrived"
    assert np.linalg.norm(pose[:2] - drive.poses[-1, :2]) < 0.3


def test_a_search_of_many_keyframes_scores_the_best_as_a_full_one_does(route, drive, rng):
    model = retrace.Model.shared()
    taught = model.encode([route.picture(index) for index in range(len(route))])
    tokens = np.concatenate([taught, rng.permuted(taught.repeat(6, axis=0), axis=1), taught[:1]])
    appearance = Appearance(tokens, Survey(route, model).negatives, model.manifest.token_grid)
    every = np.arange(len(tokens))
    assert len(tokens) > 2 * SHORTLIST
    for pose in drive.poses[10::15]:
        (live,) = model.encode([drive.look(pose + np.array([0.05, 0.05, 0.15]))])
        parts = np.array_split(every, 1 + len(every) // SHORTLIST)
        full = np.concatenate([appearance.scores(live, part, 0) for part in parts])
        quick = appearance.scores(live, every, guess := len(every) - 30)
        assert quick.argmax() == full.argmax()
        assert quick[guess] == pytest.approx(full[guess], abs=1e-5)
        assert quick.max() == pytest.approx(full.max(), rel=1e-4)


def test_appearance_makes_less_of_light_and_dark_changing_places(route, drive):
    model = retrace.Model.shared()
    survey, grid = Survey(route, model), model.manifest.token_grid
    others = np.array([k for k in range(len(route)) if k not in survey.negatives])
    negatives = model.encode([255 - route.picture(k) for k in others.tolist()])

    def margin(known):
        appearance = Appearance(survey.tokens, known, grid)
        scores = np.array([appearance.scores(tokens, others, 0) for tokens in negatives])
        return scores.diagonal().mean() / np.median(scores)

    assert margin(survey.negatives) > 1.05 * margin({0: survey.tokens[0]})


@pytest.mark.parametrize(("glimpses", "dwelt"), [(2, 2), (100, 4)])
def test_a_search_dwells_on_a_glimpse_but_not_for_long(glimpses, dwelt, drive):
    class Glimpsing:
        length_m, reverse = 5.0, False
        fixes = iter([Fix(None, 0.0)] * 10 + [Fix(7, 0.3, heading_rad=-0.1)] * glimpses)

        def update(self, rgb, motion):
            return next(self.fixes, Fix(None, 0.0))

    navigator = Navigator(Glimpsing())
    steps = [navigator.step(frame, tick / 4) for tick, frame in enumerate(drive.frames[:60])]
    turns = np.sign([step.yaw_rate_rad_s for step in steps])
    assert turns[5:20].tolist() == [1] * 5 + [-1] * dwelt + [1] * (10 - dwelt)
    assert steps[-1].state == "lost"
    assert not any(step.speed_m_s for step in steps)


def test_a_replay_never_goes_by_its_own_commands_alone(route, drive, monkeypatch):
    asides, update = [], Localiser.update
    monkeypatch.setattr(Pilot, "aside", True)
    monkeypatch.setattr(
        Localiser, "update", lambda me, rgb, m: asides.append(m.aside) or update(me, rgb, m)
    )
    retrace.replay(route, drive.frames[:2])
    Navigator(route).step(drive.frames[0], 0)
    assert asides == [False, False, True]


def test_a_robot_that_moves_far_faster_than_told_goes_by_what_it_sees(route, drive):
    localiser, frames = Localiser(Survey(route, retrace.Model.shared())), drive.frames[:70:2]
    for index, rgb in enumerate(frames):
        aside = index > 12  # It is told to swerve, and the recording drives straight on.
        fix = localiser.update(rgb, Motion(np.array([0.02, 0, 1.0 * (index == 13)]), 0.25, aside))
    assert abs(fix.taught_frame - 68) <= 5


@pytest.mark.parametrize("side", [-1, 1])
def test_what_seems_close_ahead_does_not_make_it_turn_early(side):
    pilot, ranges = Pilot(retrace.RobotProfile(), reverse=False), np.zeros((30, 16), np.float32)
    ranges[:, [7, -1]] = 0.4, 0.6  # Perhaps a wall, just past the corner.
    path = Track.through(np.array([[0, 0], [0.55, 0], [0.55, 2 * side]])).poses[:100:5]
    guide = Guide(path, 0.1, Scan(ranges, np.zeros(30, np.float32), np.radians([110])))
    for _ in range(8):
        pilot.plan(np.zeros((5, 3)), guide, np.zeros(3), 0.25)
    assert pilot._shift_m @ (-1, side) <= 1e-9


def test_it_repeats_with_another_lens_shape_and_robot(route, drive):
    navigator = Navigator(route, hfov_deg=90, robot="generic")
    steps, pose = repeat(navigator, drive, drive.poses[0], Camera(90, width_px=240, height_px=180))
    assert steps[-1].state == "arrived"
    assert np.linalg.norm(pose[:2] - drive.poses[-1, :2]) < 0.3
    assert max(step.speed_m_s for step in steps) == pytest.approx(0.2, abs=0.01)


def test_it_stops_at_a_chosen_frame_and_stays_arrived(route, drive, elsewhere):
    navigator = Navigator(route, goal_frame=50)
    _, pose = repeat(navigator, drive, drive.poses[0])
    assert np.linalg.norm(pose[:2] - drive.poses[50, :2]) < 0.3
    after = navigator.step(elsewhere.frames[0], 1000)
    assert (after.state, after.speed_m_s, after.yaw_rate_rad_s) == ("arrived", 0, 0)


def test_where_the_beginning_and_the_end_look_alike_the_beginning_wins(drive):
    out = drive.poses[:41:8, :2]
    loop = Oracle().drive(Track.through(np.concatenate([out, out[-2::-1], out[1:2]])), 500)
    route = retrace.teach(drive.look(pose) for pose in loop)
    steps, _ = repeat(Navigator(route), drive, loop[-1])
    assert steps[-1].state == "arrived"
    assert len(steps) > 0.7 * len(loop)


def test_in_another_place_it_turns_round_once_and_is_lost(route, elsewhere):
    steps, pose = repeat(Navigator(route), elsewhere, elsewhere.poses[20])
    assert (steps[-1].state, steps[-1].yaw_rate_rad_s) == ("lost", 0)
    assert not any(step.speed_m_s for step in steps)
    assert sum(abs(step.yaw_rate_rad_s) for step in steps) / 4 == pytest.approx(2 * np.pi, abs=0.2)
    assert abs(wrap(pose[2] - elsewhere.poses[20, 2])) < 0.2


def test_carried_off_it_stops_at_once_and_carried_back_it_recovers(route, drive, elsewhere):
    steps = retrace.replay(route, drive.frames[:20] + elsewhere.frames[:60] + drive.frames[60:70])
    assert steps[19].speed_m_s > 0
    assert not any(step.speed_m_s for step in steps[20:80])
    assert steps[79].state == "lost"
    assert (steps[-1].state, steps[-1].taught_frame) == ("following", pytest.approx(69, abs=2))


@pytest.mark.parametrize("level", [0, 128, 255])
def test_a_blank_frame_stops_the_robot_and_holds_the_estimate(level, route, drive):
    blank = np.full_like(drive.frames[0], level)
    *_, before, during, after = retrace.replay(route, [*drive.frames[:30], blank, drive.frames[31]])
    assert (during.speed_m_s, during.yaw_rate_rad_s) == (0, 0)
    assert during.taught_frame == before.taught_frame
    assert (after.state, after.taught_frame) == ("following", pytest.approx(31, abs=2))


def test_grain_on_a_plain_wall_is_no_dead_camera_yet_nothing_to_drive_on(route, drive, rng):
    walls = rng.normal(150, 15, (6, *drive.frames[0].shape)).astype(np.uint8)
    steps = retrace.replay(route, [*drive.frames[:20], *walls])[20:]
    assert {(step.state, step.speed_m_s) for step in steps} == {("searching", 0)}


def test_noise_stops_the_robot(route, drive, rng):
    noise = rng.integers(0, 256, (10, *drive.frames[0].shape), np.uint8)
    assert not any(
        step.speed_m_s for step in retrace.replay(route, [*drive.frames[:20], *noise])[20:]
    )


def test_a_parked_robot_holds_a_steady_estimate(route, drive):
    steps = retrace.replay(route, drive.frames[:31] + [drive.frames[30]] * 60)
    assert all(abs(step.taught_frame - 30) <= 2 for step in steps[30:])


def test_the_last_picture_alone_is_no_arrival(route, drive):
    steps = retrace.replay(route, [drive.frames[-1]] * 30)
    assert not any(step.state == "arrived" or step.speed_m_s for step in steps)


def test_a_route_of_one_keyframe_arrives_only_there(drive, elsewhere):
    route = retrace.teach(drive.frames[20:21])
    assert retrace.replay(route, [drive.frames[20]] * 15)[-1].state == "arrived"
    assert retrace.replay(route, elsewhere.frames[20:35])[-1].state == "searching"


def test_small_fisheye_pictures_of_unknown_lens_localise(drive):
    y, x = np.mgrid[-1:1:72j, -1:1:96j]
    stretch = np.tan(0.9 * np.hypot(x, y)) / np.hypot(x, y) / 2
    maps = [(160 + 160 * axis * stretch).astype(np.float32) for axis in (x, y)]
    wide = Camera(140, width_px=320, height_px=320)
    taught, live = (
        [
            cv2.remap(drive.look(pose + offset, wide), *maps, cv2.INTER_LINEAR)
            for pose in drive.poses[::4]
        ]
        for offset in ((0, 0, 0), (0.08, -0.08, 0.1))
    )
    assert share_located(retrace.replay(retrace.teach(taught), live), 2) >= 0.95


def test_old_frames_command_zero_but_a_clock_may_be_set_back(route, drive):
    navigator, times_s = Navigator(route), (99, 99.25, 99.25, 98, 98.25, 99.5, 0, 0.25)
    steps = [
        navigator.step(rgb, time_s) for rgb, time_s in zip(drive.frames, times_s, strict=False)
    ]
    assert [int(step.speed_m_s > 0) for step in steps[1:]] == [1, 0, 0, 0, 1, 0, 1]


def test_it_arrives_though_frames_keep_going_missing(route, drive):
    navigator = Navigator(route)
    for index, rgb in enumerate(drive.frames[-30:] + [drive.frames[-1]] * 15):
        navigator.step(rgb, index / 4)
        step = navigator.miss()
    assert step.state == "arrived"


def test_a_covered_lens_never_moves_the_robot(route, rng):
    dark = rng.normal(16, 2, (20, 90, 160, 3)).astype(np.uint8)
    assert {step.state for step in retrace.replay(route, dark)} == {"no_camera"}


def test_bad_input_is_refused_and_does_no_harm(route, drive):
    navigator = Navigator(route)
    with pytest.raises(RetraceError, match="time_s"):
        navigator.step(drive.frames[0], float("nan"))
    with pytest.raises(RetraceError, match="uint8"):
        navigator.step(drive.frames[0] / 255, 0)
    with pytest.raises(RetraceError, match="goal_frame"):
        Navigator(route, start_frame=9, goal_frame=3)
    assert navigator.step(drive.frames[0], 0) == Navigator(route).step(drive.frames[0], 0)


@pytest.mark.parametrize(
    ("taught", "live", "least"),
    [
        ("day_left", "day_right", 0.95),
        ("day_right", "night_right", 0.95),
        ("day_left", "night_right", 0.9),
    ],
)
def test_real_photographs_localise_within_two_frames(taught, live, least, shared_data):
    route = retrace.teach(shared_data / "gardens-point" / taught)
    assert len(route) == 200
    assert share_located(retrace.replay(route, shared_data / "gardens-point" / live), 2) >= least
