"""The console: one page, and the few calls behind it."""

import asyncio
import base64
import functools
import hmac
import secrets
import socket
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import Any, Protocol

import prometheus_client
import segno
from aiohttp import web
from aiohttp.typedefs import Handler

from retrace.errors import RetraceError, describe
from retrace.files import Record, make_folder, write_text
from retrace.robot.config import RobotConfig, metrics_key
from retrace.robot.driver import Driver
from retrace_services import gauges

PAGES = {"/": "console.html", "/console.js": "console.js"}
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; style-src 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
}
MAX_BODY_BYTES = 4096
LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Wiring(Protocol):
    """What the console asks of whatever connects the driver to a robot."""

    def wait_for_camera(self, seconds: float) -> None: ...

    def warnings(self) -> list[str]: ...


class Order(Record):
    route: str
    reverse: bool = False
    stops: int | None = None  # As last seen, so that a go held up on Wi-Fi cannot overtake a stop.


@contextmanager
def console(config: RobotConfig, driver: Driver, wiring: Wiring) -> Iterator[None]:
    """Serve it from a thread of its own, and say where."""
    opened, token = config.listen == "network", _token(driver)
    server = _Server(driver, wiring, token, opened)
    loop = asyncio.new_event_loop()
    runner = web.AppRunner(server.application(), access_log=None, shutdown_timeout=1)
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()

    def run(work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, loop).result()

    try:
        run(runner.setup())
        try:
            run(web.TCPSite(runner, "0.0.0.0" if opened else "127.0.0.1", config.port).start())
        except OSError as error:
            raise RetraceError(
                f"cannot serve the console on port {config.port} ({describe(error)}); another "
                "retrace may be driving this robot. Stop it, or give --port"
            ) from None
        _announce(config, token, driver)
        yield
    finally:
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def _announce(config: RobotConfig, token: str, driver: Driver) -> None:
    opened = config.listen == "network"
    address = f"http://{_address() if opened else '127.0.0.1'}:{config.port}/"
    if opened and sys.stderr.isatty():  # The token stays out of logs.
        segno.make(address := f"{address}#{token}").terminal(sys.stderr, compact=True)
    elif opened:
        address += f"#TOKEN, with the token in {driver.home / 'console-token'}"
    print(f"The console is at {address}", file=sys.stderr)


class _Server:
    def __init__(self, driver: Driver, wiring: Wiring, token: str, opened: bool) -> None:
        self._driver, self._wiring, self._token, self._opened = driver, wiring, token, opened

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._guard], client_max_size=MAX_BODY_BYTES)
        gets = {"/api/state": self._state, "/healthz": self._health, "/metrics": self._metrics}
        for path, handler in (gets | dict.fromkeys(PAGES, self._page)).items():
            application.router.add_get(path, handler)
        application.router.add_post("/api/{order:go|record|stop}", self._obey)
        return application

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if refusal := self._refusal(request):
            response: web.StreamResponse = web.json_response({"error": refusal}, status=403)
        else:
            try:
                response = await handler(request)
            except RetraceError as error:
                response = web.json_response({"error": str(error)}, status=400)
        response.headers.update(HEADERS)
        return response

    def _refusal(self, request: web.Request) -> str:
        own = f"http://{request.host}"
        # Another site's name can be made to point at loopback, where no token is asked for.
        renamed = (
            not self._opened and request.host.rpartition(":")[0].strip("[]") not in LOOPBACK_NAMES
        )
        if renamed or request.headers.get("Origin", own) != own:
            return "the console answers only its own page"
        if request.path == "/metrics":
            given, wanted = request.query.get("key", ""), metrics_key(self._token)
        elif request.path.startswith("/api/"):
            given, wanted = request.headers.get("Authorization", ""), f"Bearer {self._token}"
        else:
            return ""
        allowed = not self._opened or hmac.compare_digest(
            given.encode(errors="replace"), wanted.encode()
        )
        return "" if allowed else "the token is missing or wrong; scan the QR code again"

    async def _page(self, request: web.Request) -> web.Response:
        name = PAGES[request.path]
        text = resources.files(__package__).joinpath(name).read_text("utf-8")
        return web.Response(
            text=text, content_type="text/javascript" if ".js" in name else "text/html"
        )

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"provider": self._driver.model.provider})

    async def _metrics(self, request: web.Request) -> web.Response:
        status, age_s = self._driver.status, time.monotonic() - self._driver.seen_s
        gauges.observe(status.step if status.active else None, min(age_s, 1e6))
        gauges.SILENCE.set(min(age_s, 1e6) if status.active and status.step else 0)
        return web.Response(body=prometheus_client.generate_latest(), content_type="text/plain")

    async def _state(self, request: web.Request) -> web.Response:
        driver = self._driver
        status, run = driver.status, driver.run
        values: dict[str, Any] = {
            "state": status.state,
            "reason": status.reason,
            "active": status.active,
            "route": status.route,
            "stops": driver.stops,
            "routes": sorted(path.stem for path in (driver.home / "routes").glob("*.route")),
            "warnings": self._wiring.warnings(),
            "live": _base64(driver.jpeg) if time.monotonic() - driver.seen_s < 1 else None,
            "robot": driver.robot.model_dump(),
        }
        if run and (step := status.step):
            values |= {
                "hfov_deg": driver.hfov_deg or run.route.camera.hfov_deg,
                "confidence": step.confidence,
                "waypoints": step.waypoints.round(3).tolist() * status.active,
                "path": step.path.round(3).tolist() * status.active,
            }
            if step.taught_frame is not None:
                values["progress"] = step.taught_frame / max(1, run.route.frames - 1)
                values["keyframe"] = _base64(
                    run.route.jpegs[run.route.keyframe_at(step.taught_frame)]
                )
        return web.json_response(values)

    async def _obey(self, request: web.Request) -> web.Response:
        driver, name = self._driver, request.match_info["order"]
        if name == "stop":
            driver.override("someone pressed stop")  # At once; saving a route can take a while.
            await asyncio.to_thread(driver.stop, "someone pressed stop")
            return web.json_response({})
        try:
            order = Order(**await request.json())
        except (ValueError, TypeError, RecursionError, LookupError):
            raise RetraceError('send JSON such as {"route": "kitchen"}') from None
        self._wiring.wait_for_camera(0)
        if name == "record":
            driver.record(order.route)
        else:
            go = functools.partial(
                driver.go, driver.route_path(order.route), reverse=order.reverse, stops=order.stops
            )
            await asyncio.to_thread(go)
        return web.json_response({})


def _token(driver: Driver) -> str:
    """It is kept, so that a phone stays paired. Deleting the file makes a new one."""
    make_folder(driver.home, private=True)
    path = driver.home / "console-token"
    if not path.exists() or len(path.read_bytes().strip()) < 16:
        write_text(path, secrets.token_urlsafe(24), private=True)
    return path.read_text().strip()


def _address() -> str:
    """This machine's address on its usual network. Connecting a UDP socket sends nothing."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect(("192.0.2.1", 9))
        except OSError:
            return f"{socket.gethostname()}.local"
        return probe.getsockname()[0]


def _base64(jpeg: bytes) -> str:
    return base64.b64encode(jpeg).decode()
