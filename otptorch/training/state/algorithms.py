"""What each sync mode averages, what it does with the average, and what it keeps between syncs."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from otptorch.training.settings import DiLoCo, EveryStep, LocalSGD, Sync
from otptorch.training.state.tensors import fill, local


class Algorithm(Protocol):
    def offer(self) -> list[torch.Tensor]:
        """This replica's part of the average. It changes nothing."""

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        """Take the average of all offers."""

    def last_synced(self) -> list[torch.Tensor]:
        """The tensors that all replicas have alike, and that only a sync changes. A heal copies these."""

    def resume(self) -> None:
        """Set the weights from what `last_synced` holds now."""

    def reset(self) -> None:
        """Start from the weights as they are now."""


def set_gradients(parameters: Sequence[torch.nn.Parameter], gradients: Sequence[torch.Tensor | None]) -> None:
    """Each gradient is this rank's part of it."""
    for parameter, gradient in zip(parameters, gradients, strict=True):
        if gradient is None:
            parameter.grad = None
            continue
        if parameter.grad is None or parameter.grad.is_sparse:
            parameter.grad = torch.empty_like(parameter)
        local(parameter.grad).copy_(gradient)


class Gradients:
    """EveryStep: the weights themselves stay alike."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters

    def offer(self) -> list[torch.Tensor]:
        gradients = [
            torch.zeros_like(local(each)) if each.grad is None else local(each.grad).to_dense()
            for each in self._parameters
        ]
        # A parameter that no replica used must stay without a gradient, or weight decay would move it.
        return [*gradients, torch.tensor([float(each.grad is not None) for each in self._parameters])]

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        used = zip(mean[:-1], mean[-1].tolist(), strict=True)
        set_gradients(self._parameters, [gradient if is_used else None for gradient, is_used in used])

    def last_synced(self) -> list[torch.Tensor]:
        return [local(parameter) for parameter in self._parameters]

    def resume(self) -> None:
        pass

    def reset(self) -> None:
        pass


class Weights:
    """LocalSGD: the weights are averaged, and a copy of the last average is kept for joiners."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self._synced = [weights.clone() for weights in self.offer()]

    def offer(self) -> list[torch.Tensor]:
        return [local(parameter) for parameter in self._parameters]

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        fill(self._synced, mean)
        self.resume()

    def last_synced(self) -> list[torch.Tensor]:
        return self._synced

    def resume(self) -> None:
        fill(self.offer(), self._synced)

    def reset(self) -> None:
        fill(self._synced, self.offer())


class OuterOptimizer:
    """DiLoCo: the mean change since the last sync is the gradient of SGD with Nesterov momentum."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: DiLoCo) -> None:
        self._parameters = parameters
        self._sync = sync
        self._synced = [
            local(each).to(torch.promote_types(each.dtype, torch.float32), copy=True) for each in parameters
        ]
        self._momentum = [torch.zeros_like(each) for each in self._synced]

    def offer(self) -> list[torch.Tensor]:
        """The change from where the round began. For half precision, that is a rounding of `_synced`."""
        return [
            synced.to(each.dtype).to(synced.dtype) - local(each)
            for synced, each in zip(self._synced, self._parameters, strict=True)
        ]

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        lr, decay = self._sync.lr, self._sync.momentum
        for synced, momentum, change in zip(self._synced, self._momentum, mean, strict=True):
            change = change.to(synced.device)
            # Each operation rounds once. A fused multiply-add could differ from host to host.
            momentum.mul_(decay).add_(change)
            synced.sub_((momentum * decay).add_(change).mul_(lr))
        self.resume()

    def last_synced(self) -> list[torch.Tensor]:
        return self._synced + self._momentum

    def resume(self) -> None:
        fill([local(each) for each in self._parameters], self._synced)

    def reset(self) -> None:
        fill(self._synced, [local(each) for each in self._parameters])
        for momentum in self._momentum:
            momentum.zero_()

    def state_dict(self) -> dict[str, Any]:
        return {"synced": self._synced, "momentum": self._momentum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        fill(self.last_synced(), state["synced"] + state["momentum"])


def algorithm_for(sync: Sync, parameters: Sequence[torch.nn.Parameter]) -> Algorithm:
    match sync:
        case EveryStep():
            return Gradients(parameters)
        case LocalSGD():
            return Weights(parameters)
        case DiLoCo():
            return OuterOptimizer(parameters, sync)
