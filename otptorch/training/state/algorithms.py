"""What each sync mode averages, what it does with the average, and what it keeps between syncs."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from otptorch.training.settings import DiLoCo, EveryStep, LocalSGD, Sync
from otptorch.training.state.gradients import gradient_of, set_gradients
from otptorch.training.state.tensors import fill, local, widened


class Algorithm(Protocol):
    """A parameter is known by its place among the trained ones."""

    def like(self) -> list[torch.Tensor]:
        """For each place, a tensor with the shape, the type and the device of the average there."""

    def used(self) -> list[bool]:
        """For each place, whether this replica has anything to average. If none has, nothing is sent."""

    def offer(self, place: int) -> torch.Tensor | None:
        """This replica's part of the average there, or None for zeros. It changes nothing."""

    def apply(self, means: Mapping[int, torch.Tensor]) -> None:
        """Take the averages of all offers, at the places that any replica has used."""

    def last_synced(self) -> list[torch.Tensor]:
        """The tensors that all replicas have alike, and that only a sync changes. A heal copies these."""

    def resume(self) -> None:
        """Set the weights from what `last_synced` holds now."""

    def reset(self) -> None:
        """Start from the weights as they are now."""


def _like_gradient(parameter: torch.Tensor) -> torch.Tensor:
    weights, dtype = local(parameter), parameter.grad_dtype
    if dtype in (None, weights.dtype):
        return weights
    return weights.new_empty((), dtype=dtype).expand_as(weights)


def _have_changed(parameters: Sequence[torch.nn.Parameter], synced: Sequence[torch.Tensor]) -> list[bool]:
    pairs = zip(map(local, parameters), synced, strict=True)
    return [not torch.equal(weights, before.to(weights)) for weights, before in pairs]


def _change(parameter: torch.Tensor, synced: torch.Tensor) -> torch.Tensor:
    """From the weights back to where the round began. For half precision, that is a rounding of `synced`."""
    weights = local(parameter)
    return synced.to(weights).to(widened(weights.dtype)) - weights


class Gradients:
    """EveryStep: the weights themselves stay alike."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters

    def like(self) -> list[torch.Tensor]:
        return [_like_gradient(each) for each in self._parameters]

    def used(self) -> list[bool]:
        return [each.grad is not None for each in self._parameters]

    def offer(self, place: int) -> torch.Tensor | None:
        return gradient_of(self._parameters[place])

    def apply(self, means: Mapping[int, torch.Tensor]) -> None:
        # A parameter that no replica used must stay without a gradient, or weight decay would move it.
        set_gradients(self._parameters, map(means.get, range(len(self._parameters))))

    def last_synced(self) -> list[torch.Tensor]:
        return [local(parameter) for parameter in self._parameters]

    def resume(self) -> None:
        pass

    def reset(self) -> None:
        pass


class Weights:
    """LocalSGD: the weights are averaged, and a copy of the last average is kept for joiners.

    Rounding the weights for the wire would lose a round's small steps, so their changes go instead.
    """

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: LocalSGD) -> None:
        self._parameters = parameters
        self._offers_changes = sync.wire_dtype is not None
        self._synced = [local(each).clone() for each in parameters]

    def like(self) -> list[torch.Tensor]:
        return self._synced

    def used(self) -> list[bool]:
        return _have_changed(self._parameters, self._synced)

    def offer(self, place: int) -> torch.Tensor:
        if self._offers_changes:
            return _change(self._parameters[place], self._synced[place])
        return local(self._parameters[place])

    def apply(self, means: Mapping[int, torch.Tensor]) -> None:
        for place, mean in means.items():
            if self._offers_changes:
                self._synced[place].sub_(mean)
            else:
                self._synced[place].copy_(mean)
        self.resume()

    def last_synced(self) -> list[torch.Tensor]:
        return self._synced

    def resume(self) -> None:
        fill([local(each) for each in self._parameters], self._synced)

    def reset(self) -> None:
        fill(self._synced, [local(each) for each in self._parameters])


class OuterOptimizer:
    """DiLoCo: the mean change since the last sync is the gradient of SGD with Nesterov momentum."""

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: DiLoCo) -> None:
        self._parameters = parameters
        self._sync = sync
        self._synced = [local(each).to(widened(each.dtype), copy=True) for each in parameters]
        self._momentum = [torch.zeros_like(each) for each in self._synced]

    def like(self) -> list[torch.Tensor]:
        return self._synced

    def used(self) -> list[bool]:
        return _have_changed(self._parameters, self._synced)

    def offer(self, place: int) -> torch.Tensor:
        return _change(self._parameters[place], self._synced[place])

    def apply(self, means: Mapping[int, torch.Tensor]) -> None:
        lr, decay = self._sync.lr, self._sync.momentum
        for place, (synced, momentum) in enumerate(zip(self._synced, self._momentum, strict=True)):
            change = means.get(place, 0.0)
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
            return Weights(parameters, sync)
        case DiLoCo():
            return OuterOptimizer(parameters, sync)
