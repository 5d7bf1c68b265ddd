"""What `replica.log` is given, kept until the next sync averages it over the replicas."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch

from otptorch.training.protocol.sums import WeightedSums, means_by_step, merged
from otptorch.training.protocol.sync import LoggedSum
from otptorch.training.rank.ranks import Ranks
from otptorch.training.state.tensors import local

# Names travel in every header, and each is a series in the report.
_MOST_NAMES = 256
_LONGEST_NAME = 200
# In a round that logs more than this, the rest counts toward the last step that there was room for.
_MOST_SUMS = 4096


def as_floats(values: Sequence[Any]) -> list[float]:
    """Numbers and one-element tensors as floats. Each device is waited for once, however many are on it."""
    places: defaultdict[torch.device | None, list[int]] = defaultdict(list)
    for place, value in enumerate(values):
        places[value.device if isinstance(value, torch.Tensor) else None].append(place)
    floats = {place: float(values[place]) for place in places.pop(None, ())}
    for there in places.values():
        stacked = torch.stack([local(values[place]).reshape(()).double() for place in there])
        floats.update(zip(there, stacked.tolist(), strict=True))
    return [floats[place] for place in range(len(values))]


class _UnreadNumber(NamedTuple):
    """A number that has been logged. It may be on a GPU, and reading it at once would wait for that."""

    step: int
    name: str
    value: Any
    weight: float


class NumberLog:
    """One rank's numbers since the last sync."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: set[str] = set()
        self._unread: list[_UnreadNumber] = []
        self._sums: WeightedSums[tuple[int, str]] = WeightedSums()
        self._last_step = 0

    def check(self, numbers: dict[str, Any]) -> dict[str, Any]:
        """The same numbers, without their graphs. Raises TypeError or ValueError."""
        checked = {}
        for name, value in numbers.items():
            if isinstance(value, torch.Tensor) and value.numel() == 1:
                value = local(value).clone()
            elif not isinstance(value, Real):
                raise TypeError(f"log(): {name} is not one number. Log its mean, or print it.")
            if len(name) > _LONGEST_NAME or len(self._names | {name}) > _MOST_NAMES:
                raise ValueError(f"log() takes {_MOST_NAMES} names at most, of {_LONGEST_NAME} characters.")
            self._names.add(name)
            checked[name] = value
        return checked

    def add(self, step: int, numbers: dict[str, Any], weight: float = 1.0) -> None:
        """Log numbers that have passed `check`, for that step."""
        if weight:
            self._unread += [_UnreadNumber(step, name, value, weight) for name, value in numbers.items()]
        if len(self._unread) > _MOST_SUMS:
            self._read()

    def _read(self) -> None:
        """Add the unread numbers to the sums, which waits for the devices that they are on."""
        values = as_floats([each.value for each in self._unread])
        for (step, name, _, weight), value in zip(self._unread, values, strict=True):
            if len(self._sums) < _MOST_SUMS:
                self._last_step = step
            self._sums.add((min(step, self._last_step), name), value * weight, weight)
        self._unread = []

    def sums(self) -> tuple[LoggedSum, ...]:
        """All ranks call this alike. Rank 0 gets what all of them have logged, and the others nothing."""
        self._read()
        if self._ranks.all(not self._sums):
            return ()
        of_replica = merged(self._ranks.gather(self._sums))
        if not self._ranks.is_leader:
            return ()
        return tuple((*key, *sums) for key, sums in of_replica.items())

    def own_means(self) -> dict[int, dict[str, float]]:
        """What this rank has logged, by step, for when there will be no further sync."""
        self._read()
        return means_by_step(self._sums)

    def savepoint(self) -> Callable[[], None]:
        """Returns a function that takes back all that is logged from now on."""
        unread = list(self._unread)
        sums = dict(self._sums)

        def roll_back() -> None:
            self._unread = list(unread)
            self._sums = WeightedSums(sums)

        return roll_back

    def clear(self) -> None:
        self._unread = []
        self._sums = WeightedSums()
