"""Dealing fewer microbatches to a slow replica, so that it does not set the pace for all.

Each header says how long its replica takes over a microbatch. From those, every member works out the same
*slowness* for each replica: its time as a multiple of the typical one. That is part of the place in the data.

A change of the dealing has a price, since workers have read ahead and streams must be opened anew. So a
replica counts as slow only if none of its recent steps was fast, and the dealing changes only for a clear
gain.
"""

import heapq
import math
import statistics
from collections import Counter, deque
from collections.abc import Collection, Mapping

# By replica, for those that are slower than is typical. One lucky step could make any look faster.
Slowness = Mapping[int, float]

# A pace is the best of at least so many steps, which must have taken at least so many seconds.
_STEPS, _SECONDS = 5, 5.0
_MOST_STEPS = 1000
# A replica that has been dealt nothing for so many steps is tried again, since it may have recovered.
_STEPS_UNTIL_RETRY = 100
# Paces that differ by less than this factor count as equal.
_NOISE = 1.25
# A new dealing must save this share of a step's computing, and so many seconds.
_GAIN, _GAIN_SECONDS = 0.15, 0.01
# The even dealing comes back once it would take at most this much longer.
_EVEN_WITHIN = 1.05
# An uneven round's samples are dealt in a pattern that repeats after so many microbatches for each member.
LANES_FOR_EACH = 8


class Pace:
    """One replica's `seconds` for a microbatch: the best of its recent steps, or None until it is known."""

    def __init__(self) -> None:
        # False while the loop cannot take on a peer's microbatches. It is then neither timed nor claims a
        # pace, so the dealing stays even.
        self.is_measured = True
        # For each recent step: its seconds in all, and for each microbatch.
        self._totals: deque[float] = deque(maxlen=_MOST_STEPS)
        self._paces: deque[float] = deque(maxlen=_MOST_STEPS)
        self._steps_without_work = 0
        self.seconds: float | None = None

    @property
    def microseconds(self) -> int:
        """The pace as a header has it, where 0 says that there is none."""
        if not (self.is_measured and self.seconds):
            return 0
        return math.ceil(self.seconds * 1e6)

    def note(self, seconds: float, microbatches: int) -> None:
        """This replica has computed so many microbatches of one step in so many seconds."""
        if not self.is_measured:
            return
        if not microbatches:
            self._steps_without_work += 1
            if self._steps_without_work == _STEPS_UNTIL_RETRY:
                self._totals.clear()
                self._paces.clear()
                self.seconds = None
            return
        self._steps_without_work = 0
        self._totals.append(seconds)
        self._paces.append(seconds / microbatches)
        total = sum(self._totals)
        while len(self._totals) > _STEPS and total - self._totals[0] >= _SECONDS:
            total -= self._totals.popleft()
            self._paces.popleft()
        if len(self._totals) >= _STEPS and total >= _SECONDS:
            self.seconds = min(self._paces)


def turn_order(
    count: int, members: Collection[int], slowness: Slowness, *, gives_each_one: bool
) -> list[int]:
    """The member for each of `count` microbatches. Each goes to whoever would have finished it first."""
    order = []
    if gives_each_one:
        fastest_first = sorted(members, key=lambda each: (slowness.get(each, 1), each))
        order = fastest_first[:count]
    # When each member would finish the next microbatch that it was given.
    finishing = [((1 + gives_each_one) * slowness.get(each, 1), each) for each in members]
    heapq.heapify(finishing)
    while len(order) < count:
        at, member = finishing[0]
        order.append(member)
        heapq.heapreplace(finishing, (at + slowness.get(member, 1), member))
    return order


class SharedWork:
    """So many microbatches, to be shared among these members.

    Under LocalSGD and DiLoCo, a member that had none would miss its loop's turns, so `gives_each_one` is set.
    """

    def __init__(self, count: int, members: Collection[int], *, gives_each_one: bool) -> None:
        self._count = count
        self._members = members
        self._gives_each_one = gives_each_one

    def shares(self, slowness: Slowness) -> Counter[int]:
        """How many microbatches each member gets."""
        return Counter(turn_order(self._count, self._members, slowness, gives_each_one=self._gives_each_one))

    def _time(self, dealt_by: Slowness, truth: Slowness) -> float:
        """How long a step takes, in typical microbatches, if it is `dealt_by` one and `truth` holds."""
        return max(count * truth.get(member, 1) for member, count in self.shares(dealt_by).items())

    def slowness_after(self, before: Slowness, paces: Mapping[int, float]) -> Slowness:
        """What to deal by from now on. `paces` are those of the members that have one."""
        if not paces or not self._count or len(self._members) < 2:
            return {}
        typical = statistics.median_low(paces.values())
        truth = {member: pace / typical for member, pace in paces.items()}
        found = {member: round(each, 2) for member, each in truth.items() if each >= _NOISE}
        if not (found or before):
            return {}
        before = {member: each for member, each in before.items() if member in paces}
        now, best = self._time(before, truth), self._time(found, truth)
        if best <= (1 - _GAIN) * now and (now - best) * typical >= _GAIN_SECONDS:
            return found
        if self._time({}, truth) <= _EVEN_WITHIN * now:
            return {}
        return before

    def drag(self, slowness: Slowness, replica: int) -> float:
        """The share of a step's computing that would be saved if that replica were as fast as is typical."""
        if slowness.get(replica, 1) <= 1 or replica not in self._members or not self._count:
            return 0.0
        cured = {member: each for member, each in slowness.items() if member != replica}
        return 1 - self._time(cured, cured) / self._time(slowness, slowness)
