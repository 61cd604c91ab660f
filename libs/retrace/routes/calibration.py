"""A calibrated lens, and the ideal camera that its pictures are redrawn for."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from retrace.errors import RetraceError
from retrace.geometry import Array
from retrace.routes.pictures import same_shape

FISHEYE_MODELS = ("equidistant", "fisheye")
POLYNOMIAL_MODELS = ("plumb_bob", "rational_polynomial", "")
HFOV_LIMITS_DEG = (10.0, 120.0)  # Wider, a pinhole spends most of its pixels on the edges.
NEGLIGIBLE = 0.005  # A share of the picture's size.
PROBE_POINTS = 33  # Along each side, to try a field of view.


@dataclass(frozen=True)
class Calibration:
    width: int
    height: int
    fx_px: float
    fy_px: float
    cx_px: float
    cy_px: float
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @classmethod
    def of(cls, info: Any, *, rectified: bool = False) -> "Calibration | None":
        """From a ROS 1 or ROS 2 CameraInfo, or None if that camera was never calibrated.

        With `rectified`, for pictures that the driver has already undistorted.
        """
        k, d, p = (
            [float(value) for value in getattr(info, name if hasattr(info, name) else name.upper())]
            for name in "kdp"
        )
        fx, fy, cx, cy = (
            (p[0], p[5], p[2], p[6]) if rectified and p[0] else (k[0], k[4], k[2], k[5])
        )
        width, height = int(info.width), int(info.height)
        # Some drivers fill in an identity matrix for "unknown".
        known = min(fx, fy) > 1 and 0 < cx < width and 0 < cy < height
        if not (known and np.isfinite([fx, fy, *d]).all()):
            return None
        roi = getattr(info, "roi", None)
        if roi is not None and roi.width and roi.height:
            width, height, cx, cy = roi.width, roi.height, cx - roi.x_offset, cy - roi.y_offset
        model = info.distortion_model
        if rectified or not (any(d) or model in FISHEYE_MODELS):
            return cls(width, height, fx, fy, cx, cy)
        fisheye = model in FISHEYE_MODELS
        count = 4 if fisheye else 14
        if model not in FISHEYE_MODELS + POLYNOMIAL_MODELS or any(d[count:]):
            raise RetraceError(
                f"camera_info has the lens model {model!r} with {len(d)} coefficients; use a "
                "rectified topic, or calibrate as plumb_bob, rational_polynomial or equidistant"
            )
        return cls(width, height, fx, fy, cx, cy, tuple((d + [0.0] * count)[:count]), fisheye)

    @functools.cached_property
    def hfov_deg(self) -> float:
        """Across an undistorted picture: the widest that the lens fills to the corners."""
        own_deg = math.degrees(2 * math.atan(self.width / 2 / self.fx_px))
        if self._ideal:
            return own_deg
        low, high = HFOV_LIMITS_DEG[0], HFOV_LIMITS_DEG[1] if self.distortion else own_deg
        while high - low > 0.01:
            middle = (low + high) / 2
            low, high = (middle, high) if self._fills(middle) else (low, middle)
        return low

    def undistort(self, rgb: Array) -> Array:
        """The same size of picture, as a centred pinhole with square pixels would have seen it."""
        height, width = rgb.shape[:2]
        if not same_shape((width, height), (self.width, self.height)):
            raise RetraceError(
                f"the pictures are {width}x{height} but camera_info is for {self.width}x"
                f"{self.height}; calibrate the camera at the size that it runs at"
            )
        if self._ideal:
            return rgb
        whole, fraction = _fixed_point_maps(self, width, height)
        # Blending depths would put points in the air between an edge and what is behind it.
        method = cv2.INTER_NEAREST if rgb.dtype.kind == "f" else cv2.INTER_LINEAR
        return cv2.remap(rgb, whole, fraction, method, borderMode=cv2.BORDER_REPLICATE)

    @property
    def _ideal(self) -> bool:
        faults = (
            self.fx_px / self.fy_px - 1,
            max(abs(self.cx_px - self.width / 2) - 0.5, 0) / self.width,
            max(abs(self.cy_px - self.height / 2) - 0.5, 0) / self.height,
        )
        return not self.distortion and max(map(abs, faults)) < NEGLIGIBLE

    def _fills(self, hfov_deg: float) -> bool:
        x, y = self._sources(hfov_deg, PROBE_POINTS, PROBE_POINTS, to_edges=True)
        inside = x.min() >= 0 and y.min() >= 0 and x.max() <= 1 and y.max() <= 1
        # Beyond where it was fitted, a polynomial folds back into the picture.
        return bool(inside and (np.diff(x, axis=1) > 0).all() and (np.diff(y, axis=0) > 0).all())

    def _sources(
        self, hfov_deg: float, columns: int, rows: int, *, to_edges: bool = False
    ) -> tuple[Array, Array]:
        """Where a grid over the ideal picture lies in the real one, as shares of its sides."""
        span = 2 * math.tan(math.radians(hfov_deg) / 2)
        fx, fy = (columns - to_edges) / span, (rows - to_edges) / span * self.width / self.height
        ideal = np.array([[fx, 0, (columns - 1) / 2], [0, fy, (rows - 1) / 2], [0, 0, 1]])
        real = np.array([[self.fx_px, 0, self.cx_px], [0, self.fy_px, self.cy_px], [0, 0, 1]])
        make = cv2.fisheye.initUndistortRectifyMap if self.fisheye else cv2.initUndistortRectifyMap
        distortion = np.array(self.distortion or [0.0] * 4)
        x, y = make(real, distortion, np.eye(3), ideal, (columns, rows), cv2.CV_32FC1)
        return (x + 0.5) / self.width, (y + 0.5) / self.height


@functools.lru_cache(maxsize=4)
def _fixed_point_maps(lens: Calibration, width: int, height: int) -> tuple[Array, Array]:
    x, y = lens._sources(lens.hfov_deg, width, height)
    return cv2.convertMaps(x * width - 0.5, y * height - 0.5, cv2.CV_16SC2)
