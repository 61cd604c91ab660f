"""Retrace: show a robot a route once, and it drives it again by camera alone."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from retrace.errors import RetraceError
    from retrace.navigation.control import RobotProfile
    from retrace.navigation.model import Model
    from retrace.navigation.navigator import Navigator, State, Step
    from retrace.robot.driver import Driver
    from retrace.robot.replay import replay
    from retrace.routes.route import Route, teach
else:
    # Each is imported when first used, so that a light module brings no ONNX Runtime or OpenCV.
    _MODULES = {
        "errors": ("RetraceError",),
        "navigation.control": ("RobotProfile",),
        "navigation.model": ("Model",),
        "navigation.navigator": ("Navigator", "State", "Step"),
        "robot.driver": ("Driver",),
        "robot.replay": ("replay",),
        "routes.route": ("Route", "teach"),
    }

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(importlib.import_module(f"retrace.{module}"), name)
        raise AttributeError(f"module 'retrace' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__all__]


__all__ = [
    "Driver",
    "Model",
    "Navigator",
    "RetraceError",
    "RobotProfile",
    "Route",
    "State",
    "Step",
    "replay",
    "teach",
]
