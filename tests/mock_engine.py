"""A Jetson's Docker engine on loopback, after the Engine API 1.43, and an SSH server before it.

Containers hold files and state but run nothing: `on_start` plays the program inside.
"""

import base64
import io
import json
import re
import secrets
import select
import socket
import socketserver
import struct
import tarfile
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qsl, urlsplit

import paramiko

TOKEN = "the-consoles_token"
HOST_FILES = {"/etc/group": b"root:x:0:\nvideo:x:44:nvidia\nrender:x:104:nvidia\ndocker:x:999:\n"}


class Refused(Exception):
    """A status and a message."""


@dataclass
class Container:
    name: str
    config: dict
    image: str
    id: str = field(default_factory=lambda: secrets.token_hex(32))
    files: dict = field(default_factory=dict)
    status: str = "created"
    restarts: int = 0
    probes: list = field(default_factory=list)  # Exit code and output to come; the last repeats.
    log: bytes = b""


class MockEngine(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"tcp://127.0.0.1:{self.server_port}"
        self.info = {
            "Name": "orin",
            "Architecture": "aarch64",
            "KernelVersion": "5.15.148-tegra",
            "Runtimes": {"runc": {"path": "runc"}, "nvidia": {"path": "nvidia-container-runtime"}},
        }
        self.containers, self.tags, self.builds = [], {}, []
        self.volume, self.owners = {}, {}  # Files by their paths in a container.
        self.strays = []  # Members to slip into every archive of a folder.
        self.on_start, self.on_build = self.start_well, lambda: None
        self.provider, self.offline = "TensorrtExecutionProvider", False

    def start_well(self, container):
        self.volume.setdefault("/data/console-token", f"{TOKEN}\n".encode())
        body = json.dumps({"provider": self.provider})
        container.probes = [(7, "curl: (7) Failed to connect"), (0, body)]

    def running(self):
        return [container for container in self.containers if container.status == "running"]

    def find(self, name):
        for container in self.containers:
            if name in (container.name, container.id):
                return container
        raise Refused(404, f"No such container: {name}")

    def answer(self, method, path, query, body):
        """A status, and JSON, bytes, a list of chunks, or nothing."""
        match method, *re.sub(r"^/v1\.43", "", path).strip("/").split("/"):
            case "GET", "version":
                return 200, {"Version": "24.0.7", "ApiVersion": "1.43", "MinAPIVersion": "1.12"}
            case "GET", "info":
                return 200, self.info
            case "POST", "build":
                return 200, [json.dumps(e).encode() + b"\r\n" for e in self._build(query, body)]
            case "POST", "images", "prune":
                return 200, {"ImagesDeleted": None, "SpaceReclaimed": 0}
            case "POST", "containers", "create":
                return 201, self._create(query.get("name", secrets.token_hex(4)), json.loads(body))
            case "DELETE", "containers", name:
                if self.find(name).status == "running" and query["force"] != "True":
                    raise Refused(409, "You cannot remove a running container")
                self.containers.remove(self.find(name))
                return 204, None
            case _, "containers", name, action:
                return self._act(self.find(name), f"{method} {action}", query, body)
        raise Refused(404, "page not found")

    def _build(self, query, body):
        with tarfile.open(fileobj=io.BytesIO(body)) as archive:
            names = archive.getnames()
        if query["dockerfile"] not in names:
            raise Refused(500, f"Cannot locate specified Dockerfile: {query['dockerfile']}")
        self.builds.append({"files": names, "arguments": json.loads(query.get("buildargs", "{}"))})
        yield {"stream": "Step 1/20 : ARG BASE\n"}
        yield {"status": "Downloading", "progressDetail": {"current": 1, "total": 2}, "id": "ab"}
        if (ending := self.on_build()) is not None:
            yield from ending
            return
        self.tags[query["t"]] = image = f"sha256:{secrets.token_hex(32)}"
        yield {"aux": {"ID": image}}
        yield {"stream": f"Successfully tagged {query['t']}:latest\n"}

    def _create(self, name, config):
        if config["Image"] not in self.tags:
            raise Refused(404, f"No such image: {config['Image']}")
        self._refuse_taken(name)
        self.containers.append(container := Container(name, config, self.tags[config["Image"]]))
        for mount in config["HostConfig"].get("Mounts", ()):
            if mount["Type"] == "bind":
                container.files[mount["Target"]] = HOST_FILES[mount["Source"]]
        return {"Id": container.id, "Warnings": []}

    def _refuse_taken(self, name):
        if any(container.name == name for container in self.containers):
            raise Refused(409, f'Conflict. The container name "/{name}" is already in use')

    def _act(self, container, action, query, body):
        match action:
            case "GET json":
                return 200, self._inspect(container)
            case "POST start" if container.status != "running":
                for device in container.config["HostConfig"].get("Devices", ()):
                    if (path := device["PathOnHost"]) != "/dev/video0":
                        raise Refused(500, f'error while adding custom device "{path}"')
                assert not self.running(), "two programs would command the wheels"
                container.status = "running"
                self.on_start(container)
                return 204, None
            case "POST stop" if container.status in ("running", "restarting"):
                container.status = "exited"
                return 204, None
            case "POST start" | "POST stop":
                return 304, None
            case "POST rename":
                self._refuse_taken(query["name"])
                container.name = query["name"]
                return 204, None
            case "GET logs":
                return 200, struct.pack(">BxxxL", 2, len(container.log)) + container.log
            case "PUT archive":
                return 200, self._unpack(container, query["path"], body)
            case "GET archive":
                return 200, [self._pack(self._store(container, query["path"]), query["path"])]
        raise Refused(404, "page not found")

    def _inspect(self, container):
        state = {"Status": container.status}
        state["Running"] = container.status in ("running", "restarting")
        if container.probes and container.config.get("Healthcheck"):
            code, output = container.probes[0]
            container.probes = container.probes[1:] or container.probes
            log = [{"ExitCode": code, "Output": output}]
            state["Health"] = {"Status": "starting" if code else "healthy", "Log": log}
        return {
            "Id": container.id,
            "Image": container.image,
            "State": state,
            "RestartCount": container.restarts,
            "Config": container.config,
        }

    def _store(self, container, path):
        mounts = container.config["HostConfig"].get("Mounts", ())
        volumes = [mount["Target"] for mount in mounts if mount["Type"] == "volume"]
        return self.volume if any(path.startswith(v) for v in volumes) else container.files

    def _unpack(self, container, folder, body):
        if folder not in ("/data", "/home/retrace"):  # The folders that the image has.
            raise Refused(404, f"Could not find the file {folder} in container")
        with tarfile.open(fileobj=io.BytesIO(body)) as archive:
            for member in archive:
                path = PurePosixPath(folder, member.name)
                self.owners[str(path)] = member.uid
                if str(path.parent) != folder:
                    self.owners.setdefault(str(path.parent), 0)
                if member.isfile():
                    self._store(container, folder)[str(path)] = archive.extractfile(member).read()

    def _pack(self, store, path):
        names = [name for name in store if PurePosixPath(name).is_relative_to(path)]
        if not names:
            raise Refused(404, f"Could not find the file {path} in container")
        with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
            for name in names:
                member = tarfile.TarInfo(name[path.rindex("/") + 1 :])
                member.size = len(store[name])
                archive.addfile(member, io.BytesIO(store[name]))
            for member in self.strays if path not in store else ():
                archive.addfile(member)
        return stream.getvalue()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1

    def _serve(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.offline:
            self.close_connection = True
            return
        assert "X-Registry-Config" not in self.headers, "the robot was sent a registry login"
        try:
            query = dict(parse_qsl(url.query))
            status, content = self.server.answer(self.command, url.path, query, body)
        except Refused as refusal:
            status, content = refusal.args[0], {"message": refusal.args[1]}
        self.send_response(status)
        if url.path.endswith("/archive"):
            self.send_header("X-Docker-Container-Path-Stat", base64.b64encode(b"{}").decode())
        if isinstance(content, list):
            self.send_header("Transfer-Encoding", "chunked")
            data = b"".join(b"%x\r\n%s\r\n" % (len(chunk), chunk) for chunk in (*content, b""))
        else:
            data = json.dumps(content).encode() if isinstance(content, dict) else content or b""
            self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *arguments):
        pass


class SshServer(socketserver.ThreadingTCPServer):
    """Lets `nvidia` in, and knows the two `docker` commands that a deploy runs."""

    daemon_threads = True

    def __init__(self, engine):
        super().__init__(("127.0.0.1", 0), _Login)
        self.engine, self.port = engine, self.server_address[1]
        self.key = paramiko.ECDSAKey.generate()
        self.docker_error = ""


class _Login(socketserver.BaseRequestHandler, paramiko.ServerInterface):
    def check_auth_none(self, username):
        return paramiko.AUTH_SUCCESSFUL if username == "nvidia" else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, chanid):
        return paramiko.OPEN_SUCCEEDED

    def check_channel_exec_request(self, channel, command):
        self.command = command
        self.asked.set()
        return command in (b"docker version", b"docker system dial-stdio")

    def handle(self):
        self.asked = threading.Event()
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        hung_up = suppress(OSError, EOFError, paramiko.SSHException)
        with hung_up, paramiko.Transport(self.request) as transport:
            transport.add_server_key(self.server.key)
            transport.start_server(server=self)
            if (channel := transport.accept(10)) and self.asked.wait(10):
                (self._version if b"version" in self.command else self._dial)(channel)
                transport.join(10)

    def _version(self, channel):
        channel.recv(1)  # The end of its input: by then, the client has had our reply.
        channel.sendall_stderr(self.server.docker_error.encode())
        channel.send_exit_status(1 if self.server.docker_error else 0)
        channel.close()

    def _dial(self, channel):
        with channel, socket.create_connection(self.server.engine.server_address) as engine:
            while True:
                for source in select.select([channel, engine], [], [])[0]:
                    if not (data := source.recv(2**16)):
                        return
                    (engine if source is channel else channel).sendall(data)


@contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        yield server
        server.shutdown()
