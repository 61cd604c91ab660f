#!/bin/sh
# Makes .venv if needed, and hands over to the real `just`.
set -eu
cd "$(dirname "$0")"
scripts/venv
exec .venv/bin/just "$@"
