"""Following a line of poses, given the robot's own: a proportional controller."""

from dataclasses import dataclass

import numpy as np

from retrace.geometry import ARC_M_PER_RAD, Array, arc_along, relative, wrap
from retrace.navigation.control import MODEL_SPEED_M_S

SAMPLE_M = 0.02
_SEARCHED = np.arange(-12, 31)  # Samples about the last progress; a loop must not be cut short.


class Track:
    """Poses at even steps of arc. Progress along a track is an index into them."""

    def __init__(self, poses: Array) -> None:
        self.source_arcs_m = arc_along(poses)
        total_m = self.source_arcs_m[-1]
        arcs_m = np.linspace(0, total_m, round(total_m / SAMPLE_M) + 1)
        columns = poses[:, 0], poses[:, 1], np.unwrap(poses[:, 2])
        self.poses = np.column_stack([np.interp(arcs_m, self.source_arcs_m, c) for c in columns])
        self.end = len(self.poses) - 1

    @classmethod
    def through(cls, corners_m: Array, start_turn_rad: float = 0.0) -> "Track":
        """Straight legs between points, turning on the spot at each."""
        legs_m = np.diff(corners_m, axis=0)
        headings = np.arctan2(legs_m[:, 1], legs_m[:, 0])
        yaws = np.concatenate([[headings[0] - start_turn_rad], np.repeat(headings, 2)])
        return cls(np.column_stack([np.repeat(corners_m, 2, axis=0)[:-1], yaws]))

    def progress(self, poses: Array, before: Array) -> Array:
        """The nearest sample to each pose (B, 3), near its progress of a moment ago (B,)."""
        samples = np.minimum(np.maximum(before[:, None] + _SEARCHED, 0), self.end)
        offsets = self.poses[samples] - poses[:, None]
        # Heading counts for less than in arc: it is there to tell the stages of a turn apart.
        turn_m = 0.5 * ARC_M_PER_RAD * wrap(offsets[..., 2])
        cost = offsets[..., 0] ** 2 + offsets[..., 1] ** 2 + turn_m**2
        return np.asarray(samples[np.arange(len(poses)), cost.argmin(1)])


@dataclass(frozen=True)
class Pursuit:
    """It follows headings as well as positions, so a repeat sees the views that were taught."""

    look_ahead_m: float = 0.28
    heading_ahead_m: float = 0.16  # Turning toward a heading further on would cut corners.
    speed_m_s: float = MODEL_SPEED_M_S
    yaw_rate_rad_s: float = 0.9
    pivots: bool = True  # Or else it rounds every corner.

    def twists(self, track: Track, poses: Array, progress: Array) -> Array:
        """(speed_m_s, yaw_rate_rad_s) for each pose."""
        ahead = np.minimum(progress + round(self.look_ahead_m / SAMPLE_M), track.end)
        x_m, y_m, _ = relative(poses, track.poses[ahead]).T
        arc_m = (ahead - progress) * SAMPLE_M
        travel_m = np.linalg.norm(track.poses[ahead, :2] - track.poses[progress, :2], axis=1)
        # Where the track turns on the spot, so does the robot, and it mends its position after.
        # Steering for the corner's exact point would stall a robot that is a little beside it.
        pivot = self.pivots * np.clip((arc_m - travel_m) / self.look_ahead_m, 0, 1) ** 2
        soon = progress + np.rint((self.heading_ahead_m + 0.15 * pivot) / SAMPLE_M).astype(int)
        yaw = track.poses[np.minimum(soon, track.end), 2] - poses[:, 2]
        # Aim a little past the target, the way that the track heads. Near the end the aim stays
        # as far off, or the robot would swing about as it stops.
        beyond_m = 0.15 + self.look_ahead_m - arc_m + 0.6 * pivot
        bearing = np.arctan2(y_m + beyond_m * np.sin(yaw), x_m + beyond_m * np.cos(yaw))
        facing = np.clip((np.radians(50) - np.abs(bearing)) / np.radians(35), 0, 1)
        speed = (1 - pivot) * facing * np.clip(1.8 * x_m, 0, self.speed_m_s)
        yaw_rate = np.clip(2.4 * bearing, -self.yaw_rate_rad_s, self.yaw_rate_rad_s)
        return np.column_stack([speed, yaw_rate])
