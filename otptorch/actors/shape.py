"""Named dimensions: the part of a mesh that a handle covers, results by coordinate, and tensors' layouts."""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

if TYPE_CHECKING:
    import torch

R = TypeVar("R", covariant=True)

Point = tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """Some of a mesh's actors. Ranks count through the whole mesh, the last dimension fastest."""

    names: tuple[str, ...]
    # The size of each dimension in the whole mesh, and the indices of it that this region covers.
    sizes: tuple[int, ...]
    ranges: tuple[range, ...]

    @classmethod
    def whole(cls, shape: Mapping[str, int]) -> Self:
        return cls(tuple(shape), tuple(shape.values()), tuple(map(range, shape.values())))

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self.names, map(len, self.ranges), strict=True))

    @property
    def is_whole(self) -> bool:
        return len(self.ranks) == math.prod(self.sizes)

    @cached_property
    def points(self) -> dict[Point, int]:
        """Each actor's coordinates in the whole mesh, and its position in this region."""
        return {point: position for position, point in enumerate(itertools.product(*self.ranges))}

    @cached_property
    def ranks(self) -> tuple[int, ...]:
        """Each actor's rank in the whole mesh, in ascending order."""
        strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        return tuple(sum(map(operator.mul, point, strides)) for point in self.points)

    def axis(self, name: str) -> int:
        """The number of the dimension `name`. Raises ValueError if there is none."""
        if name not in self.names:
            raise ValueError(f"The mesh has no dimension {name!r}. Use one of {', '.join(self.names)}.")
        return self.names.index(name)

    def slice(self, where: Mapping[str, int | slice]) -> "Region":
        """The part of this region that `where` selects. Its indices count within this region."""
        ranges = list(self.ranges)
        for name, index in where.items():
            axis = self.axis(name)
            ranges[axis] = _narrow(name, ranges[axis], index)
        return Region(self.names, self.sizes, tuple(ranges))


class TensorLayout(NamedTuple):
    """What a caller learns of a DTensor. `placements` are by the name of each dimension of the mesh."""

    shape: tuple[int, ...]
    dtype: "torch.dtype"
    placements: dict[str, Any]


def _narrow(name: str, current: range, index: int | slice) -> range:
    """The part of `current`, the indices of the dimension `name`, that `index` selects."""
    size = len(current)
    if isinstance(index, slice):
        # Python would trim the bounds, and the call would quietly reach fewer actors than it names.
        chosen = current[index]
        if chosen and all(abs(end or 0) <= size for end in (index.start, index.stop)):
            if chosen.step < 0:
                # A region's actors are always in rank order.
                return chosen[::-1]
            return chosen
    elif isinstance(index, bool) or not hasattr(index, "__index__"):
        raise TypeError(f"{name}={index!r} selects nothing. Use a whole number, or slice(start, stop).")
    elif -size <= index < size:
        return range(current[index], current[index] + 1)
    raise IndexError(f"{name}={index!r} is out of range: {name} has size {size}. Use 0 to {size - 1}.")


class Values(Mapping[Point, R]):
    """One result for each actor that was called, by its coordinates in the whole mesh, in rank order.

    Example:
        ```python
        totals = await counters.add.call(1)
        print(totals[1, 3], totals.at(hosts=1, gpus=3), sum(totals.values()))
        ```
    """

    def __init__(self, region: Region, values: Sequence[R]) -> None:
        self._region = region
        self._values = values

    def __getitem__(self, point: Point | int) -> R:
        if isinstance(point, tuple):
            position = self._region.points.get(point)
        else:
            position = self._region.points.get((point,))
        if position is None:
            called = zip(self._region.names, self._region.ranges, strict=True)
            extent = ", ".join(f"{name} in {span}" for name, span in called)
            raise KeyError(f"No result at {point!r}. The call went to {extent}.")
        return self._values[position]

    def __iter__(self) -> Iterator[Point]:
        return iter(self._region.points)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"<Values by {', '.join(self._region.names)}: {dict(self)}>"

    def at(self, /, **coordinates: int) -> R:
        """The result at named coordinates. A dimension in which one index was called can be left out.

        Raises:
            ValueError: The coordinates name several results.
            KeyError: That actor was not called.
        """
        point: list[Any] = [None] * len(self._region.ranges)
        for axis, span in enumerate(self._region.ranges):
            if len(span) == 1:
                point[axis] = span[0]
        for name, index in coordinates.items():
            point[self._region.axis(name)] = index
        if None in point:
            raise ValueError(f"That is several results. Add {self._region.names[point.index(None)]}=INDEX.")
        return self[tuple(point)]
