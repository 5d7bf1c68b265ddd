"""Where the vendors' files are, and how the stand-in is built."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT

CYEXT = ROOT / "cyext"
FLAVOURS = ["cuda", "hip"]
STAND_IN_GPU = "0000:ab:00.0"


def vendor(pattern):
    """A file that .ci/vendor.sh fetches. CI must have those from PyPI, which hold the headers."""
    if found := sorted((ROOT / ".vendor").glob(pattern)):
        return found[0]
    reason = f".vendor/{pattern} is missing. Run .ci/vendor.sh."
    if os.environ.get("CI") == "true" and pattern.startswith("pypi/"):
        pytest.fail(reason)
    pytest.skip(reason)


def compile_c(*words, source=None):
    command = [*os.environ.get("CC", "cc").split(), *map(str, words)]
    return subprocess.run(command, input=source, capture_output=True, text=True, timeout=120)


def build_stand_in(folder):
    """One library with CUDA's names, and HIP's as aliases of them."""
    ours, theirs = (
        re.findall(r"^    \w+ \(\*(\w+)\)", (CYEXT / f"{flavour}_driver_abi.pxd").read_text(), re.MULTILINE)
        for flavour in FLAVOURS
    )
    theirs.remove("hipGetLastError")
    aliases = [f"-Wl,--defsym={hip}={cuda}" for cuda, hip in zip(ours, theirs, strict=True)]
    library = folder / "libstand_in.so"
    source = Path(__file__).with_name("stand_in.c")
    result = compile_c("-shared", "-fPIC", "-pthread", source, *aliases, "-o", library)
    assert result.returncode == 0, result.stderr
    return library


class StandIn:
    def __init__(self, library, folder):
        self.folder = folder
        self.env = {
            "OTPTORCH_GPU": "cuda",
            "OTPTORCH_DRIVER_LIBRARY": str(library),
            "OTPTORCH_COLLECTIVES_LIBRARY": str(library),
            "STAND_IN_DIR": str(folder),
        }

    def turn_on(self, fault):
        (self.folder / fault).touch()

    def turn_off(self, fault):
        (self.folder / fault).unlink()

    def count(self, what):
        """How many ranks have "joined", or "aborted"."""
        return len(list(self.folder.glob(f"*.{what}")))
