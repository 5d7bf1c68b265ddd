#!/usr/bin/env bash
# sky-prepare.sh [TOOLS=.vendor/sky]: fetches all that sky-up.sh needs in order to run with no network.
# Needs micromamba. PYTHON is the interpreter for SkyPilot's own environment.
set -euo pipefail
version=0.14.1
tools=$(realpath -m "${1:-$(dirname "$0")/../../.vendor/sky}")
[ ! -e "$tools/prepared-$version" ] || exit 0
mkdir -p "$tools"

"${PYTHON:-python3}" -m venv "$tools/skyvenv"
"$tools/skyvenv/bin/pip" install --quiet "skypilot[slurm]==$version" uv

# On each host of each cluster, SkyPilot installs itself anew, and only into Python 3.10.
[ -x "$tools/py310/bin/python" ] || micromamba create -q -y -p "$tools/py310" -c conda-forge python=3.10 pip
"$tools/py310/bin/python" -m pip wheel --quiet --wheel-dir "$tools/wheels" \
    "skypilot[slurm,remote]==$version" pip setuptools wheel
touch "$tools/prepared-$version"
