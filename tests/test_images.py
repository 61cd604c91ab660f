"""Build the CPU and robot Dockerfiles with buildah, on a Debian base made here, and run them."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from drives import save_folder

pytestmark = pytest.mark.images
ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def buildah(program, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    storage = ["--storage-driver", "vfs", "--root", folder / "storage", "--runroot", folder / "run"]

    def run(*arguments):
        return subprocess.check_output(
            [program("buildah"), *storage, *arguments], cwd=ROOT, text=True
        ).strip()

    base = folder / "base"
    subprocess.run(
        [
            program("debootstrap"),
            "--variant=minbase",
            "--include=ca-certificates",
            "bookworm",
            base,
        ],
        check=True,
    )
    # The build trusts what this machine trusts, and finds wheels where its pip does.
    shutil.copy("/etc/ssl/certs/ca-certificates.crt", base / "etc/host.crt")
    container = run("from", "scratch")
    run("add", container, base, "/")
    for name in ("SSL_CERT_FILE", "PIP_CERT"):
        run("config", "--env", f"{name}=/etc/host.crt", container)
    for name in ("PIP_FIND_LINKS", "HF_HUB_DISABLE_XET"):
        if name in os.environ:
            run("config", "--env", f"{name}={os.environ[name]}", container)
    run("commit", container, "base")
    yield run
    shutil.rmtree(folder)


@pytest.mark.parametrize("name", ["jetson", "cpu"])
def test_an_image_builds_and_does_its_job_without_root(name, buildah, drive, tmp_path):
    flags = ["--isolation", "chroot", "--build-arg", "BASE=localhost/base"]
    if name == "jetson":
        flags += ["--build-arg", "ROS=none"]  # It has no packages for Debian.
    if wheels := os.environ.get("PIP_FIND_LINKS"):
        flags += [
            "--volume",
            f"{wheels}:{wheels}:ro",
            "--build-arg",
            "TORCH_INDEX=https://pypi.org/simple",
        ]
    buildah("bud", *flags, "--file", f"deploy/Dockerfile.{name}", "--tag", name, ".")
    container = buildah("from", f"localhost/{name}")
    frames = save_folder(drive.frames[:10], tmp_path / "frames")

    def inside(script):
        options = [
            "--isolation",
            "chroot",
            "--env",
            "HF_HUB_OFFLINE=1",
            "--volume",
            f"{frames}:/frames:ro",
        ]
        return buildah("run", *options, container, "sh", "-ec", script)

    assert inside("id -u") == "10001"
    replayed = inside("retrace teach /frames --out a >&2; retrace replay a /frames --json")
    assert json.loads(replayed)["steps"][5]["state"] == "following"
    serve = "RETRACE_PORT=9400 timeout --preserve-status 8 retrace serve {} 2>&1"
    assert '"stopped"' in inside(serve.format("policy"))
    if name == "jetson":
        assert "torch" not in inside("pip list")
    else:
        assert json.loads(inside("retrace demo --json"))["success"] == 1
        assert (
            json.loads(inside("retrace train smoke --rounds 1 --epochs 1 --out run --json"))[
                "samples"
            ]
            > 0
        )
