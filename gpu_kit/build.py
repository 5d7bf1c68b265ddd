"""Makes the kit's folder: run.py, kit.json, a copy of the project, and wheels."""

import argparse
import email
import json
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MEBIBYTE = 1 << 20
SIZE_LIMIT = 40 * MEBIBYTE
DOWNLOAD_SECONDS = 900

FOLDERS = ["otptorch", "cyext", "examples", "tests", "benchmarks", "gpu_kit"]
FILES = ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md"]
# The kit must test the host's own copies of these, so it never brings them.
ON_THE_HOST = {"torch", "numpy", "cython"}
# Only `otptorch report` draws charts, and matplotlib with its dependencies would not fit.
LEFT_OUT = {"matplotlib"}
# pip would fetch all that these depend on, which includes torch and its gigabytes of CUDA libraries.
DEPEND_ON_TORCH = {"torchft"}
TEST_TOOLS = {"pytest", "pytest-timeout", "pytest-trio"}
# torch's own wheels need glibc 2.28, so every host has at least that.
PLATFORMS = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]


def name_of(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower()


def requirements() -> list[str]:
    """What it takes to build otptorch, to run it, and to run its GPU tests."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    project = settings["project"]
    tools = [each for each in project["optional-dependencies"]["dev"] if name_of(each) in TEST_TOOLS]
    return ["pip", *settings["build-system"]["requires"], *project["dependencies"], *tools]


def requirements_of(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        [metadata] = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
        return email.message_from_bytes(archive.read(metadata)).get_all("Requires-Dist", [])


def download(wheels: Path, python: str, machine: str) -> None:
    """Fetches even common packages, such as pip, since an image's copy may be missing or old."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check"]
    pip += ["--dest", str(wheels), "--only-binary=:all:", "--implementation=cp", f"--python-version={python}"]
    pip += [f"--platform={platform}_{machine}" for platform in PLATFORMS]

    wanted = requirements()
    alone = [each for each in wanted if name_of(each) in DEPEND_ON_TORCH]
    subprocess.run([*pip, "--no-deps", *alone], check=True, timeout=DOWNLOAD_SECONDS)
    for wheel in wheels.iterdir():
        wanted += requirements_of(wheel)
    rest = [each for each in wanted if name_of(each) not in ON_THE_HOST | LEFT_OUT | DEPEND_ON_TORCH]
    subprocess.run([*pip, *rest], check=True, timeout=DOWNLOAD_SECONDS)

    # These may have come along as dependencies of the others.
    for name in ON_THE_HOST:
        for wheel in wheels.glob(f"{name}-*.whl"):
            wheel.unlink()


def copy_project(target: Path) -> None:
    """Leaves out what was compiled here: the host builds the native modules for its own Python."""
    compiled = shutil.ignore_patterns("__pycache__", "*.so")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, target / name, ignore=compiled)
    for name in FILES:
        shutil.copy(ROOT / name, target)


def revision() -> str:
    if not (ROOT / ".git").exists():
        return "not from a git checkout"
    describe = ["git", "describe", "--always", "--dirty"]
    return subprocess.check_output(describe, cwd=ROOT, text=True, timeout=60).strip()


def check_size(kit: Path) -> int:
    """Returns the kit's size in bytes, or exits if that is not under the limit."""
    sizes = {path: path.stat().st_size for path in kit.rglob("*") if path.is_file()}
    total = sum(sizes.values())
    if total >= SIZE_LIMIT:
        largest = sorted(sizes, key=sizes.get, reverse=True)[:3]
        sys.exit(
            f"The kit has {total / MEBIBYTE:.1f} MiB, and must be under {SIZE_LIMIT // MEBIBYTE}. "
            f"Its largest files are {', '.join(path.name for path in largest)}. Leave something out."
        )
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/gpu-kit"))
    parser.add_argument("--python", default="3.12", choices=["3.11", "3.12", "3.13"], help="the host's")
    parser.add_argument("--machine", default="x86_64", choices=["x86_64", "aarch64"], help="the host's")
    options = parser.parse_args()
    folder = options.folder
    if folder.exists() and not (folder / "kit.json").exists():
        parser.error(f"{folder} exists and is not a kit, so it is not replaced. Name another --folder.")

    # The kit takes its name only once it is whole and small enough.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        kit = Path(scratch) / "kit"
        copy_project(kit / "project")
        shutil.copy(ROOT / "gpu_kit" / "run.py", kit)
        manifest = {"revision": revision(), "python": options.python, "machine": options.machine}
        manifest["left_out"] = sorted(LEFT_OUT)
        (kit / "kit.json").write_text(json.dumps(manifest))
        download(kit / "wheels", options.python, options.machine)
        size = check_size(kit)
        if folder.exists():
            shutil.rmtree(folder)
        kit.rename(folder)
    print(f"{folder} has {size / MEBIBYTE:.1f} MiB. Copy it to the host, and run: python3 {folder}/run.py")


if __name__ == "__main__":
    main()
