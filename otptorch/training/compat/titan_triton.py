"""torchtitan 0.3.0: every model imports triton, for expert-parallel kernels that most never call.

CPU builds of torch have no triton. A false `triton` would mislead torch, so only that module is replaced.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn

_KERNELS = "torchtitan.distributed.minimal_async_ep.kernels"


def _missing(name: str) -> Callable[..., NoReturn]:
    """Any name in that module: a function that raises, if it is ever called."""
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*args: object, **kwargs: object) -> NoReturn:
        raise ModuleNotFoundError(f"{name} needs triton. Install a GPU build of torch, which brings it.")

    return kernel


class _WithoutTriton(MetaPathFinder, Loader):
    """An import hook that stands in for that one module, where triton is not installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name == _KERNELS and not importlib.util.find_spec("triton") else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _missing


def install() -> None:
    sys.meta_path.insert(0, _WithoutTriton())
