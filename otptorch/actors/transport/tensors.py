"""Tensors as out-of-band pickle buffers. Imported only by a process that meets one."""

import pickle
from typing import Any

import torch

from otptorch.net.tensors import host_view, raw_bytes

# A small tensor gets memory from torch, which costs little and lets it be resized.
_COPY_BELOW = 64 << 10


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether `reduce` can take it. Others are left to torch, which splits a sparse one into dense ones."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and not special


def reduce(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Pickles only the tensor's own elements, and not the rest of a storage that it is a view of."""
    buffer = None
    if tensor.numel():
        buffer = pickle.PickleBuffer(host_view(raw_bytes(tensor).cpu()))
    is_parameter = type(tensor) is torch.nn.Parameter
    details = (tensor.dtype, tuple(tensor.shape), tensor.requires_grad, is_parameter, vars(tensor))
    return rebuild, (buffer, *details)


def rebuild(
    buffer: memoryview | None,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    requires_grad: bool,
    is_parameter: bool,
    attributes: dict[str, object],
) -> torch.Tensor:
    """The receiver's half of `reduce`. The tensor is on the CPU, and a large one uses the buffer itself."""
    if buffer is None:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
    else:
        raw = torch.frombuffer(buffer, dtype=torch.uint8)
        if len(raw) < _COPY_BELOW:
            raw = raw.clone()
        # We detach it, so that autograd does not take it for a view.
        tensor = raw.view(dtype).view(shape).detach()
    if is_parameter:
        tensor = torch.nn.Parameter(tensor, requires_grad)
    else:
        tensor.requires_grad_(requires_grad)
    vars(tensor).update(attributes)
    return tensor
