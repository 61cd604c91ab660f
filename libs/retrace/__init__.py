"""Retrace: show a robot a route once, and it drives it again by camera alone."""

from retrace.errors import RetraceError
from retrace.navigation.control import RobotProfile
from retrace.navigation.model import Model
from retrace.navigation.navigator import Navigator, State, Step
from retrace.navigation.replay import replay
from retrace.routes.route import Route, teach

__all__ = [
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
