#!/bin/bash
# setup.sh VENV: Antiphon with its `ray` and `traces` extras.
set -euo pipefail
root=$(cd "$(dirname "$0")/../../.." && pwd)

uv venv --quiet --allow-existing --python python3 "$1"
uv pip install --quiet --compile-bytecode --python "$1/bin/python" \
  -c "$root/constraints.txt" -e "$root[ray,traces]"
