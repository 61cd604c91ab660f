"""The oracle: pursuit from the true pose."""

import copy
from dataclasses import dataclass

import numpy as np
from scipy.ndimage import gaussian_filter1d

from retrace.geometry import Array, advance, relative
from retrace.navigation.control import WAYPOINT_PERIOD_S, WAYPOINTS
from retrace.navigation.pursuit import SAMPLE_M, Pursuit, Track
from retrace.sim.floor import FloorMap


@dataclass(frozen=True)
class Oracle(Pursuit):
    def waypoints(self, track: Track, poses: Array, progress: Array) -> Array:
        """The label: the next poses from wherever the robot is, in its frame, shape (B, 5, 3)."""
        future = [poses]
        for _ in range(WAYPOINTS):
            twists = self.twists(track, future[-1], progress)
            future.append(advance(future[-1], twists, WAYPOINT_PERIOD_S))
            progress = track.progress(future[-1], progress)
        return relative(poses[:, None], np.stack(future[1:], axis=1))

    def drive(self, track: Track, max_steps: int) -> Array | None:
        """The poses of a whole drive at 4 Hz, or None if it does not reach the end in time."""
        poses, progress = [track.poses[:1]], np.zeros(1, int)
        while len(poses) <= max_steps:
            twists = self.twists(track, poses[-1], progress)
            if progress[0] >= track.end - 3:
                return np.concatenate(poses)
            poses.append(advance(poses[-1], twists, WAYPOINT_PERIOD_S))
            progress = track.progress(poses[-1], progress)
        return None


def widened(track: Track, floor: FloorMap) -> Track:
    """The same track, eased up to 0.1 m away from what it passes closely. The ends stay put.

    A student's errors are largest at corners, where a shortest path has least room for them.
    """
    left = np.column_stack([-np.sin(track.poses[:, 2]), np.cos(track.poses[:, 2])])
    room_left_m, room_right_m = (
        floor.clearance_at(track.poses[:, :2] + side * 0.1 * left) for side in (1, -1)
    )
    need_m = np.clip(0.55 - floor.clearance_at(track.poses), 0, 0.12)
    shift_m = gaussian_filter1d(need_m * (room_left_m - room_right_m) / 0.2, 0.25 / SAMPLE_M)
    samples = np.arange(track.end + 1)
    shift_m *= np.minimum(1, np.minimum(samples, track.end - samples) * SAMPLE_M / 0.6)
    eased = copy.copy(track)
    eased.poses = track.poses + np.column_stack(
        [shift_m[:, None] * left, np.gradient(shift_m, SAMPLE_M)]
    )
    return eased
