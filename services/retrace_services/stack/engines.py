"""The two things that can keep the processes running."""

import hashlib
import os
import shutil
import subprocess
import sys
import time
import xmlrpc.client
from contextlib import suppress
from pathlib import Path
from typing import Any

from supervisor.xmlrpc import SupervisorTransport

from retrace.errors import RetraceError, UnavailableError
from retrace_rpc.settings import GRAFANA_PORT, PROMETHEUS_PORT, Settings

ROOT = Path(__file__).parents[3]
PATIENCE_S = 180


class Supervisor:
    name = "supervisor"

    def __init__(self, settings: Settings) -> None:
        self._settings, self._home = settings, settings.home

    @property
    def rpc(self) -> Any:
        """Anew each time: a connection that has failed once is of no further use."""
        transport = SupervisorTransport(None, None, f"unix://{self._home / 'supervisor.sock'}")
        return xmlrpc.client.ServerProxy("http://localhost", transport).supervisor

    def running(self) -> bool:
        return bool(self.processes())

    def start(self) -> None:
        if self.running():
            self.rpc.startAllProcesses(False)
            return
        if missing := [name for name in ("redis-server", "prometheus") if not shutil.which(name)]:
            subprocess.run([ROOT / "scripts/system-packages", "--no-daemon", *missing])
            if not all(map(shutil.which, missing)):
                raise RetraceError(f"cannot install {' and '.join(missing)}; do so, and try again")
        config = str(ROOT / "deploy/supervisord.conf")
        command, variables = (
            [sys.executable, "-m", "supervisor.supervisord", "-c", config],
            _environment(self._settings),
        )
        result = subprocess.run(
            command, cwd=self._home, env=variables, capture_output=True, text=True
        )
        if result.returncode:
            raise RetraceError(f"supervisord did not start: {' '.join(result.stderr.split())}")

    def stop(self) -> None:
        if not self.running():
            return
        self.rpc.shutdown()
        deadline_s = time.monotonic() + PATIENCE_S
        while (self._home / "supervisord.pid").exists():  # It goes last, after every child.
            if time.monotonic() > deadline_s:
                raise UnavailableError(f"the services have not stopped; see {self._home / 'logs'}")
            time.sleep(0.1)

    def processes(self) -> list[dict[str, Any]]:
        try:
            return self.rpc.getAllProcessInfo()
        except (OSError, xmlrpc.client.Error):
            return []


class Compose:
    name = "compose"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @staticmethod
    def usable() -> bool:
        """Docker Desktop and rootless engines keep the "host" network apart from the real one."""
        with suppress(OSError, subprocess.SubprocessError):
            checks = (
                ["compose", "version"],
                ["info", "--format", "{{.OperatingSystem}} {{.SecurityOptions}}"],
            )
            for check in checks:
                info = subprocess.check_output(
                    ["docker", *check], stderr=subprocess.DEVNULL, timeout=20
                )
            return b"Docker Desktop" not in info and b"rootless" not in info
        return False

    def running(self) -> bool:
        return bool(self._run("ps", "--quiet", stdout=subprocess.PIPE))

    def start(self) -> None:
        self._run("up", "--build", "--detach")

    def stop(self) -> None:
        self._run("down")

    def processes(self) -> list[dict[str, Any]]:
        return []

    def _run(self, *arguments: str, stdout: int = 2) -> bytes:
        project = f"retrace-{hashlib.sha256(bytes(self._settings.home)).hexdigest()[:6]}"
        profile = "gpu" if self._settings.gpus else "cpu"
        command = ["docker", "compose", "--project-name", project, "--profile", profile, *arguments]
        with suppress(OSError, subprocess.CalledProcessError):
            variables = _environment(self._settings)
            return subprocess.run(
                command, cwd=ROOT, env=variables, stdout=stdout, check=True
            ).stdout
        raise UnavailableError(f"`{' '.join(command)}` failed; check that Docker runs")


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
    return os.environ | {f"RETRACE_{name.upper()}": str(v or "") for name, v in values.items()}
