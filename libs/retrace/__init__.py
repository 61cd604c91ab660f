"""Retrace: show a robot a route once, and it drives it again by camera alone."""

from retrace.errors import RetraceError
from retrace.navigation.control import RobotProfile
from retrace.navigation.model import Model
from retrace.navigation.navigator import Navigator, State, Step
from retrace.robot.driver import Driver
from retrace.robot.replay import replay
from retrace.routes.route import Route, teach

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
