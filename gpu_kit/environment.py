"""Installing otptorch beside the host's torch, without changing anything of the host's."""

import os
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

from gpu_kit.processes import Shell


def variables(work: Path) -> dict[str, str]:
    """The environment of every command that the kit runs."""
    env = {"NCCL_DEBUG": "WARN", **os.environ}
    # The host's packages are reached after the kit's own, so none may get in first by this way.
    env["PYTHONPATH"] = str(work / "project")
    env["PYTHONUNBUFFERED"] = "1"
    env["PYTHONFAULTHANDLER"] = "1"
    # Python would otherwise write bytecode into the image, or compile torch anew in every process.
    env["PYTHONPYCACHEPREFIX"] = str(work / "bytecode")
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    env["CUDA_CACHE_PATH"] = str(work / "cuda-cache")
    # The image may have plugins for another version of pytest, and settings that send pip elsewhere.
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    env = {name: value for name, value in env.items() if not name.startswith("PIP_")}
    env["PIP_CONFIG_FILE"] = os.devnull
    return env


def create(kit: Path, work: Path) -> Path:
    """Copies the project to `work`, and returns the Python of an empty environment that sees the host's."""
    shutil.copytree(kit / "project", work / "project")
    folder = work / "venv"
    venv.create(folder, symlinks=True)

    # `system_site_packages` would show only the base interpreter's packages, and torch is often in a
    # virtual environment itself. So we list the very folders that this Python imports from.
    ours = {kit, kit / "project"}
    folders = [entry for entry in sys.path if Path(entry).is_dir() and Path(entry) not in ours]
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "host.pth").write_text("\n".join(folders))
    return folder / "bin" / "python"


def install(shell: Shell, python: Path, wheels: Path, deadline: float) -> None:
    """Installs the wheels with the pip that is among them, and then builds otptorch's native modules."""
    [pip] = wheels.glob("pip-*.whl")
    options = ["--no-index", "--no-deps", "--no-compile", "--no-cache-dir", "--disable-pip-version-check"]
    options += ["--ignore-installed", "--root-user-action=ignore"]
    command = [python, pip / "pip", "install", *options]
    shell.run("install-wheels", [*command, *sorted(wheels.glob("*.whl"))], deadline)
    shell.run("install-otptorch", [*command, "--verbose", "--no-build-isolation", "--editable=."], deadline)
