import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import retrace
from drives import Drive
from retrace.workers import use_one_thread
from retrace_cli.main import main

# Tests share the cores, where threads only wait for each other; and sums come out the same only at
# the same thread count. Processes that a test starts inherit this.
os.environ.update(OMP_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")
use_one_thread()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the outside data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def drive():
    return Drive.in_world(900_000)


@pytest.fixture(scope="session")
def elsewhere():
    return Drive.in_world(900_003)


@pytest.fixture(scope="session")
def route(drive):
    return retrace.teach(drive.frames)


@pytest.fixture(scope="session")
def program():
    """Find a program that set-up installs where it can, or skip."""

    def find(*names):
        path = os.pathsep.join([f"{sys.prefix}/bin", f"{sys.prefix}/tools/bin", os.environ["PATH"]])
        found = (shutil.which(name, path=path) for name in names)
        return next(filter(None, found), None) or pytest.skip(f"{names[0]} is not installed")

    return find


@pytest.fixture
def browser(program):
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def cli(capsys):
    """Run a command with --json, and return its object."""

    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        output = capsys.readouterr()
        assert code == 0, output.err
        return json.loads(output.out)

    return run


@pytest.fixture
def refusal(capsys):
    """Run a command that must be refused, and return its message."""

    def run(*arguments):
        code = main(list(map(str, arguments)))
        output = capsys.readouterr()
        assert (code, output.out) == (2, "")
        return output.err.strip().splitlines()[-1]

    return run
