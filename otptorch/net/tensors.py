"""A tensor as plain bytes. It imports torch, so only a process that has met a tensor imports it."""

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in order, as a flat uint8 tensor on the same device.

    It is a view, unless the tensor is not contiguous or has a conjugation or negation pending.
    """
    data = tensor.detach().resolve_conj().resolve_neg()
    if not data.is_contiguous():
        # Copied as integers, because some dtypes have no copy kernel.
        data = data.view(_INTEGER_OF_SIZE.get(data.element_size(), data.dtype)).contiguous()
    # Not `view(-1)`: a contiguous tensor may still have any stride in a dimension of size 1.
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8)


def host_view(flat: torch.Tensor) -> memoryview:
    """The memory of a CPU tensor from `raw_bytes`. Its storage must not be resized while this is in use.

    `Tensor.numpy` would forbid resizing for good, and FSDP resizes its parameters' storage. So we call that
    on an alias, which keeps the tensor alive but has a storage object of its own.
    """
    return from_dlpack(to_dlpack(flat)).numpy().data
