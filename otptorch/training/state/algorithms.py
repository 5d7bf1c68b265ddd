"""What each sync mode averages, what it does with the average, and what it keeps between syncs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import torch

from otptorch.training.protocol.progress import Progress
from otptorch.training.settings import DiLoCo, EveryStep, LocalSGD, Sync, steps_between_syncs
from otptorch.training.state.gradients import gradient_of, set_gradients
from otptorch.training.state.tensors import fill, local, widened


class Algorithm(Protocol):
    """One sync mode's arithmetic, with no I/O. A parameter is known by its *place* among the trained ones."""

    # For each place, memory for its average that is kept from sync to sync, or nothing if each sync finds its
    # own. A first write to new memory is slow, so a joiner that left that to its first sync would keep all
    # the other replicas waiting.
    room_for_means: Sequence[torch.Tensor]
    # Whether a sync overwrites what `last_synced` holds, so that no trace stays of a flaw in it.
    overwrites_synced: bool

    def like(self) -> list[torch.Tensor]:
        """For each place, a tensor with the shape, the type and the device of the average there."""

    def used(self) -> list[bool]:
        """For each place, whether this replica has anything to average. If none has, nothing is sent."""

    def offer(self, place: int) -> torch.Tensor | None:
        """This replica's part of the average there, or None for zeros. It changes nothing."""

    def apply(self, means: Mapping[int, torch.Tensor], places: Collection[int]) -> None:
        """Take the averages of all offers. No replica has used the rest of the sync's `places`."""

    def last_synced(self) -> list[torch.Tensor]:
        """The tensors that all replicas have alike, and that only a sync changes. A heal copies these."""

    def resume(self) -> None:
        """Set the weights from what `last_synced` holds now."""

    def reset(self) -> None:
        """Start from the weights as they are now."""


def _like_gradient(parameter: torch.Tensor) -> torch.Tensor:
    """A tensor of the gradient's type, which may differ from the weights'. It takes no memory of its own."""
    weights, dtype = local(parameter), parameter.grad_dtype
    if dtype in (None, weights.dtype):
        return weights
    return weights.new_empty((), dtype=dtype).expand_as(weights)


