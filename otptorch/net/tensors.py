"""A tensor as plain bytes. It imports torch, so only a process that has met a tensor imports it."""

import torch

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
