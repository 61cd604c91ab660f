import time
from pathlib import Path


def eventually(condition, seconds=120):
    deadline_s = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "it never came true"
        time.sleep(0.05)
    return value


def processes_of(home):
    """Every process of the stack in this home, found by its environment."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            variables = (process / "environ").read_bytes()
            if f"RETRACE_HOME={home}\0".encode() in variables and b"RETRACE_PYTHON=" in variables:
                found.append(int(process.name))
        except OSError:
            continue
    return found


def listening_hosts(pids):
    """The addresses on which these processes accept TCP, in the kernel's hexadecimal."""
    sockets = set()
    for descriptor in (fd for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*")):
        try:
            sockets.add(str(descriptor.readlink()))
        except OSError:
            continue
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = [line.split() for table in tables for line in table]
    return {
        row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets
    }


LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F", "00000000000000000000000001000000"}
