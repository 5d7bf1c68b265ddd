"""torch 2.11 to 2.16: nothing public tells whether other tensors share a tensor's memory."""

import torch


def sharers(tensor: torch.Tensor) -> int:
    """How many other live tensors lie in the same storage, those that only autograd holds included."""
    storage = tensor.untyped_storage()
    # The count includes the tensor itself, and the Python object for its storage.
    return int(torch._C._storage_Use_Count(storage._cdata)) - 2
