"""The GPU driver and the collectives library, under the same names on CUDA and on ROCm.

    memory = gpu.driver().device(0).open().allocate(1024)

Importing this loads neither.
"""

from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING, TypeVar

from otptorch.native.gpu.discovery import Part, Platform, candidates, platform, variable_for
from otptorch.native.gpu.errors import Unavailable

if TYPE_CHECKING:
    from otptorch.native.gpu.cuda_collectives import Library
    from otptorch.native.gpu.cuda_driver import Driver

__all__ = ["NAMES", "Platform", "collectives", "driver", "platform"]

T = TypeVar("T")

NAMES: dict[tuple[Platform, Part], str] = {
    ("cuda", "driver"): "CUDA",
    ("cuda", "collectives"): "NCCL",
    ("hip", "driver"): "HIP",
    ("hip", "collectives"): "RCCL",
}
# What the error advises when a library cannot be loaded.
_CURES: dict[tuple[Platform, Part], str] = {
    ("cuda", "driver"): "Install NVIDIA's driver (in a container, start it with the GPUs)",
    ("cuda", "collectives"): "Install a CUDA build of torch, which brings it",
    ("hip", "driver"): "Install a ROCm build of torch, for ROCm 7.0 or later",
    ("hip", "collectives"): "Install a ROCm build of torch, for ROCm 7.0 or later",
}


def driver(flavour: Platform | None = None) -> "Driver":
    """Load the GPU driver.

    Args:
        flavour: `"cuda"` or `"hip"`. The default is the one that this host and its torch have.

    Raises:
        Unavailable: There is no such driver here. The message says what to install.

    Example:
        ```python
        free, total = gpu.driver().device(0).open().memory_info()
        ```
    """
    flavour = flavour or _detected()
    opened: Driver = _open(flavour, "driver", import_module(f"{__name__}.{flavour}_driver").Driver)
    return opened


def collectives(flavour: Platform | None = None) -> "Library":
    """Load NCCL or RCCL.

    Args:
        flavour: `"cuda"` for NCCL or `"hip"` for RCCL. The default is as for `driver`.

    Raises:
        Unavailable: There is no such library here. The message says what to install.

    Example:
        ```python
        major, minor, patch = gpu.collectives().version()
        ```
    """
    flavour = flavour or _detected()
    opened: Library = _open(
        flavour, "collectives", import_module(f"{__name__}.{flavour}_collectives").Library
    )
    return opened


def _detected() -> Platform:
    found = platform()
    if found:
        return found
    raise Unavailable("This host has no GPU that its torch can use. `otptorch doctor` says what is missing.")


def _open(flavour: Platform, part: Part, opener: Callable[[str], T]) -> T:
    """Try each place where the library may be. If all fail, the error is about the likeliest."""
    reasons = []
    for path in candidates(flavour, part):
        try:
            return opener(path)
        except OSError as error:
            reasons.append(str(error) if path in str(error) else f"{path}: {error}")
    raise Unavailable(
        f"Cannot load {NAMES[flavour, part]} ({reasons[0]}). {_CURES[flavour, part]}, "
        f"or set {variable_for(part)} to its path."
    )
