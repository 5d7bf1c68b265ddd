"""torchtitan 0.3.0 and 0.4.0: it assumes an accelerator."""

import importlib
import sys
from types import SimpleNamespace
from typing import Any

import psutil
import torch


class _Cpu:
    """`torch.cpu`, with the calls that TorchTitan makes for its metrics. Memory and MFU mean nothing."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cpu, name)

    def get_device_name(self, device: object = None) -> str:
        return "cpu"

    def get_device_properties(self, device: object = None) -> SimpleNamespace:
        return SimpleNamespace(total_memory=psutil.virtual_memory().total)

    def current_device(self) -> int:
        return 0

    def memory_stats(self, device: object = None) -> dict[str, int]:
        return {}

    def reset_peak_memory_stats(self) -> None:
        pass

    def empty_cache(self) -> None:
        pass


def use_cpu() -> None:
    """Make the CPU TorchTitan's device, also in its modules that have already copied the choice."""
    importlib.import_module("torchtitan.tools.utils")  # Modules that are imported later copy from this one.
    replacements = {"device_type": "cpu", "device_module": _Cpu()}
    for name, module in list(sys.modules.items()):
        if name.startswith("torchtitan."):
            for variable in replacements.keys() & vars(module).keys():
                setattr(module, variable, replacements[variable])


def adapt_model(model: torch.nn.Module) -> None:
    """Make the FSDP modules in a model able to reduce their gradients on Gloo."""
    from torch.distributed.fsdp import FSDPModule

    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Gloo has no scaled sum.
