"""The place service: routes by name, the encoder and the filter."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

from grpc import ServicerContext

from retrace.errors import ExistsError, LimitError, NotFoundError, RetraceError
from retrace.files import atomic_path, checked_name
from retrace.navigation.localiser import Motion
from retrace.navigation.locating import localiser_on, read_route
from retrace.navigation.model import Model
from retrace.navigation.navigator import MAX_TICK_S
from retrace.navigation.subgoals import Nodes
from retrace.navigation.survey import Survey
from retrace.routes.route import Route
from retrace_rpc import wire
from retrace_rpc.channels import CHUNK_BYTES
from retrace_rpc.clients.registry import robot_model
from retrace_rpc.server import serving
from retrace_rpc.settings import Settings
from retrace_rpc.v1 import places_pb2 as pb
from retrace_rpc.v1 import places_pb2_grpc

MAX_ROUTE_BYTES = 4 * 2**30
MAX_MOVE_M = 10.0


class PlaceService(places_pb2_grpc.PlaceServiceServicer):
    def __init__(self, settings: Settings) -> None:
        self._settings, self._folder = settings, settings.home / "routes"

    def PutRoute(
        self, requests: Iterator[pb.PutRouteRequest], context: ServicerContext
    ) -> pb.PutRouteResponse:
        first = next(requests, pb.PutRouteRequest())
        if self._path(first.name).exists() and not first.overwrite:
            raise ExistsError(f"the route {first.name} exists; replace it with --force (overwrite)")
        with (
            atomic_path(self._path(first.name), replace=first.overwrite) as scratch,
            scratch.open("w+b") as file,
        ):
            for request in itertools.chain([first], requests):
                file.write(request.chunk)
                if file.tell() > MAX_ROUTE_BYTES:
                    raise LimitError(
                        f"a route has at most {MAX_ROUTE_BYTES >> 30} GB; teach it in parts"
                    )
            return pb.PutRouteResponse(keyframes=len(Route.load(file)))

    def GetRoute(
        self, request: pb.GetRouteRequest, context: ServicerContext
    ) -> Iterator[pb.GetRouteResponse]:
        with self._existing(request.name).open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield pb.GetRouteResponse(chunk=chunk)

    def ListRoutes(
        self, request: pb.ListRoutesRequest, context: ServicerContext
    ) -> pb.ListRoutesResponse:
        return pb.ListRoutesResponse(
            names=sorted(path.stem for path in self._folder.glob("*.route"))
        )

    def DeleteRoute(
        self, request: pb.DeleteRouteRequest, context: ServicerContext
    ) -> pb.DeleteRouteResponse:
        self._existing(request.name).unlink(missing_ok=True)
        return pb.DeleteRouteResponse()

    def Localise(
        self, requests: Iterator[pb.LocaliseRequest], context: ServicerContext
    ) -> Iterator[pb.LocaliseResponse]:
        first = next(requests, pb.LocaliseRequest())
        if not first.HasField("journey"):
            raise RetraceError("the first message must be a journey")
        journey, path = first.journey, self._existing(first.journey.route)
        model = robot_model(self._settings, journey.model)
        survey = _survey(path, path.stat().st_mtime_ns, model, wire.optional(journey, "hfov_deg"))
        localiser = localiser_on(
            survey,
            wire.optional(journey, "start_frame"),
            wire.optional(journey, "goal_frame"),
            reverse=journey.reverse,
        )
        ready = pb.Ready(length_m=localiser.length_m, model=model.id)
        if isinstance(survey, Survey):
            ready.enough_width_px = math.ceil(2 * survey.live_zoom * model.manifest.picture_px[0])
        yield pb.LocaliseResponse(ready=ready)
        for request in requests:
            tick = request.tick
            moved = wire.unpack_poses([tick.moved])[0]
            if not ((abs(moved) <= MAX_MOVE_M).all() and 0 < tick.dt_s <= MAX_TICK_S):
                raise RetraceError(
                    f"a tick needs moved within {MAX_MOVE_M:g} each way, and dt_s to {MAX_TICK_S:g}"
                )
            motion = Motion(moved, tick.dt_s, tick.aside, tick.interrupted)
            fix = localiser.update(wire.unpack_picture(tick.picture), motion)
            yield pb.LocaliseResponse(fix=wire.pack_fix(fix))

    def _path(self, name: str) -> Path:
        return self._folder / f"{checked_name(name, 'route')}.route"

    def _existing(self, name: str) -> Path:
        if not self._path(name).is_file():
            raise NotFoundError(f"there is no route {name!r}; see `retrace routes list`")
        return self._path(name)


@functools.lru_cache(maxsize=1)
def _survey(path: Path, _changed_ns: int, model: Model, hfov_deg: float | None) -> Survey | Nodes:
    """A robot mostly repeats the route that it repeated last."""
    return read_route(Route.load(path), model, hfov_deg)


def serve(settings: Settings) -> None:
    robot_model(settings, "")  # A bad model fails now, and not at the first run.
    register = functools.partial(
        places_pb2_grpc.add_PlaceServiceServicer_to_server, PlaceService(settings)
    )
    with serving(
        settings, settings.listen_port("places"), "retrace.v1.PlaceService", register
    ) as stop:
        stop.wait()
