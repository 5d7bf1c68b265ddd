"""Reading and setting the parameters' gradients, and looking after their memory."""

from collections.abc import Iterable, Sequence

import torch

from otptorch.native import linux
from otptorch.training.state.tensors import local


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's shard of the parameter's gradient, as a dense tensor."""
    return None if parameter.grad is None else local(parameter.grad).to_dense()


def set_gradients(parameters: Sequence[torch.nn.Parameter], gradients: Iterable[torch.Tensor | None]) -> None:
    """Give each parameter this rank's shard of a gradient, or none. One that is in place already is not
    copied.
    """
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None or gradient.is_sparse:
            parameter.grad = gradient
            continue
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype)
        if local(parameter.grad).data_ptr() != gradient.data_ptr():
            local(parameter.grad).copy_(gradient)


def reuse_gradient_memory(parameters: Sequence[torch.nn.Parameter]) -> None:
    """Have the allocator keep the memory of freed gradients on the CPU.

    Otherwise the kernel would be given their pages at each step, and would clear them anew.
    """
    size = sum(local(each).nbytes for each in parameters if local(each).device.type == "cpu")
    if size:
        linux.keep_freed_memory(2 * size)


def zero_gradients(parameters: Sequence[torch.nn.Parameter]) -> None:
    """Zero them in place. Unlike dropping them, this leaves a CUDA graph the tensors that it writes to."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.zero_()


def separate_gradients(parameters: Sequence[torch.nn.Parameter]) -> None:
    """Copy any gradient that shares memory with another, as autograd can leave it, or a sum would count
    twice.
    """
    gradients = [
        (each, each.grad) for each in parameters if each.grad is not None and not each.grad.is_sparse
    ]
    end = 0
    for parameter, gradient in sorted(gradients, key=lambda pair: local(pair[1]).data_ptr()):
        start, size = local(gradient).data_ptr(), local(gradient).nbytes
        if size and start < end:
            parameter.grad = gradient.clone()
        else:
            end = max(end, start + size)
