"""The names of a model's tensors as they would be without DDP, `torch.compile` or activation checkpointing.

They are the names that `torch.distributed.checkpoint.state_dict` gives. Its own functions cannot serve here:
they take an optimizer step if there has been none, and run hooks that a rescue must not.
"""

from collections.abc import Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

# Where `torch.compile` and activation checkpointing keep the module that they wrap.
_WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module")


def without_wrapper_attributes(name: str) -> str:
    return ".".join(word for word in name.split(".") if word not in _WRAPPER_ATTRIBUTES)


class PlainNames:
    """Turns a name in one model's `state_dict` or `named_parameters` into its plain form, when called."""

    def __init__(self, parts: Sequence[torch.nn.Module]) -> None:
        # DDP's attribute is `module`, which a model may well have of its own. So we find where DDP is.
        paths = [
            without_wrapper_attributes(f"{path}.module".removeprefix("."))
            for part in parts
            for path, module in part.named_modules()
            if isinstance(module, DistributedDataParallel)
        ]
        # The innermost come first, since taking out an outer one would change the paths within it.
        self._inside_ddp = sorted(paths, key=len, reverse=True)

    def __call__(self, name: str) -> str:
        name = without_wrapper_attributes(name)
        for path in self._inside_ddp:
            if name.startswith(f"{path}."):
                name = path.removesuffix("module") + name.removeprefix(f"{path}.")
        return name
