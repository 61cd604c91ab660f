set positional-arguments

export PATH := justfile_directory() / ".venv/bin:" + env("PATH")

[private]
default:
    @just --list

# Teach and repeat a route in the simulator, and write a report
[no-cd]
demo *args: (install "sim")
    @retrace demo "$@"

# Train a model into runs/RECIPE, or resume it
[no-cd]
train recipe="quick" *args: (install "train")
    @retrace train --out "runs/$1" "$@"

# Run the benchmarks: all, or those named
bench *args: (install "services")
    @retrace bench "$@"

# Start the services, Redis and Prometheus, and wait until they are healthy
[no-cd]
up *args: (install "services")
    @retrace up "$@"

# Stop them, and keep their data
down: (install "services")
    @retrace down

# Build images: cpu, gpu or jetson; further arguments go to the builder
images name="cpu" *args:
    #!/bin/sh
    name=$1; shift
    docker info >/dev/null 2>&1 && builder="docker build" || builder="buildah bud"
    $builder --file "deploy/Dockerfile.$name" --tag "retrace-$name" "$@" .

# Build and start Retrace on a Jetson, over SSH; further arguments go to `retrace deploy`
[no-cd]
deploy host *args: (install "deploy")
    @retrace deploy "$@"

# Write the gRPC stubs again, after a change to protos/
stubs: (install "dev")
    scripts/stubs libs/retrace_rpc/v1

# Lint, types and all tests; arguments go to pytest
test *args: setup
    ruff check .
    ruff format --check .
    buf lint protos
    lint-imports
    mypy
    pytest --numprocesses 2 --dist loadfile "$@"

# The robot's tests on JetPack 6's Python 3.10 and numpy 1.26; PYTHON_310 names that Python
test-jetpack: setup
    [ -d .venv/jetpack ] || ${PYTHON_310:-python3.10} -m venv .venv/jetpack
    .venv/jetpack/bin/pip install --quiet numpy==1.26.4 --editable '.[robot,sim]' hypothesis playwright pytest-xdist
    scripts/ros-wheels .venv/jetpack
    .venv/jetpack/bin/pytest --numprocesses 2 --dist loadfile tests/test_routes.py tests/test_recordings.py \
        tests/test_control.py tests/test_navigator.py tests/test_safety.py tests/test_drives.py \
        tests/test_console.py tests/test_ros.py

# Really build the CPU and robot images with buildah, and run them; needs root, and takes a while
test-images: setup
    scripts/system-packages buildah debootstrap
    pytest -m images

# Only the set-up: .venv with retrace, its extras and the test tools
setup: (install "dev")
    @command -v chromium chromium-browser google-chrome >/dev/null || scripts/system-packages chromium
    @scripts/system-packages --no-daemon redis-server prometheus
    @scripts/system-packages iproute2 openssh-client
    @scripts/ros-wheels .venv
    @# Two tests need these, and skip without them.
    @[ -d .venv/tools ] || ! command -v micromamba >/dev/null || micromamba create --quiet --yes --prefix .venv/tools --channel conda-forge docker-compose seaweedfs >&2

# The stamp holds the files that it was installed from, so a change to them installs again.
[private]
install extra:
    #!/bin/sh
    set -eu
    scripts/venv
    scripts/system-packages libegl1 libgl1 libegl-mesa0 libgl1-mesa-dri
    stamp=.venv/installed-{{ extra }}
    cat pyproject.toml constraints.txt | cmp -s - $stamp && exit
    echo "Installing retrace-nav[{{ extra }}] in .venv" >&2
    .venv/bin/pip install --quiet --constraint constraints.txt --editable '.[{{ extra }}]' >&2
    cat pyproject.toml constraints.txt > $stamp
