"""Everything on one machine: under Docker Compose where an engine runs, or else under supervisord.

Both use the host's network and the same files in `home`, so addresses and data are the same.
"""

import json
import os
import random
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import xmlrpc.client
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlencode

import redis
from supervisor.xmlrpc import SupervisorTransport

from retrace.errors import RetraceError, StateError, UnavailableError
from retrace.files import make_folder, write_text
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

ROOT = Path(__file__).parents[2]
START_S = 180
Engine = Literal["compose", "supervisor"]


class Service(NamedTuple):
    name: str
    address: str
    healthy: bool
    pid: int | None


def up(settings: Settings, engine: Engine | None = None) -> None:
    """Start what is not running, and return once all of it is healthy."""
    if not (ROOT / "compose.yaml").exists():
        raise RetraceError("this needs the files of a clone; run `./just up` in one")
    settings.require_tls_for(settings.host)
    if running_engine(settings) is None:
        _refuse_taken_ports(settings)
        engine = engine or ("compose" if _docker_runs() else "supervisor")
        _write_files(settings, engine)
        if engine == "compose":
            _compose(settings, "up", "--build", "--detach")
        else:
            _start_supervisor(settings)
    deadline_s = time.monotonic() + START_S
    while sick := [service.name for service in status(settings) if not service.healthy]:
        if time.monotonic() > deadline_s or _gave_up(settings):
            raise UnavailableError(
                f"not healthy: {', '.join(sick)}; "
                f"see {settings.home / 'logs'}, or `docker compose logs`"
            )
        time.sleep(0.3)


def down(settings: Settings) -> None:
    engine = running_engine(settings)
    if engine == "compose":
        _compose(settings, "down")
    elif engine == "supervisor":
        _supervisor(settings).shutdown()
        deadline_s = time.monotonic() + START_S
        while (settings.home / "supervisord.pid").exists():  # It goes last, after every child.
            if time.monotonic() > deadline_s:
                raise UnavailableError(
                    f"the services have not stopped; see {settings.home / 'logs'}"
                )
            time.sleep(0.1)
    settings.stack_file.unlink(missing_ok=True)


@contextmanager
def scratch_stack(**values: Any) -> Iterator[Settings]:
    """A stack of its own, on free ports, that leaves nothing behind. For benchmarks and tests."""
    with tempfile.TemporaryDirectory(prefix="retrace-") as home:
        while True:
            settings = Settings(
                home=Path(home), port=random.randrange(10_000, 32_000, 400), **values
            )
            with suppress(StateError):
                _refuse_taken_ports(settings)
                break
        try:
            up(settings, "supervisor")
            yield settings
        finally:
            down(settings)


def status(settings: Settings) -> list[Service]:
    processes = _processes(settings)

    def service(name: str, address: str, healthy: bool) -> Service:
        pids = [process["pid"] or None for process in processes if process["group"] == name]
        return Service(name, address, healthy, pids[0] if pids else None)

    services = []
    for name, slot in _members(settings):
        address = settings.address(name, slot)
        found = service(name, address, is_healthy(settings, address))
        if name == "rollout" and found.pid is not None:  # Workers pick their own slots.
            with suppress(OSError, ValueError):
                found = found._replace(pid=int((settings.home / "slots" / str(slot)).read_text()))
        services.append(found)
    return [
        *services,
        service("redis", settings.address("redis"), _redis_answers(settings)),
        service(
            "prometheus",
            prometheus_url(settings).removeprefix("http://"),
            _prometheus_answers(settings),
        ),
    ]


def running_engine(settings: Settings) -> Engine | None:
    if _processes(settings):
        return "supervisor"
    with suppress(FileNotFoundError):
        if json.loads(settings.stack_file.read_text())["engine"] == "compose" and _docker_runs():
            return "compose" if _compose(settings, "ps", "--quiet", capture=True) else None
    return None


def prometheus_url(settings: Settings) -> str:
    return f"http://127.0.0.1:{settings.port + PROMETHEUS_PORT}"


def dashboards(settings: Settings) -> dict[str, str]:
    """By title: in Grafana if it runs, or else the same panels in Prometheus."""
    links, in_grafana = {}, running_engine(settings) == "compose"
    for path in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json")):
        dashboard = json.loads(path.read_text())
        query = {
            f"g{index}.{key}": value
            for index, panel in enumerate(dashboard["panels"])
            for key, value in (
                ("expr", panel["targets"][0]["expr"]),
                ("tab", 0),
                ("range_input", "30m"),
            )
        }
        links[dashboard["title"]] = (
            f"http://127.0.0.1:{settings.port + GRAFANA_PORT}/d/{dashboard['uid']}"
            if in_grafana
            else f"{prometheus_url(settings)}/graph?{urlencode(query)}"
        )
    return links


def _members(settings: Settings) -> list[tuple[str, int]]:
    return [
        (name, slot)
        for name in PORTS
        for slot in range(settings.workers if name == "rollout" else 1)
    ]


def _refuse_taken_ports(settings: Settings) -> None:
    """Or another stack's health would be taken for ours."""
    addresses = [settings.local_address(PORTS[name] + slot) for name, slot in _members(settings)]
    for address in (*addresses, settings.local_address(REDIS_PORT), prometheus_url(settings)[7:]):
        with suppress(OSError), socket.create_connection(split_address(address), 1):
            raise StateError(f"{address} is in use; stop what is there, or set RETRACE_PORT")


