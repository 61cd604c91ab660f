"""Which localiser a model needs. Reading a route is slow, so that part can be kept and shared."""

from retrace.navigation.localiser import Localiser, Localising
from retrace.navigation.model import Model
from retrace.navigation.subgoals import Nodes, SubgoalLocaliser
from retrace.navigation.survey import Survey
from retrace.routes.route import Route


def read_route(
    route: Route, model: Model, hfov_deg: float | None = None, *, progress: bool = False
) -> Survey | Nodes:
    if model.manifest.subgoals:
        return Nodes(route, model, progress=progress)
    return Survey(route, model, hfov_deg, progress=progress)


def localiser_on(
    route: Survey | Nodes, start_frame: int | None, goal_frame: int | None, *, reverse: bool
) -> Localising:
    if isinstance(route, Nodes):
        return SubgoalLocaliser(route, start_frame, goal_frame, reverse=reverse)
    return Localiser(route, start_frame, goal_frame, reverse=reverse)
