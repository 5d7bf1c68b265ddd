"""Reading and setting the parameters' gradients, and looking after their memory."""

import weakref
from collections.abc import Iterable, Sequence

import torch

from otptorch.native import linux
from otptorch.training.state.tensors import local


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """This rank's part of it."""
    return None if parameter.grad is None else local(parameter.grad).to_dense()


def set_gradients(parameters: Sequence[torch.nn.Parameter], gradients: Iterable[torch.Tensor | None]) -> None:
    """Each gradient is this rank's part of it."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None:
            parameter.grad = None
            continue
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter, dtype=gradient.dtype)
        if local(parameter.grad).data_ptr() != gradient.data_ptr():
            local(parameter.grad).copy_(gradient)


def reuse_gradient_memory(parameters: Sequence[torch.nn.Parameter]) -> None:
    """On the CPU, the kernel would otherwise be given their pages at each step, and clear them anew."""
    size = sum(local(each).nbytes for each in parameters if local(each).device.type == "cpu")
    if size:
        linux.keep_freed_memory(2 * size)


def zero_gradients(parameters: Sequence[torch.nn.Parameter]) -> None:
    """Unlike dropping them, this leaves a CUDA graph the tensors that it writes to."""
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.zero_()


def separate_gradients(parameters: Sequence[torch.nn.Parameter]) -> None:
    """Autograd can give two parameters the same memory for their gradients, where a sum would count twice."""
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


class SpentGradients:
    """The gradients that the optimizer has used, and that the loop will drop before its next backward pass.

    We know that of a gradient which is another tensor than at the update before. Dropping it a little sooner
    makes room for a round's average. This is only for the CPU, since a CUDA graph that was captured in the
    last step would go on writing to the dropped tensor.
    """

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = [each for each in parameters if local(each).device.type == "cpu"]
        self._at_update: dict[torch.nn.Parameter, tuple[weakref.ref[torch.Tensor], int]] = {}
        self._spent: list[torch.nn.Parameter] = []

    def after_update(self) -> None:
        before = self._at_update
        self._at_update = {
            each: (weakref.ref(each.grad), each.grad._version)
            for each in self._parameters
            if each.grad is not None
        }
        self._spent = [
            each for each in self._at_update if each in before and before[each][0]() is not each.grad
        ]

    def drop(self) -> None:
        for parameter in self._spent:
            gradient, version = self._at_update[parameter]
            if (
                parameter.grad is not None
                and parameter.grad is gradient()
                and parameter.grad._version == version
            ):
                parameter.grad = None
        self.release()

    def release(self) -> None:
        """malloc seldom fits the averages into the gradients' holes, or the other way round."""
        if self._spent:
            linux.release_freed_memory()