def _write_files(settings: Settings, engine: Engine) -> None:
    home = settings.home
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in ("logs", "redis", "prometheus"):
        make_folder(home / name)
    if settings.store and "://" not in settings.store:
        make_folder(Path(settings.store))
    if settings.redis_password or not settings.password_file.exists():
        write_text(
            settings.password_file, settings.redis_password or secrets.token_hex(24), private=True
        )

    port = settings.port + REDIS_PORT
    options = {
        "bind": settings.host,
        "port": port,
        "dir": home / "redis",
        "appendonly": "yes",
        "save": "",
    }
    options["requirepass"] = settings.password_file.read_text().strip()
    scrape: dict[str, Any] = {}
    if folder := settings.tls_dir:
        authority, key, ours = (
            str(folder / n) for n in (tls.AUTHORITY_FILE, tls.KEY_FILE, tls.CERTIFICATE_FILE)
        )
        options |= {"port": 0, "tls-port": port, "tls-auth-clients": "yes"}
        options |= {"tls-ca-cert-file": authority, "tls-key-file": key, "tls-cert-file": ours}
        scrape = {
            "scheme": "https",
            "tls_config": {"ca_file": authority, "key_file": key, "cert_file": ours},
        }
    # Every byte is escaped, so no path or password can break out of its quotes.
    quoted = {
        name: "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(value)))
        for name, value in options.items()
    }
    write_text(
        home / "redis.conf",
        "".join(f'{name} "{value}"\n' for name, value in quoted.items()),
        private=True,
    )

    targets: dict[str, list[str]] = {}
    for name, slot in _members(settings):
        targets.setdefault(name, []).append(
            settings.local_address(PORTS[name] + slot + METRICS_PORT)
        )
    jobs = [
        {"job_name": name, "static_configs": [{"targets": ours}], **scrape}
        for name, ours in targets.items()
    ]
    pace = {"scrape_interval": "2s", "evaluation_interval": "5s"}
    write_text(
        home / "prometheus.yml",
        json.dumps({"global": pace, "rule_files": ["alerts.yml"], "scrape_configs": jobs}),
    )
    write_text(home / "alerts.yml", (ROOT / "deploy/alerts.yml").read_text())

    shared = settings.model_dump(mode="json", exclude={"home", "redis_password"}, exclude_none=True)
    write_text(
        settings.stack_file,
        json.dumps({"engine": engine, "settings": shared}, indent=2),
        private=True,
    )


def _environment(settings: Settings) -> dict[str, str]:
    values = settings.model_dump() | {
        "redis_password": "",  # They read it from its file.
        "python": sys.executable,
        "prometheus_port": settings.port + PROMETHEUS_PORT,
        "grafana_port": settings.port + GRAFANA_PORT,
        "user": f"{os.getuid()}:{os.getgid()}",
        # What Compose has to mount.
        "store_dir": "" if "://" in settings.store else settings.store,
        "model_dir": "" if settings.model == "default" else settings.model,
    }
    return os.environ | {
        f"RETRACE_{name.upper()}": str(value or "") for name, value in values.items()
    }


def _docker_runs() -> bool:
    with suppress(OSError, subprocess.TimeoutExpired):
        checks = (["docker", "compose", "version"], ["docker", "info"])
        return all(
            subprocess.run(check, capture_output=True, timeout=20).returncode == 0
            for check in checks
        )
    return False


def _compose(settings: Settings, *arguments: str, capture: bool = False) -> bytes:
    command = ["docker", "compose", "--profile", "gpu" if settings.gpus else "cpu", *arguments]
    output = subprocess.PIPE if capture else sys.stderr
    result = subprocess.run(command, cwd=ROOT, env=_environment(settings), stdout=output)
    if result.returncode:
        raise RetraceError(f"`{' '.join(command)}` failed; its output is above")
    return result.stdout


def _start_supervisor(settings: Settings) -> None:
    if missing := [
        program for program in ("redis-server", "prometheus") if not shutil.which(program)
    ]:
        raise RetraceError(f"{' and '.join(missing)} must be installed; `./just up` does that")
    command = [
        sys.executable,
        "-m",
        "supervisor.supervisord",
        "-c",
        str(ROOT / "deploy/supervisord.conf"),
    ]
    result = subprocess.run(
        command, cwd=settings.home, env=_environment(settings), capture_output=True, text=True
    )
    if result.returncode:
        raise RetraceError(f"supervisord did not start: {' '.join(result.stderr.split())}")


def _supervisor(settings: Settings) -> Any:
    transport = SupervisorTransport(None, None, f"unix://{settings.home / 'supervisor.sock'}")
    return xmlrpc.client.ServerProxy("http://localhost", transport).supervisor


def _processes(settings: Settings) -> list[dict[str, Any]]:
    try:
        return _supervisor(settings).getAllProcessInfo()
    except (OSError, xmlrpc.client.Error):
        return []


def _gave_up(settings: Settings) -> bool:
    return any(process["statename"] == "FATAL" for process in _processes(settings))


def _redis_answers(settings: Settings) -> bool:
    try:
        with tasks.connect(settings) as client:
            return bool(client.ping())
    except redis.RedisError:
        return False


def _prometheus_answers(settings: Settings) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"{prometheus_url(settings)}/-/ready", timeout=2):
        return True
    return False
