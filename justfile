set positional-arguments

export PATH := justfile_directory() / ".venv/bin:" + env("PATH")

[private]
default:
    @just --list

# Teach and repeat a route in the simulator, and write a report
demo *args: (install "sim")
    @retrace demo "$@"

# Train a model into runs/RECIPE, or resume it
train recipe="quick" *args: (install "train")
    @retrace train --out "runs/$1" "$@"

# Time a control tick against the FAINT authors'
bench *args: (install "train")
    @retrace bench "$@"

# Lint, types and all tests; arguments go to pytest
test *args: setup
    ruff check .
    ruff format --check .
    lint-imports
    mypy
    pytest --numprocesses 2 "$@"

# Only the set-up: .venv with retrace, its extras and the test tools
setup: (install "dev")
    @command -v chromium chromium-browser google-chrome >/dev/null || scripts/system-packages chromium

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