def _host_copy(parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy of our shard, for what only a sync needs. It is in pinned memory, which a GPU copies fastest."""
    weights = local(parameter)
    return torch.empty(weights.shape, dtype=dtype, device="cpu", pin_memory=weights.is_cuda).copy_(weights)


def _have_changed(parameters: Sequence[torch.nn.Parameter], synced: Sequence[torch.Tensor]) -> list[bool]:
    """Whether each parameter differs from its synced copy. One with a gradient is assumed to, unseen."""
    return [
        each.grad is not None or not torch.equal(local(each), before.to(local(each)))
        for each, before in zip(parameters, synced, strict=True)
    ]


def change_of(parameter: torch.Tensor, synced: torch.Tensor) -> torch.Tensor:
    """The way from the weights back to where the round began, which is DiLoCo's outer gradient.

    Weights in half precision began the round at a rounding of `synced`, so that is what they are measured
    from.
    """
    weights = local(parameter)
    return synced.to(weights).to(widened(weights.dtype)) - weights


class Gradients:
    """EveryStep: the gradients are averaged. The weights then stay alike, so nothing else is kept."""

    overwrites_synced = False

    def __init__(self, parameters: Sequence[torch.nn.Parameter]) -> None:
        self._parameters = parameters
        self.room_for_means: Sequence[torch.Tensor] = ()

    def like(self) -> list[torch.Tensor]:
        return [_like_gradient(each) for each in self._parameters]

    def used(self) -> list[bool]:
        return [each.grad is not None for each in self._parameters]

    def offer(self, place: int) -> torch.Tensor | None:
        return gradient_of(self._parameters[place])

    def apply(self, means: Mapping[int, torch.Tensor], places: Collection[int]) -> None:
        # A parameter that no replica used must stay without a gradient, or weight decay would move it.
        set_gradients([self._parameters[place] for place in places], map(means.get, places))

    def last_synced(self) -> list[torch.Tensor]:
        return [local(parameter) for parameter in self._parameters]

    def resume(self) -> None:
        pass

    def reset(self) -> None:
        pass


class Weights:
    """LocalSGD: the weights are averaged, and a copy of the last average is kept for joiners.

    With a `wire_dtype`, rounding the weights would lose a round's small steps, so their changes go instead.
    """

    overwrites_synced = True

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: LocalSGD) -> None:
        self._parameters = parameters
        self._offers_changes = sync.wire_dtype is not None
        self._synced = [_host_copy(each, each.dtype) for each in parameters]
        self.room_for_means: Sequence[torch.Tensor] = [_host_copy(each, each.dtype) for each in parameters]

    def like(self) -> list[torch.Tensor]:
        return self._synced

    def used(self) -> list[bool]:
        return _have_changed(self._parameters, self._synced)

    def offer(self, place: int) -> torch.Tensor:
        if self._offers_changes:
            return change_of(self._parameters[place], self._synced[place])
        return local(self._parameters[place])

    def apply(self, means: Mapping[int, torch.Tensor], places: Collection[int]) -> None:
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

    overwrites_synced = False

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: DiLoCo) -> None:
        self._parameters = parameters
        self._sync = sync
        self._synced = [_host_copy(each, widened(each.dtype)) for each in parameters]
        self._momentum = [_host_copy(each, widened(each.dtype)).zero_() for each in parameters]
        self.room_for_means: Sequence[torch.Tensor] = [
            _host_copy(each, widened(each.dtype)) for each in parameters
        ]

    def like(self) -> list[torch.Tensor]:
        return self._synced

    def used(self) -> list[bool]:
        return _have_changed(self._parameters, self._synced)

    def offer(self, place: int) -> torch.Tensor:
        return change_of(self._parameters[place], self._synced[place])

    def apply(self, means: Mapping[int, torch.Tensor], places: Collection[int]) -> None:
        for place in places:
            local(self._parameters[place]).copy_(self._outer_step(place, means.get(place)))

    def _outer_step(self, place: int, mean: torch.Tensor | None) -> torch.Tensor:
        """Step one parameter's outer optimizer, and return its new synced weights.

        The device does the arithmetic, and holds only this one tensor's share of the outer state meanwhile.
        """
        decay = self._sync.momentum
        device = local(self._parameters[place]).device
        synced = self._synced[place].to(device)
        momentum = self._momentum[place].to(device)
        change = 0.0 if mean is None else mean.to(device)
        # Each operation rounds once. A fused multiply-add could differ from host to host.
        momentum.mul_(decay).add_(change)
        synced.sub_((momentum * decay).add_(change).mul_(self._sync.lr))
        self._synced[place].copy_(synced)
        self._momentum[place].copy_(momentum)
        return synced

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


class StreamedOuterOptimizer(OuterOptimizer):
    """Streaming DiLoCo: each sync is for one fragment of the model, whose change was set aside earlier.

    What a replica has learnt since then stays in its weights, and goes out at the fragment's next turn.
    """

    def __init__(self, parameters: Sequence[torch.nn.Parameter], sync: DiLoCo) -> None:
        super().__init__(parameters, sync)
        # By place, the changes of the fragment that is on its way to the other replicas.
        self._set_aside: dict[int, torch.Tensor] = {}
        # Neighbouring parameters go together. Each belongs to the fragment that its middle falls into.
        self._fragments: list[list[int]] = [[] for _ in range(sync.fragments)]
        total = sum(each.numel() for each in parameters)
        before = 0
        for place, parameter in enumerate(parameters):
            middle = before + parameter.numel() // 2
            self._fragments[middle * sync.fragments // (total + 1)].append(place)
            before += parameter.numel()

    def fragment(self, round: int) -> list[int]:
        """The places that sync after so many rounds."""
        return self._fragments[round % len(self._fragments)]

    def set_aside_if_due(self, progress: Progress) -> bool:
        """Call it after each step. True if the next fragment's change has now been set aside."""
        steps_left = progress.synced_step + steps_between_syncs(self._sync) - progress.step
        if self._set_aside or not 0 < steps_left <= self._sync.delay:
            return False
        self._set_aside = {place: self.offer(place) for place in self.fragment(progress.round)}
        return True

    def take_back(self) -> None:
        """Forget what was set aside, so that the next offers have all of our work, as a last sync must."""
        self._set_aside = {}

    def offer(self, place: int) -> torch.Tensor:
        if place in self._set_aside:
            return self._set_aside[place]
        return super().offer(place)

    def apply(self, means: Mapping[int, torch.Tensor], places: Collection[int]) -> None:
        for place in places:
            parameter = self._parameters[place]
            sent = self._set_aside.pop(place, None)
            if sent is None:
                weights = self._outer_step(place, means.get(place))
            else:
                learnt_since = sent - change_of(parameter, self._synced[place])
                weights = learnt_since.add_(self._outer_step(place, means.get(place)))
            local(parameter).copy_(weights)

    def resume(self) -> None:
        self.take_back()
        super().resume()


def algorithm_for(sync: Sync, parameters: Sequence[torch.nn.Parameter]) -> Algorithm:
    match sync:
        case EveryStep():
            return Gradients(parameters)
        case LocalSGD():
            return Weights(parameters, sync)
        case DiLoCo(streams=True):
            return StreamedOuterOptimizer(parameters, sync)
        case DiLoCo():
            return OuterOptimizer(parameters, sync)
