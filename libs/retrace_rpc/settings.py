"""Where the services are and how they run. The variable RETRACE_NAME sets the field `name`."""

import ipaddress
import json
import os
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from retrace.errors import RetraceError
from retrace.files import Record, absolute, default_home, reading
from retrace.workers import core_count

# Offsets from the base port. Workers take one each from theirs on.
PORTS = {"registry": 1, "trainer": 2, "places": 3, "policy": 4, "rollout": 20}
REDIS_PORT, PROMETHEUS_PORT, GRAFANA_PORT = 10, 11, 12
METRICS_PORT = 200  # On top of a service's own.
MAX_WORKERS = 128


class Settings(Record):
    home: Path = Field(default_factory=default_home)
    host: str = "127.0.0.1"  # Where services listen.
    port: int = Field(default=7600, ge=1024, le=65_000)
    tls_dir: Path | None = None  # From `retrace certs`. Needed off loopback.

    # HOST:PORT of a service on another machine.
    registry: str = ""
    trainer: str = ""
    places: str = ""
    policy: str = ""
    rollout: str = ""
    redis: str = ""
    redis_password: str = Field(default="", repr=False)  # By default, the one that `up` made.

    store: str = ""  # A folder or s3://BUCKET/PREFIX. By default, in home.
    scenes: Path | None = None  # The folder in which workers find scenes by name.
    datasets: Path | None = None  # Compose mounts it.
    model: str = "default"  # What the robot services drive with, unless a run names another.
    workers: int = Field(
        default_factory=lambda: min(core_count(), MAX_WORKERS), ge=1, le=MAX_WORKERS
    )
    gpus: int = Field(default=0, ge=0, le=64)  # Spreads the workers, and trains with DDP.

    @field_validator("home", "tls_dir", "scenes", "datasets")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        """Services do not run in the folder where the user typed it."""
        return path and absolute(path)

    @field_validator("store", "model")
    @classmethod
    def _absolute_if_folder(cls, text: str) -> str:
        is_folder = text not in ("", "default") and "://" not in text
        return str(absolute(text)) if is_folder else text

    @classmethod
    def from_environment(cls) -> "Settings":
        """Variables first, then the settings of the stack that is up, so any shell can reach it."""
        values: dict[str, Any] = {
            name: value
            for name in cls.model_fields
            # A file of variables from Windows ends each value with a carriage return.
            if (value := os.environ.get(f"RETRACE_{name.upper()}", "").strip())
        }
        try:
            given = cls(**values)
        except RetraceError as error:
            raise RetraceError(f"{error}; check the RETRACE_ variable of that name") from None
        with reading(given.stack_file, "stop the services, and delete it"):
            return cls(**(given.stack().get("settings", {}) | values))

    def stack(self) -> dict[str, Any]:
        """The engine and settings of the stack that is up, if one is."""
        return json.loads(self.stack_file.read_text()) if self.stack_file.exists() else {}

    @property
    def store_url(self) -> str:
        return self.store or str(self.home / "store")

    @property
    def password_file(self) -> Path:
        return self.home / "redis-password"

    @property
    def stack_file(self) -> Path:
        return self.home / "stack.json"

    def listen_port(self, service: str, slot: int = 0) -> int:
        return self.port + PORTS[service] + slot

    def address(self, service: str, slot: int = 0) -> str:
        """Where a client finds a service, or Redis."""
        offset = REDIS_PORT if service == "redis" else PORTS[service] + slot
        return getattr(self, service) or self.local_address(offset)

    def local_address(self, offset: int) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        return join_address(host, self.port + offset)

    def require_tls_for(self, host: str) -> None:
        if self.tls_dir is None and not _is_loopback(host):
            raise RetraceError(
                f"{host} is not loopback, so it needs mutual TLS; make certificates with "
                "`retrace certs` and set RETRACE_TLS_DIR"
            )


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal():
        raise RetraceError(f"{address!r} is no address; write it as HOST:PORT")
    return host.strip("[]"), int(port)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
