"""A deploy from start to end, and the copy back."""

import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from retrace.errors import ExistsError, NotFoundError, StateError
from retrace.files import make_folder
from retrace.navigation.bundle import Bundle
from retrace.navigation.control import PROFILES, robot_profile
from retrace.robot.config import RobotConfig, metrics_key
from retrace_rpc.settings import join_address
from retrace_services.deploy import container, image, targets, transfer
from retrace_services.deploy.config import DeployConfig
from retrace_services.deploy.container import NEXT
from retrace_services.deploy.engine import FAILURES, Engine, check_jetson, connect
from retrace_services.deploy.transfer import HOME

_RELEASE = "/home/retrace"  # In the container's own files.


class Deployed(NamedTuple):
    console: str
    provider: str
    routes: list[str]
    environment: list[str]  # Names only: a value may be a secret.
    scraped: bool


def deploy(
    host: str,
    robot: RobotConfig,
    config: DeployConfig,
    *,
    home: Path,
    route_paths: Sequence[Path] = (),
    assignments: Sequence[str] = (),
    force: bool = False,
) -> Deployed:
    """Whatever can be refused is refused before the build, and the old version runs through it."""
    variables = config.variables(assignments)
    routes = transfer.read_routes(route_paths)
    inside, release = _release(robot)
    make_folder(home, private=True)
    with connect(host) as engine:
        check_jetson(engine.info(), any_jetpack=bool(config.base))
        if not force and (existing := container.find(engine)):
            _clashes(engine, existing, routes, force=False)
        _say(f"Building the image on {host}. The first build downloads several GB.")
        image.build(engine, config)
        container.settle(engine)
        with container.trial(engine):
            container.create(engine, inside, variables, config.wait_s)
            _say(f"Copying the model ({sum(map(len, release.values())) / 1e6:.0f} MB)")
            transfer.put(engine, NEXT, _RELEASE, release)
            container.stop_current(engine)
            # Again, as someone may have taught a route during the build.
            replaced = _clashes(engine, NEXT, routes, force=force)
            try:
                transfer.put(engine, NEXT, HOME, routes)
                provider = container.start(engine, config.wait_s)
                token = _token(engine)
            except BaseException:
                with suppress(*FAILURES):
                    transfer.put(engine, NEXT, HOME, replaced)
                raise
        with suppress(*FAILURES):  # Only tidying.
            image.prune(engine)
    scraped = robot.listen == "network"
    if scraped:
        targets.add(home, engine.hostname, robot.port, metrics_key(token))
    else:
        targets.remove(home, engine.hostname)
    address = join_address(engine.hostname if scraped else "127.0.0.1", robot.port)
    names = [Path(path).stem for path in routes]
    return Deployed(f"http://{address}/#{token}", provider, names, list(variables), scraped)


def fetch(host: str, out: Path, *, force: bool = False) -> dict[str, list[str]]:
    with connect(host) as engine:
        if not (existing := container.find(engine)):
            raise NotFoundError(f"Retrace is not on {host}; `retrace deploy` puts it there")
        return transfer.copy_back(engine, existing, out, force=force)


def _release(robot: RobotConfig) -> tuple[RobotConfig, dict[str, bytes]]:
    """The settings as the container needs them, and the files that they name."""
    robot_profile(robot.robot)
    with tempfile.TemporaryDirectory() as scratch:
        model = Bundle(robot.model).export(Path(scratch) / "model")
        files = {f"model/{path.name}": path.read_bytes() for path in model.iterdir()}
    paths: dict[str, Any] = {"model": f"{_RELEASE}/model"}
    if robot.robot not in PROFILES:
        files["robot.toml"] = Path(robot.robot).read_bytes()
        paths["robot"] = f"{_RELEASE}/robot.toml"
    return RobotConfig(**(robot.model_dump() | paths)), files


def _clashes(
    engine: Engine, name: str, routes: dict[str, bytes], *, force: bool
) -> dict[str, bytes]:
    """The robot's routes that ours would replace, which only `force` allows."""
    theirs = {path: transfer.read(engine, name, f"{HOME}/{path}") for path in routes}
    clashes = {path: data for path, data in theirs.items() if data and data != routes[path]}
    if clashes and not force:
        raise ExistsError(
            f"the robot has a different {', '.join(clashes)}; rename yours, or save the robot's "
            "with `retrace fetch` and replace it with --force"
        )
    return clashes


def _token(engine: Engine) -> str:
    if not (token := transfer.read(engine, NEXT, f"{HOME}/console-token")):
        raise StateError("another program answers on the console's port; choose another --port")
    return token.decode(errors="replace").strip()


def _say(text: str) -> None:
    print(text, file=sys.stderr)
