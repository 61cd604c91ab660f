#!/bin/sh
# Makes .venv if needed, and hands over to the real `just`.
set -eu
root=$(cd "$(dirname "$0")" && pwd)
(cd "$root" && scripts/venv)
exec "$root/.venv/bin/just" --justfile "$root/justfile" "$@"
