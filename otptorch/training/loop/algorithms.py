"""What each sync mode averages, and what it does with the average."""

from collections.abc import Sequence
from typing import Any

import torch

from otptorch.training.settings import DiLoCo, EveryStep, LocalSGD, Sync
from otptorch.training.state.tensors import local


class Gradients:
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
        for parameter, gradient, is_used in zip(self._parameters, mean[:-1], mean[-1].tolist(), strict=True):
            if not is_used:
                parameter.grad = None
                continue
            if parameter.grad is None or parameter.grad.is_sparse:
                parameter.grad = torch.empty_like(parameter)
            local(parameter.grad).copy_(gradient)


class Weights:
    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self._synced: Sequence[torch.Tensor] = ()

    def offer(self) -> list[torch.Tensor]:
        self._synced = ()  # Room for the new mean.
        return [local(parameter) for parameter in self._parameters]

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        self._synced = mean
        for parameter, weights in zip(self._parameters, mean, strict=True):
            local(parameter).copy_(weights)

    def keep(self) -> None:
        """After a sync that had nothing to average, such as the first."""
        self._synced = [weights.clone() for weights in self.offer()]

    def last_synced(self) -> list[torch.Tensor]:
        """Before any sync, these are the weights themselves, so a joiner receives into them."""
        return [*self._synced] or self.offer()

    def resume(self) -> None:
        pass


class OuterOptimizer:
    """DiLoCo: the mean change since the last sync is the gradient of SGD with Nesterov momentum."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: DiLoCo) -> None:
        self._parameters = parameters
        self._sync = sync
        self._synced: list[torch.Tensor] = []
        self._momentum: list[torch.Tensor] = []
        self.reset()

    def reset(self) -> None:
        """Start from the weights as they are now."""
        wide = [local(each).to(torch.promote_types(each.dtype, torch.float32)) for each in self._parameters]
        self._synced, self._momentum = (
            [each.clone() for each in wide],
            [torch.zeros_like(each) for each in wide],
        )

    def offer(self) -> list[torch.Tensor]:
        """From where the round began. For half precision, that is a rounding of `_synced`."""
        return [
            synced.to(each.dtype).to(synced.dtype) - local(each)
            for synced, each in zip(self._synced, self._parameters, strict=True)
        ]

    def apply(self, mean: Sequence[torch.Tensor]) -> None:
        lr, decay = self._sync.lr, self._sync.momentum
        for each, synced, momentum, change in zip(
            self._parameters, self._synced, self._momentum, mean, strict=True
        ):
            change = change.to(synced.device)
            # One rounding for each operation: a fused multiply-add could differ from host to host.
            momentum.mul_(decay).add_(change)
            synced.sub_((momentum * decay).add_(change).mul_(lr))
            local(each).copy_(synced)

    def last_synced(self) -> list[torch.Tensor]:
        return self._synced + self._momentum

    def resume(self) -> None:
        """Start a round from what `last_synced` now holds."""
        for each, synced in zip(self._parameters, self._synced, strict=True):
            local(each).copy_(synced)

    def state_dict(self) -> dict[str, Any]:
        return {"synced": self._synced, "momentum": self._momentum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for ours, theirs in zip(
            self._synced + self._momentum, state["synced"] + state["momentum"], strict=True
        ):
            ours.copy_(theirs)


Algorithm = Gradients | Weights | OuterOptimizer


def algorithm_for(sync: Sync, parameters: Sequence[torch.nn.Parameter]) -> Algorithm:
    match sync:
        case EveryStep():
            return Gradients(parameters)
        case LocalSGD():
            return Weights(parameters)
        case DiLoCo():
            return OuterOptimizer(parameters, sync)
