"""Checksums of the part of the state that every replica must have alike, a slice at a time.

Under EveryStep that is the parameters and their optimizers' tensors. Under LocalSGD and DiLoCo it is the last
synced weights and the outer momentum, since all else follows a replica's own steps.

A checksum is the sum of a tensor's elements read as integers. One flipped bit always changes it, and it is
the same on any device, in whatever order that adds.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from otptorch.training.protocol.drift import SLICES, Marks, TensorMark
from otptorch.training.state.algorithms import Gradients
from otptorch.training.state.optimizers import torch_optimizers
from otptorch.training.state.state import State
from otptorch.training.state.tensors import is_plain, local, named_tensors, sum_of_bits

# Summing a tensor at all costs as much as summing so many more elements. No slice is smaller than two such.
_OVERHEAD = 1 << 15

Named = tuple[str, torch.Tensor]


class _Part(NamedTuple):
    """One parameter's part in a slice: of each of its tensors, what lies between the fractions `start` and
    `stop`.
    """

    place: int
    start: float = 0.0
    stop: float = 1.0

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        if (self.start, self.stop) == (0, 1):
            return tensor
        # The cut must not depend on how the tensor lies in memory, which may differ between replicas.
        rows = tensor if tensor.dim() and len(tensor) >= SLICES else tensor.reshape(-1)
        return rows[int(self.start * len(rows)) : int(self.stop * len(rows))]


def _cut(sizes: Sequence[int]) -> list[list[_Part]]:
    """Divide parameters of these sizes into slices of equal cost.

    The slices depend only on the model, so a joiner cuts the same ones.
    """
    costs = [size + _OVERHEAD for size in sizes]
    total = sum(costs)
    count = min(SLICES, max(1, total // (2 * _OVERHEAD)))
    width = -(-total // count)  # Rounded up.
    slices: list[list[_Part]] = [[] for _ in range(count)]
    begin = 0
    for place, cost in enumerate(costs):
        if sizes[place] < _OVERHEAD:  # Its parts would each cost as much as all of it.
            slices[begin // width].append(_Part(place))
        else:
            for number in range(begin // width, (begin + cost - 1) // width + 1):
                start = number * width - begin
                stop = start + width
                slices[number].append(_Part(place, max(0, start / cost), min(1, stop / cost)))
        begin += cost
    return slices


def _read(numbers: Sequence[torch.Tensor]) -> list[Any]:
    """The values of these scalar tensors. Each device is waited for only once."""
    places = defaultdict(list)
    for place, number in enumerate(numbers):
        places[number.device].append(place)
    values: dict[int, Any] = {}
    for group in places.values():
        values |= zip(group, torch.stack([numbers[place] for place in group]).tolist(), strict=True)
    return [values[place] for place in range(len(numbers))]


def _combined(tensors: Iterable[torch.Tensor]) -> int:
    """One checksum for them all, which also depends on their order."""
    return zlib.crc32(repr(_read([*map(sum_of_bits, tensors)])).encode())


def _largest(tensor: torch.Tensor) -> torch.Tensor:
    """Its greatest magnitude, or 0 for a type or a size that has none to compute."""
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel():
        largest: torch.Tensor = torch.linalg.vector_norm(tensor, torch.inf)
        return largest.float()
    return torch.zeros((), device="cpu")


class StateChecksums:
    """Computes one rank's checksums: of a slice, of all slices, or of each tensor by name.

    With `has_all_weights`, the checksum of every slice covers all of the weights as well.
    """

    def __init__(self, state: State, *, has_all_weights: bool) -> None:
        self._state = state
        self._is_every_step = isinstance(state.algorithm, Gradients)
        self._parameters = state.parameters if self._is_every_step else state.trained
        self._has_all_weights = has_all_weights
        self._slices = _cut([local(each).numel() for each in self._parameters])
        self._optimizers = [inner for each in state.optimizers for inner in torch_optimizers(each)]

    def _tensors_at(self, place: int) -> Iterator[Named]:
        """The tensors of that parameter that replicas must have alike, named as a message would name them."""
        parameter = self._parameters[place]
        name = self._state.name_of[parameter]
        if not self._is_every_step:
            # The list has all the weights and then, under DiLoCo, all their momenta.
            synced = self._state.algorithm.last_synced()[place :: len(self._parameters)]
            yield from zip([name, f"the outer momentum of {name}"], synced, strict=False)
            return
        if is_plain(local(parameter)):
            yield name, local(parameter)
        for optimizer in self._optimizers:
            own = getattr(optimizer, "state", {}).get(parameter, {})
            for key in sorted(own, key=str):
                for path, tensor in named_tensors(own[key]):
                    yield f"the optimizer's {key}{path} of {name}", tensor

    def tensors(self) -> list[Named]:
        return [each for place in range(len(self._parameters)) for each in self._tensors_at(place)]

    def of_slice(self, syncs: int) -> int:
        """The checksum of the slice whose turn it is after so many syncs."""
        if self._state.algorithm.overwrites_synced:
            # Before a slice's turn came, a replica would have trained from its wrong weights, and a sync
            # would have mixed the result into everyone's.
            return self.of_all()
        parts = self._slices[syncs % len(self._slices)]
        tensors = [part.of(tensor) for part in parts for _, tensor in self._tensors_at(part.place)]
        if self._has_all_weights:
            tensors += filter(is_plain, map(local, self._parameters))
        return _combined(tensors)

    def of_all(self) -> int:
        return _combined(tensor for _, tensor in self.tensors())

    def marks(self) -> Marks:
        """A checksum and a magnitude for each tensor, with which replicas find where they differ."""
        named = self.tensors()
        checksums = _read([sum_of_bits(tensor) for _, tensor in named])
        largest = _read([_largest(tensor) for _, tensor in named])
        marks: dict[str, TensorMark] = {}
        for (name, _), checksum, size in zip(named, checksums, largest, strict=True):
            while name in marks:  # Two optimizers, or two parts of a pipeline, may use the same name.
                name += "'"
            marks[name] = TensorMark(checksum, size)
        return marks


def flip_a_bit(checksums: StateChecksums) -> None:
    """The fault `drift`: as bad memory would, change the sign of one weight, and leave no other trace."""
    tensor = next(
        tensor for _, tensor in checksums.tensors() if tensor.is_floating_point() and tensor.numel()
    )
    tensor.data[(0,) * tensor.dim()].neg_()
