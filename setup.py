"""Builds the Cython modules in cyext/ into otptorch.native. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile

from Cython.Build import cythonize
from setuptools import Extension, setup


def verbs() -> list[Extension]:
    """Posting and polling are inline functions of verbs.h, so this module needs the real header."""
    compiler = os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc"
    flags = " ".join(os.environ.get(name, "") for name in ("CPPFLAGS", "CFLAGS", "LDFLAGS"))
    probe = b"#include <infiniband/verbs.h>\nvoid *newest = ibv_reg_dmabuf_mr;\nint main(void) { return 0; }"
    with tempfile.TemporaryDirectory() as folder:
        command = f"{compiler} {flags} -x c - -libverbs -o {shlex.quote(folder)}/probe"
        if subprocess.run(command, shell=True, input=probe, capture_output=True).returncode == 0:
            return [Extension("otptorch.native.verbs", ["cyext/verbs.pyx"], libraries=["ibverbs"])]
    print("Building without RDMA: it needs libibverbs-dev (rdma-core 34 or later).", file=sys.stderr)
    return []


def gpu() -> list[Extension]:
    """Both flavours, always: they open the vendor's library at run time, and need none of its headers."""
    names = [f"{flavour}_{part}" for flavour in ("cuda", "hip") for part in ("driver", "collectives")]
    # They only pass calls on, so optimising them would buy nothing but a slower install.
    options = {"libraries": ["dl"], "extra_compile_args": ["-O1", "-g0"]}
    return [Extension(f"otptorch.native.gpu.{name}", [f"cyext/{name}.pyx"], **options) for name in names]


def system() -> list[Extension]:
    return [Extension(f"otptorch.native.{name}", [f"cyext/{name}.pyx"]) for name in ("linux", "main_thread")]


setup(
    ext_modules=cythonize(
        [*system(), *verbs(), *gpu()],
        build_dir="build/cython",
        include_path=["cyext"],
        language_level=3,
    )
)
