"""Which GPU platform this host has, and where its libraries are. Nothing here imports torch or loads one."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from otptorch.native.gpu.errors import Unavailable

Platform = Literal["cuda", "hip"]
Part = Literal["driver", "collectives"]

PLATFORMS: tuple[Platform, ...] = ("cuda", "hip")
PLATFORM_VARIABLE = "OTPTORCH_GPU"
VISIBILITY_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Under WSL, both platforms have /dev/dxg in place of their own device file.
_DEVICE_FILES: dict[Platform, list[str]] = {
    "cuda": ["/dev/nvidiactl", "/dev/dxg"],
    "hip": ["/dev/kfd", "/dev/dxg"],
}
_SONAMES: dict[tuple[Platform, Part], str] = {
    ("cuda", "driver"): "libcuda.so.1",
    ("cuda", "collectives"): "libnccl.so.2",
    ("hip", "driver"): "libamdhip64.so.7",
    ("hip", "collectives"): "librccl.so.1",
}
# Where wheels keep them, under the folder that holds torch.
_WHEEL_FOLDERS = ("torch/lib", "nvidia/nccl/lib", "_rocm_sdk_*/lib")


def _torch_folder() -> Path | None:
    """Where torch is installed, found without importing it."""
    spec = find_spec("torch")
    return Path(spec.origin).parent if spec and spec.origin else None


def torch_platform() -> Platform | None:
    """What the installed torch was built for."""
    folder = _torch_folder()
    if folder:
        for platform in PLATFORMS:
            if (folder / "lib" / f"libtorch_{platform}.so").exists():
                return platform
    return None


def has_device_file(platform: Platform) -> bool:
    """Whether this host, or this container, has that platform's device file."""
    return any(Path(name).exists() for name in _DEVICE_FILES[platform])


def platform() -> Platform | None:
    """The platform that both this host and its torch have, unless OTPTORCH_GPU says otherwise."""
    match os.environ.get(PLATFORM_VARIABLE, ""):
        case "cuda":
            return "cuda"
        case "hip":
            return "hip"
        case "none":
            return None
        case "":
            present = [each for each in PLATFORMS if has_device_file(each)]
            if not present:
                return None
            built_for = torch_platform()
            return built_for if built_for in present else None
        case other:
            raise Unavailable(f"{PLATFORM_VARIABLE} is {other!r}. Use cuda, hip or none, or leave it unset.")


def has_gpu() -> bool:
    """Whether there is a GPU to use.

    A wrong OTPTORCH_GPU counts as yes, so that whatever tries to use the GPU gets to say what is wrong.
    """
    try:
        return platform() is not None
    except Unavailable:
        return True


def hiding_variable() -> str | None:
    """The environment variable that hides every GPU from this process, if one does."""
    return next((name for name in VISIBILITY_VARIABLES if os.environ.get(name) in ("", "-1")), None)


def variable_for(part: Part) -> str:
    """The environment variable with which a user names that library's path."""
    return f"OTPTORCH_{part.upper()}_LIBRARY"


def _loaded(name: str) -> str | None:
    """The path of this library if the process has loaded it, whatever version follows `name` there."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    found = re.search(rf" (/.*/{re.escape(name)}[.\d]*(?:-\w+)?)$", maps, re.MULTILINE)
    return found[1] if found else None


def candidates(platform: Platform, part: Part) -> list[str]:
    """The paths at which to look for a library, best first.

    If a copy is loaded already, it is the only one, because two in one process would fight over the GPU.
    """
    chosen = os.environ.get(variable_for(part))
    if chosen:
        return [chosen]
    soname = _SONAMES[platform, part]
    bare = soname.rpartition(".")[0]
    loaded = _loaded(bare)
    if loaded:
        return [loaded]
    paths: list[str] = []
    torch = _torch_folder()
    if torch:
        for folder in _WHEEL_FOLDERS:
            paths += sorted(map(str, torch.parent.glob(f"{folder}/{bare}*")))
    paths.append(soname)  # The dynamic linker looks for this one in the system's folders.
    if platform == "hip":
        paths.append(f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/lib/{soname}")
    return paths
