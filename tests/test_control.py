import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from retrace import RetraceError, RobotProfile
from retrace.geometry import advance, relative
from retrace.navigation.control import follow, robot_profile
from retrace.navigation.goal import Goal
from retrace.navigation.model import window
from retrace.navigation.trust import Trust


def circle(speed_m_s, yaw_rate_rad_s):
    twist = np.array([speed_m_s, yaw_rate_rad_s])
    return np.stack([advance(np.zeros(3), twist, 0.25 * step) for step in range(1, 6)])


@given(st.floats(0.01, 2), st.floats(-3, 3), st.floats(0.05, 1), st.floats(0.1, 2))
def test_limiting_speed_keeps_curvature(speed, yaw_rate, max_speed, max_yaw_rate):
    robot = RobotProfile(max_speed_m_s=max_speed, max_yaw_rate_rad_s=max_yaw_rate)
    out_speed, out_yaw_rate = follow(circle(speed, yaw_rate), robot)
    assert 0 < out_speed <= max_speed
    assert abs(out_yaw_rate) <= max_yaw_rate
    assert out_yaw_rate / out_speed == pytest.approx(yaw_rate / speed, rel=1e-6, abs=1e-9)


def test_it_turns_on_the_spot_and_never_reverses():
    assert follow(circle(0, -0.5), RobotProfile()) == pytest.approx((0, -0.5))
    assert follow(circle(-0.3, 0.4), RobotProfile()) == pytest.approx((0, 0.4))


def test_waypoints_that_are_not_numbers_stop_the_robot():
    assert follow(np.full((5, 3), np.nan), RobotProfile()) == (0, 0)


def test_bad_robots_are_refused():
    with pytest.raises(RetraceError, match="turtlebot4"):
        robot_profile("turtle")
    with pytest.raises(RetraceError, match="max_speed_m_s"):
        RobotProfile(max_speed_m_s=-1)


def test_a_quarter_circle_to_the_left_ends_ahead_and_left():
    start = np.array([3.0, -2.0, 2.0])
    end = advance(start, np.array([np.pi / 2, np.pi / 2]), 1)
    assert relative(start, end) == pytest.approx((1, 1, np.pi / 2))


def test_a_window_takes_the_nearest_keyframes_and_stops_at_the_ends():
    assert window(np.array([0, 1, 1.2, 3]), 1.0, (-5, 0, 0.15, 1, 9)).tolist() == [0, 1, 2, 2, 3]


@pytest.mark.parametrize(
    ("arcs_m", "dt_s", "reached"),
    [
        ([9, 9.5, 10, 10, 10], 0.25, True),
        ([9, 9.5, 10], 1.0, False),  # One frame, however late.
        ([9, 10, 9.5, 10, 9.5, 10], 0.25, False),  # Not sustained.
        ([10] * 30, 0.25, False),  # No approach.
        ([0, 0.5, 1] + [10] * 30, 0.25, False),  # A jump.
        ([9] + [10.6] * 30, 0.25, False),  # Past it.
    ],
)
def test_arrival_needs_an_approach_and_sustained_evidence(arcs_m, dt_s, reached):
    goal = Goal(10)
    for arc_m in arcs_m:
        goal.observe(10 - arc_m, dt_s)
    assert goal.reached == reached


@pytest.mark.parametrize(("last_seen_m", "reached"), [(2.0, False), (0.3, True)])
def test_a_goal_that_turns_up_during_a_search_counts_only_if_it_was_that_close(
    last_seen_m, reached
):
    goal = Goal(10)
    goal.observe(3, 0.25)
    goal.observe(last_seen_m, 0.25)
    goal.lose_sight()
    for _ in range(20):
        goal.observe(0, 0.25)
    assert goal.reached == reached


@pytest.mark.parametrize(
    ("advances_m", "held"), [([0.8] * 8, True), ([0] * 8, False), ([0, 2.5] + [0] * 6, False)]
)
def test_middling_evidence_earns_trust_only_as_a_sequence_of_places(advances_m, held):
    trust = Trust()
    for advance_m in advances_m:
        trust.add(3.0, advance_m, 0.25, hinted=False)
    assert trust.held == held
