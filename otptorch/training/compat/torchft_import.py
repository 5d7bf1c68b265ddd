"""torchft 0.2.0: the Lighthouse is pure Rust, but importing it through its package imports all of torch.

That would cost seconds and hundreds of megabytes, and every replica would wait for it after a restart.
"""

import importlib.util
from importlib.machinery import PathFinder
from typing import Any


def load_extension() -> Any:
    """TorchFT's compiled module alone, without running its package's `__init__`."""
    package = importlib.util.find_spec("torchft")
    spec = package and PathFinder.find_spec("torchft._torchft", package.submodule_search_locations)
    if not (spec and spec.loader):
        raise ModuleNotFoundError("TorchFT is not installed. Run: pip install torchft==0.2.0")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
