"""The files that Redis, Prometheus and the services read from `home`."""

import json
import os
import secrets
from pathlib import Path
from typing import Any

from retrace.files import make_folder, write_text
from retrace_rpc import tls
from retrace_rpc.settings import METRICS_PORT, PORTS, REDIS_PORT, Settings
from retrace_services.deploy.targets import FOLDER as ROBOTS
from retrace_services.stack.engines import ROOT


def members(settings: Settings) -> list[tuple[str, int]]:
    """Each service's name and slot."""
    counts = dict.fromkeys(PORTS, 1) | {"rollout": settings.workers}
    return [(name, slot) for name, count in counts.items() for slot in range(count)]


def shared_settings(settings: Settings) -> dict[str, Any]:
    return settings.model_dump(mode="json", exclude={"home", "redis_password"}, exclude_none=True)


def write_configs(settings: Settings, engine: str) -> None:
    home = settings.home
    make_folder(home, private=True)
    for name in ("logs", "redis", "prometheus", ROBOTS):
        make_folder(home / name)
    if settings.store and "://" not in settings.store:
        make_folder(Path(settings.store))
    if settings.redis_password or not settings.password_file.exists():
        password = settings.redis_password or secrets.token_hex(24)
        write_text(settings.password_file, password, private=True)
    write_text(home / "redis.conf", _redis(settings), private=True)
    write_text(home / "prometheus.yml", json.dumps(_prometheus(settings), indent=2))
    write_text(home / "alerts.yml", (ROOT / "deploy/alerts.yml").read_text())
    stack = {"engine": engine, "settings": shared_settings(settings)}
    write_text(settings.stack_file, json.dumps(stack, indent=2), private=True)


def _redis(settings: Settings) -> str:
    options = {
        "bind": settings.host,
        "port": settings.port + REDIS_PORT,
        "requirepass": settings.password_file.read_text().strip(),
        "dir": settings.home / "redis",
        "appendonly": "yes",
        "save": "",
    }
    if folder := settings.tls_dir:
        options |= {
            "port": 0,
            "tls-port": options["port"],
            "tls-auth-clients": "yes",
            "tls-ca-cert-file": folder / tls.AUTHORITY_FILE,
            "tls-key-file": folder / tls.KEY_FILE,
            "tls-cert-file": folder / tls.CERTIFICATE_FILE,
        }

    def escaped(value: object) -> str:
        """Every byte, so that no path or password can break out of its quotes."""
        return "".join(f"\\x{byte:02x}" for byte in os.fsencode(str(value)))

    return "".join(f'{name} "{escaped(value)}"\n' for name, value in options.items())


def _prometheus(settings: Settings) -> dict[str, Any]:
    secure: dict[str, Any] = {}
    if folder := settings.tls_dir:
        files = {"ca": tls.AUTHORITY_FILE, "key": tls.KEY_FILE, "cert": tls.CERTIFICATE_FILE}
        secure = {
            "scheme": "https",
            "tls_config": {f"{k}_file": str(folder / v) for k, v in files.items()},
        }
    targets: dict[str, list[str]] = {name: [] for name in PORTS}
    for name, slot in members(settings):
        targets[name].append(settings.local_address(PORTS[name] + slot + METRICS_PORT))
    jobs = [
        {"job_name": name, "static_configs": [{"targets": addresses}], **secure}
        for name, addresses in targets.items()
    ]
    robots = {"job_name": "robot", "file_sd_configs": [{"files": [f"{ROBOTS}/*.json"]}]}
    return {
        "global": {"scrape_interval": "2s", "evaluation_interval": "5s"},
        "rule_files": ["alerts.yml"],
        "scrape_configs": [*jobs, robots],
    }
