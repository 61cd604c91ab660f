"""The robots that Prometheus scrapes: a file for each, which it notices as it runs."""

import json
from pathlib import Path
from urllib.parse import quote

from retrace.files import make_folder, write_text
from retrace_rpc.settings import join_address

FOLDER = "robots"  # In home.


def add(home: Path, hostname: str, port: int, key: str) -> None:
    make_folder(home, private=True)
    labels = {"robot": hostname, "__param_key": key}
    group = {"targets": [join_address(hostname, port)], "labels": labels}
    write_text(_file(home, hostname), json.dumps([group], indent=2), private=True)


def remove(home: Path, hostname: str) -> None:
    _file(home, hostname).unlink(missing_ok=True)


def _file(home: Path, hostname: str) -> Path:
    return home / FOLDER / f"{quote(hostname, safe='')}.json"
