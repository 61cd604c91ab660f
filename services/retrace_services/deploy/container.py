"""The robot's container, and swapping it for a new one so that a failure leaves the old.

The new one is NEXT until it is healthy. The model and the profile are in the container's own
files and not in the volume, so the old container still has its own.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from docker.errors import NotFound
from docker.types import LogConfig, Mount
from tqdm import tqdm

from retrace.errors import RetraceError, StateError
from retrace.robot.config import RobotConfig
from retrace_services.deploy import transfer
from retrace_services.deploy.engine import FAILURES, Engine, explain
from retrace_services.deploy.image import IMAGE

CURRENT, NEXT = "retrace", "retrace-next"
VOLUME = "retrace-home"
POLL_S = 2.0
_STOP_S = 20
_NS = 10**9


def inspect(engine: Engine, name: str) -> dict[str, Any] | None:
    try:
        return engine.inspect_container(name)
    except NotFound:
        return None


def find(engine: Engine) -> str | None:
    """A container of ours, through which to reach the volume."""
    return next((name for name in (CURRENT, NEXT) if inspect(engine, name)), None)


def settle(engine: Engine) -> None:
    """Clear up after a deploy that lost its connection, and so could not do that itself."""
    if inspect(engine, NEXT):
        if inspect(engine, CURRENT):
            _remove(engine, NEXT)
            engine.start(CURRENT)
        else:
            engine.rename(NEXT, CURRENT)


def create(engine: Engine, robot: RobotConfig, variables: dict[str, str], wait_s: float) -> None:
    camera = {
        "PathOnHost": robot.camera,
        "PathInContainer": robot.camera,
        "CgroupPermissions": "rw",
    }
    health = f"http://127.0.0.1:{robot.port}/healthz"
    engine.create_container(
        IMAGE,
        ["robot", *robot.flags()],
        name=NEXT,
        environment={"NVIDIA_VISIBLE_DEVICES": "all", **variables, "RETRACE_HOME": transfer.HOME},
        stop_timeout=_STOP_S,
        use_config_proxy=False,
        # The engine keeps what this prints, so we need no way of our own to the console's port.
        healthcheck={
            "test": ["CMD", "curl", "--fail", "--silent", "--show-error", "--noproxy", "*", health],
            "interval": 5 * _NS,
            "timeout": 4 * _NS,
            "start_period": int(wait_s + 1) * _NS,
        },
        host_config=engine.create_host_config(
            runtime="nvidia",
            network_mode="host",
            ipc_mode="host",
            init=True,
            devices=[camera] if robot.is_usb else [],
            group_add=_device_groups(engine),
            mounts=[Mount(transfer.HOME, VOLUME)],
            restart_policy={"Name": "unless-stopped"},
            cap_drop=["ALL"],
            security_opt=["no-new-privileges:true"],
            log_config=LogConfig(type="json-file", config={"max-size": "10m", "max-file": "3"}),
        ),
    )


@contextmanager
def trial(engine: Engine) -> Iterator[None]:
    """Make NEXT current if the block ends well. Otherwise remove it, and restart what ran."""
    old = inspect(engine, CURRENT)
    ran = bool(old and old["State"]["Running"])
    try:
        yield
    except BaseException as error:  # Ctrl-C too.
        outcome = _roll_back(engine, restart=ran)
        if isinstance(error, (RetraceError, *FAILURES)):
            cause = error if isinstance(error, RetraceError) else explain(error)
            raise StateError(f"{cause}. {outcome}") from None
        print(outcome, file=sys.stderr)
        raise
    if old:
        engine.remove_container(CURRENT, force=True)
    engine.rename(NEXT, CURRENT)


def stop_current(engine: Engine) -> None:
    with suppress(NotFound):
        try:
            engine.stop(CURRENT, timeout=_STOP_S)
        except KeyboardInterrupt:  # The engine carries on, and ignores a start until it is done.
            engine.stop(CURRENT, timeout=_STOP_S)
            raise


def start(engine: Engine, wait_s: float) -> str:
    """Start NEXT, and once it is healthy, return its ONNX Runtime provider."""
    engine.start(NEXT)
    deadline_s = time.monotonic() + wait_s
    with tqdm(desc="Waiting for health", bar_format="{desc}: {elapsed}") as progress:
        while time.monotonic() < deadline_s:
            details = engine.inspect_container(NEXT)
            if details["RestartCount"] or details["State"]["Status"] != "running":
                raise StateError("the new version stopped as it started; its log, above, says why")
            health = details["State"].get("Health", {})
            if health.get("Status") == "healthy":
                passed = [probe["Output"] for probe in health["Log"] if probe["ExitCode"] == 0]
                with suppress(ValueError, LookupError, TypeError):  # Or another program's answer.
                    return str(json.loads(passed[-1])["provider"])
            time.sleep(POLL_S)
            progress.update()
    raise StateError(
        f"the new version is not healthy after {wait_s:g} s; see its log above, or raise --wait-s"
    )


def _roll_back(engine: Engine, *, restart: bool) -> str:
    log = b""
    try:
        with suppress(*FAILURES):
            log = engine.logs(NEXT, tail=30)
        _remove(engine, NEXT)
        if restart:
            engine.start(CURRENT)
    except FAILURES:
        return (
            "The rollback failed too. Deploy again, or on the robot run "
            f"`docker rm -f {NEXT}; docker start {CURRENT}`"
        )
    finally:  # Last, as the terminal may be gone.
        if log:
            print(f"The new version's log ends:\n{log.decode(errors='replace')}", file=sys.stderr)
    return "The previous version is running" if restart else "Nothing is left running"


def _remove(engine: Engine, name: str) -> None:
    with suppress(NotFound):
        engine.stop(name, timeout=_STOP_S)  # Not killed, so that it stops the wheels.
        engine.remove_container(name)


def _device_groups(engine: Engine) -> list[str]:
    """The robot's own numbers for the groups that may open its cameras and its GPU."""
    mount = Mount("/host-groups", "/etc/group", type="bind", read_only=True)
    config = engine.create_host_config(mounts=[mount])
    reader = engine.create_container(IMAGE, host_config=config)["Id"]  # Never started.
    try:
        text = transfer.read(engine, reader, mount["Target"]) or b""
    finally:
        engine.remove_container(reader)
    rows = (line.split(":") for line in text.decode(errors="replace").splitlines())
    return [row[2] for row in rows if row[0] in ("video", "render")] or ["video"]
