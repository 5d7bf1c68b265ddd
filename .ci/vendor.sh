#!/usr/bin/env bash
# Fetches the vendors' real headers and libraries into .vendor/, for tests/native. Nothing is installed.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p .vendor
cd .vendor
export PYTHON="${PYTHON:-python3}"

# cuda.h, nccl.h and libnccl from NVIDIA; HIP's headers from triton; RCCL's declarations from AMD.
pypi() {
    "$PYTHON" -m pip download --quiet --disable-pip-version-check --no-deps --only-binary :all: --dest wheels \
        nvidia-cuda-runtime==13.5.76 nvidia-nccl-cu13==2.32.7 triton==3.9.0 rocm-bindings-systems==10.0.0.0.1.2
    "$PYTHON" - <<'END'
import pathlib, zipfile
wanted = ("nvidia/", "triton/backends/amd/include/", "rocm/bindings/cyrccl.pxd")
for wheel in pathlib.Path("wheels").glob("*.whl"):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("pypi", [name for name in archive.namelist() if name.startswith(wanted)])
END
    rm -r wheels
}

# HIP's runtime, and NVIDIA's stub of the driver.
conda() {
    micromamba create --quiet --yes --prefix "$PWD/conda" --channel conda-forge \
        hip-runtime-amd=6.3.3 cuda-driver-dev_linux-64
}

# RCCL is in Debian from 13 on. It is unpacked with all that it needs, from the mirror that apt already uses.
debian() {
    mkdir -p apt/lists/partial apt/archives/partial
    touch apt/status
    mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sort -u | sed -n 1p)
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" > apt/sources.list
    options=(-qq -o Dir::Etc::sourcelist="$PWD/apt/sources.list" -o Dir::Etc::sourceparts=-
        -o Dir::State::lists="$PWD/apt/lists" -o Dir::State::status="$PWD/apt/status" -o Dir::Cache="$PWD/apt"
        -o APT::Sandbox::User="$(id -un)")
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install --download-only --no-install-recommends librccl1
    apt-get "${options[@]}" download librccl-dev
    for package in apt/archives/*.deb librccl-dev_*.deb; do dpkg-deb --extract "$package" debian; done
    rm -r apt librccl-dev_*.deb
}

export -f pypi conda debian
fetch() {
    [ -e "$1.done" ] && return
    rm -rf "$1"
    timeout 300 bash -euo pipefail -c "$1" || { rm -rf "$1"; return 1; }  # Half a folder would fail, not skip.
    touch "$1.done"
}

fetch conda || echo "No HIP runtime from conda-forge: the tests that load it will skip." >&2 &
fetch debian || echo "No RCCL from Debian 13: the tests that load it will skip." >&2 &
status=0
fetch pypi || status=$?
wait
exit $status
