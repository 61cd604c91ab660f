"""A corrector on a real robot, which moves freely and not in the agent's three steps."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array, compose, relative
from retrace.mapping.corrector import Follower, PoseCorrector
from retrace.mapping.egocentric import project
from retrace.mapping.maps import GlobalMap
from retrace.mapping.recipes import SIZES
from retrace.routes.pictures import same_shape
from retrace.sim.actuation import STEP_M, actions_in

LEAST_STEP = 0.8  # In actions: 0.2 m, or 8 degrees. The next frame usually makes up the rest.


def is_step(motion: Array) -> bool:
    return bool(np.abs(actions_in(motion)).sum() + abs(motion[1]) / STEP_M >= LEAST_STEP)


def eyes(corrector: PoseCorrector) -> Callable[[Array], Array]:
    """What makes an egocentric map of a picture from the corrector's camera, at any size."""
    camera, mapper = corrector.camera, None
    size = camera.width_px, camera.height_px
    if corrector.mapper:
        from retrace.mapping.fitting import restored  # Depth needs no torch.
        from retrace.mapping.networks import RgbMapper

        mapper = restored(RgbMapper(SIZES[corrector.networks]), corrector.mapper)

    def see(picture: Array) -> Array:
        if mapper:
            fits, wanted = picture.shape[2:] == (3,) and picture.dtype == np.uint8, "RGB uint8"
        else:
            fits, wanted = picture.ndim == 2 and picture.dtype.kind == "f", "depth as float metres"
        if not (fits and picture.size and same_shape(picture.shape[1::-1], size)):
            raise RetraceError(
                f"the picture is {picture.dtype} of shape {picture.shape}; this corrector takes "
                f"{wanted}, in the proportions {size[0]} wide to {size[1]} high"
            )
        if corrector.lens:
            picture = corrector.lens.undistort(picture if mapper else picture.astype(np.float32))
        if mapper:
            return mapper.see(picture)
        small = cv2.resize(picture.astype(np.float32), size, interpolation=cv2.INTER_NEAREST_EXACT)
        return project(np.nan_to_num(small, posinf=0, neginf=0), camera)

    return see


class Tracker:
    """Give it each picture with the odometry's pose at that moment. It keeps `map` up to date."""

    def __init__(self, corrector: PoseCorrector) -> None:
        self._corrector, self._see = corrector, eyes(corrector)
        self._follower: Follower | None = None
        self._last = np.zeros(3)  # The odometry's pose at the last step.
        self.map = GlobalMap()

    def update(self, odometry_pose: Sequence[float] | Array, picture: Array) -> Array:
        """The corrected (x_m, y_m, yaw_rad), seen from where the first picture was taken."""
        pose = np.array(odometry_pose, float)
        if pose.shape != (3,) or not np.isfinite(pose).all():
            raise RetraceError(f"the odometry's pose is {pose}; give finite (x_m, y_m, yaw_rad)")
        motion = relative(self._last, pose)
        if self._follower and not is_step(motion):
            return compose(self._follower.pose, motion)
        egocentric = self._see(np.asarray(picture))
        if self._follower:
            self._follower.step(motion, actions_in(motion), egocentric)
        else:
            self._follower = self._corrector.follow(egocentric)
        self._last = pose
        self.map.add(egocentric, self._follower.pose)
        return self._follower.pose.copy()
