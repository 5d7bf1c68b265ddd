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
_CURES: dict[tuple[Platform, Part], str] = {
    ("cuda", "driver"): "Install NVIDIA's driver (in a container, start it with the GPUs)",
    ("cuda", "collectives"): "Install a CUDA build of torch, which brings it",
    ("hip", "driver"): "Install a ROCm build of torch, for ROCm 7.0 or later",
    ("hip", "collectives"): "Install a ROCm build of torch, for ROCm 7.0 or later",
}


def driver(flavour: Platform | None = None) -> "Driver":
    """CUDA's or HIP's; by default, this host's."""
    flavour = flavour or _detected()
    opened: Driver = _open(flavour, "driver", import_module(f"{__name__}.{flavour}_driver").Driver)
    return opened


def collectives(flavour: Platform | None = None) -> "Library":
    """NCCL or RCCL; by default, this host's."""
    flavour = flavour or _detected()
    opened: Library = _open(
        flavour, "collectives", import_module(f"{__name__}.{flavour}_collectives").Library
    )
    return opened


def _detected() -> Platform:
    if found := platform():
        return found
    raise Unavailable("This host has no GPU that its torch can use. `otptorch doctor` says what is missing.")


def _open(flavour: Platform, part: Part, opener: Callable[[str], T]) -> T:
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
