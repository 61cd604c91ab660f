"""The robot's two services, behind the same interfaces as the local localiser and navigator."""

import time
from typing import Any

from retrace.geometry import Array
from retrace.navigation.localiser import Fix, Motion
from retrace.navigation.model import VIEW_ASPECT
from retrace.navigation.navigator import Step
from retrace.routes import pictures
from retrace.routes.route import Route
from retrace_rpc import wire
from retrace_rpc.channels import CALL_S, TRANSFER_S, Conversation, chunks, open_channel
from retrace_rpc.settings import Settings
from retrace_rpc.status import translated
from retrace_rpc.v1 import places_pb2, places_pb2_grpc, policy_pb2, policy_pb2_grpc, robot_pb2

TICK_S = 5.0  # Long after its command has expired, a tick is given up for dead.


class PlacesClient:
    def __init__(self, settings: Settings) -> None:
        self.stub = places_pb2_grpc.PlaceServiceStub(
            open_channel(settings, settings.address("places"))
        )

    @translated("places")
    def put(self, name: str, route: Route, *, overwrite: bool = False) -> None:
        requests = (
            places_pb2.PutRouteRequest(name=name, overwrite=overwrite, chunk=chunk)
            for chunk in chunks(route.to_bytes())
        )
        self.stub.PutRoute(requests, timeout=TRANSFER_S)

    @translated("places")
    def get(self, name: str) -> Route:
        responses = self.stub.GetRoute(places_pb2.GetRouteRequest(name=name), timeout=TRANSFER_S)
        return Route.load(b"".join(response.chunk for response in responses))

    @translated("places")
    def names(self) -> list[str]:
        return list(self.stub.ListRoutes(places_pb2.ListRoutesRequest(), timeout=CALL_S).names)

    @translated("places")
    def delete(self, name: str) -> None:
        self.stub.DeleteRoute(places_pb2.DeleteRouteRequest(name=name), timeout=CALL_S)


class RemoteLocaliser:
    def __init__(self, settings: Settings, journey: robot_pb2.Journey) -> None:
        self._places: Conversation[places_pb2.LocaliseRequest, places_pb2.LocaliseResponse]
        self._places = Conversation("places", PlacesClient(settings).stub.Localise)
        ready = self._places.ask(places_pb2.LocaliseRequest(journey=journey), TRANSFER_S).ready
        self.length_m, self.model_id = ready.length_m, ready.model
        self.reverse, self._enough_px = journey.reverse, ready.enough_width_px

    def update(self, rgb: Array, motion: Motion) -> Fix:
        values: dict[str, Any] = motion._asdict() | {
            "moved": wire.pack_poses(motion.moved[None])[0]
        }
        request = places_pb2.LocaliseRequest(tick=places_pb2.Tick(**values))
        if self._enough_px:  # The service would halve it too, after the cost of sending it.
            rgb = pictures.halved(rgb, self._enough_px, int(self._enough_px / VIEW_ASPECT))
        wire.fill_picture(request.tick.picture, rgb)
        return wire.unpack_fix(self._places.ask(request, TICK_S).fix)

    def close(self) -> None:
        self._places.close()


class RemoteNavigator:
    """One run through the policy service, on a route that the place service holds."""

    def __init__(
        self,
        settings: Settings,
        route: str,
        robot: str = "",
        *,
        simulated: bool = False,
        **journey: Any,
    ) -> None:
        """`journey` takes hfov_deg, start_frame, goal_frame, reverse, and a registry model."""
        self._simulated = simulated
        asked = wire.pack(robot_pb2.Journey, {"route": route, **journey}, strict=True)
        stub = policy_pb2_grpc.PolicyServiceStub(open_channel(settings, settings.address("policy")))
        self._policy: Conversation[policy_pb2.DriveRequest, policy_pb2.DriveResponse]
        self._policy = Conversation("policy", stub.Drive)
        start = policy_pb2.Start(journey=asked, robot=robot)
        self.model_id = self._policy.ask(policy_pb2.DriveRequest(start=start), TRANSFER_S).model
        self.expire_time_s = 0.0  # Of the last command, as Unix time.

    def step(self, rgb: Array, time_s: float) -> Step:
        """`time_s` is the capture time: Unix time, or the simulator's own if `simulated`."""
        request = policy_pb2.DriveRequest()
        wire.fill_picture(request.frame.picture, rgb)
        request.frame.capture_time.FromNanoseconds(
            time.time_ns() if self._simulated else int(time_s * 1e9)
        )
        if self._simulated:
            request.frame.simulated_time_s = time_s
        command = self._policy.ask(request, TICK_S).command
        self.expire_time_s = command.expire_time.ToNanoseconds() / 1e9
        return wire.unpack_step(command.decision)

    def close(self) -> None:
        self._policy.close()
