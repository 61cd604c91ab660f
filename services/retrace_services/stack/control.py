"""Up, down and status."""

import json
import random
import socket
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode

import redis

from retrace.errors import RetraceError, StateError, UnavailableError
from retrace.navigation.bundle import Bundle
from retrace_rpc import tasks, tls
from retrace_rpc.channels import is_healthy
from retrace_rpc.settings import (
    GRAFANA_PORT,
    METRICS_PORT,
    PORTS,
    PROMETHEUS_PORT,
    REDIS_PORT,
    Settings,
    split_address,
)
from retrace_services.stack.configs import members, shared_settings, write_configs
from retrace_services.stack.engines import PATIENCE_S, ROOT, Compose, Supervisor

ENGINES: dict[str, type[Compose | Supervisor]] = {"compose": Compose, "supervisor": Supervisor}


class Service(NamedTuple):
    name: str
    address: str
    healthy: bool
    pid: int | None


def up(settings: Settings, engine_name: str | None = None) -> None:
    """Start what is not running, and return once all of it is healthy."""
    if not (ROOT / "compose.yaml").exists():
        raise RetraceError("this needs the files of a clone; run `./just up` in one")
    settings.require_tls_for(settings.host)
    if settings.tls_dir:
        tls.read_certificates(settings.tls_dir)
    Bundle(settings.model).encoder_weights()  # Fetch it once, and fail here and not in a log.
    engine = _engine(settings)
    if not engine.running():
        engine = ENGINES[engine_name or ("compose" if Compose.usable() else "supervisor")](settings)
        if taken := _taken_address(settings):  # Or another stack's health would be taken for ours.
            raise StateError(f"{taken} is in use; stop what is there, or set RETRACE_PORT")
        write_configs(settings, engine.name)
    elif settings.stack().get("settings") != shared_settings(settings):
        raise StateError("it is up with other settings; run `./just down` first")
    engine.start()
    deadline_s = time.monotonic() + PATIENCE_S
    while sick := [service.name for service in status(settings) if not service.healthy]:
        gave_up = any(process["statename"] == "FATAL" for process in engine.processes())
        if gave_up or time.monotonic() > deadline_s:
            logs = "`docker logs`" if isinstance(engine, Compose) else settings.home / "logs"
            raise UnavailableError(f"not healthy: {', '.join(sick)}; see {logs}")
        time.sleep(0.3)


def down(settings: Settings) -> None:
    _engine(settings).stop()
    with suppress(FileNotFoundError, NotADirectoryError):
        settings.stack_file.unlink()


@contextmanager
def scratch_stack(**values: Any) -> Iterator[Settings]:
    """A stack of its own, on free ports, that leaves nothing behind. For benchmarks and tests."""
    with tempfile.TemporaryDirectory(prefix="retrace-") as home:
        ports = random.sample(range(10_000, 32_000, 400), 20)
        choices = (Settings(home=Path(home), port=port, **values) for port in ports)
        settings = next(choice for choice in choices if not _taken_address(choice))
        try:
            up(settings, "supervisor")
            yield settings
        finally:
            down(settings)


def status(settings: Settings) -> list[Service]:
    engine = _engine(settings)
    pids = {process["group"]: process["pid"] or None for process in engine.processes()}
    services = []
    for name, slot in members(settings):
        address, pid = settings.address(name, slot), pids.get(name)
        healthy = is_healthy(settings, address)
        if name == "rollout" and name in pids:  # Workers pick their own slots, and sign them.
            pid = int((settings.home / "slots" / str(slot)).read_text()) if healthy else None
        services.append(Service(name, address, healthy, pid))
    services.append(
        Service("redis", settings.address("redis"), _redis_answers(settings), pids.get("redis"))
    )
    pages = {"prometheus": (PROMETHEUS_PORT, "-/ready")}
    if isinstance(engine, Compose):
        pages["grafana"] = GRAFANA_PORT, "api/health"
    for name, (offset, page) in pages.items():
        address = f"127.0.0.1:{settings.port + offset}"
        services.append(
            Service(name, address, _page_answers(f"http://{address}/{page}"), pids.get(name))
        )
    return services


def prometheus_url(settings: Settings) -> str:
    return f"http://127.0.0.1:{settings.port + PROMETHEUS_PORT}"


def dashboards(settings: Settings) -> dict[str, str]:
    """By title: in Grafana if it runs, or else the same panels in Prometheus."""
    links = {}
    for path in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json")):
        dashboard = json.loads(path.read_text())
        query: dict[str, Any] = {}
        for index, panel in enumerate(dashboard["panels"]):
            graph = {"expr": panel["targets"][0]["expr"], "tab": 0, "range_input": "30m"}
            query |= {f"g{index}.{key}": value for key, value in graph.items()}
        links[dashboard["title"]] = (
            f"http://127.0.0.1:{settings.port + GRAFANA_PORT}/d/{dashboard['uid']}"
            if isinstance(_engine(settings), Compose)
            else f"{prometheus_url(settings)}/graph?{urlencode(query)}"
        )
    return links


def _engine(settings: Settings) -> Compose | Supervisor:
    return ENGINES[settings.stack().get("engine", "supervisor")](settings)


def _taken_address(settings: Settings) -> str | None:
    own = [PORTS[name] + slot for name, slot in members(settings)]
    offsets = (
        *own,
        *(offset + METRICS_PORT for offset in own),
        REDIS_PORT,
        PROMETHEUS_PORT,
        GRAFANA_PORT,
    )
    for address in map(settings.local_address, offsets):
        with suppress(OSError), socket.create_connection(split_address(address), 1):
            return address
    return None


def _redis_answers(settings: Settings) -> bool:
    with suppress(redis.RedisError), tasks.connect(settings) as client:
        return bool(client.ping())
    return False


def _page_answers(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(url, timeout=2):
        return True
    return False
