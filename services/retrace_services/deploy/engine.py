"""Reaching a robot's Docker engine, and checking that it is a Jetson's."""

import re
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import docker
import requests
import urllib3
from docker.errors import APIError, DockerException, StreamParseError

from retrace.errors import RetraceError, StateError, UnavailableError, describe

FAILURES = (
    DockerException,
    StreamParseError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    BrokenPipeError,  # The SDK writes to an `ssh` that has ended.
)

_PORT = r"(?::(?P<port>\d{1,5}))"
# Neither name can start with a dash, or hold anything that a shell reads.
_SSH = rf"(?:ssh://)?(?:(?P<user>\w[\w.-]*)@)?(?P<host>\w[\w.-]*){_PORT}?"
_LOOPBACK = rf"tcp://(?:127\.0\.0\.1|localhost){_PORT}|unix:///\S+"
_SSH_FIXES = {
    "host key": "check the robot's key, and accept it, by logging in once with `ssh`",
    "docker daemon socket|docker api.*permission|permission.*docker": (
        "run `sudo usermod -aG docker $USER` on the robot"
    ),
    "docker.*not found": "run `sudo apt install docker.io nvidia-container` on the robot",
    "docker daemon|docker api": "run `sudo systemctl enable --now docker` on the robot",
    "permission denied": "log in by key: `ssh-copy-id` installs yours, and `ssh-add` unlocks it",
    "": "check the name, and that the robot is on and on this network",
}
_JETPACK_BY_KERNEL = {"4.9": 4, "5.10": 5, "5.15": 6, "6.8": 7}


class Engine(docker.APIClient):  # type: ignore[misc]
    hostname = "127.0.0.1"  # By which other machines know the robot.

    def _retrieve_server_version(self) -> str:
        self.trust_env = False  # This is the first request, and none is for a web proxy.
        return super()._retrieve_server_version()

    def _set_auth_headers(self, headers: dict[str, str]) -> None:
        """The SDK would send the robot every registry login of this machine."""


@contextmanager
def connect(host: str) -> Iterator[Engine]:
    """Yield the engine at `[user@]host[:port]` or a URL. Its failures become our errors."""
    login = re.fullmatch(_SSH, host, re.ASCII)
    address = login or re.fullmatch(_LOOPBACK, host)
    if not address or not 0 < int(address["port"] or 22) < 2**16:
        raise RetraceError(
            f"{host!r} is no robot's address; write [USER@]HOST[:PORT] to go over SSH, or for an "
            "engine on this machine, unix:///PATH or tcp://127.0.0.1:PORT"
        )
    url, hostname = _log_in(**login.groupdict()) if login else (host, Engine.hostname)
    try:
        with Engine(url, use_ssh_client=True) as engine:
            engine.hostname = hostname
            yield engine
    except FAILURES as error:
        raise UnavailableError(f"{host}: {explain(error)}") from None


def explain(error: Exception) -> str:
    if isinstance(error, APIError):
        return f"Docker refused ({error.explanation}); put that right on the robot, and try again"
    return f"Docker does not answer ({describe(error)}); check the robot and the network"


def check_jetson(info: dict[str, Any], *, any_jetpack: bool) -> None:
    """Judge the engine's description of its machine. Each JetPack has its own kernel series."""
    if info["Architecture"] not in ("aarch64", "arm64"):
        raise StateError(
            f"{info['Name']} is {info['Architecture']}, not arm64; give the Jetson's address"
        )
    kernel = info["KernelVersion"]
    jetpack = _JETPACK_BY_KERNEL.get(".".join(kernel.split(".")[:2])) if "tegra" in kernel else None
    if jetpack != 6 and not any_jetpack:
        found = f"JetPack {jetpack}" if jetpack else "no JetPack that we know"
        raise StateError(
            f"{info['Name']} runs {found} (kernel {kernel}); flash JetPack 6, or name an "
            "Ubuntu 22.04 image that suits it with --base"
        )
    if "nvidia" not in info["Runtimes"]:
        raise StateError(
            f"Docker on {info['Name']} has no nvidia runtime; there, run `sudo apt install "
            "nvidia-container`, `sudo nvidia-ctk runtime configure --runtime=docker` and "
            "`sudo systemctl restart docker`"
        )


def _log_in(user: str | None, host: str, port: str | None) -> tuple[str, str]:
    """Return the engine's URL and the robot's real name, once a login has worked.

    The SDK runs `ssh` for each request, cannot say why one failed, and turns no port into 22.
    """
    target = [*(["-l", user] if user else []), *(["-p", port] if port else []), "--", host]
    strict = ["-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oConnectTimeout=15"]
    _ssh(host, *strict, *target, "docker version")
    config = dict(line.partition(" ")[::2] for line in _ssh(host, "-G", *target).splitlines())
    login = f"{user}@{host}" if user else host
    return f"ssh://{login}:{config.get('port', port or 22)}", config.get("hostname", host)


def _ssh(host: str, *arguments: str) -> str:
    try:
        result = subprocess.run(
            ["ssh", *arguments], input="", capture_output=True, errors="replace", timeout=60
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"{host} does not answer; {_SSH_FIXES['']}") from None
    except OSError as error:
        raise RetraceError(f"cannot run ssh ({describe(error)}); install OpenSSH") from None
    if result.returncode:
        said = " ".join(result.stderr.split())[-300:]
        fix = next(fix for sign, fix in _SSH_FIXES.items() if re.search(sign, said, re.IGNORECASE))
        raise UnavailableError(f"cannot reach Docker on {host} over SSH ({said}); {fix}")
    return result.stdout
