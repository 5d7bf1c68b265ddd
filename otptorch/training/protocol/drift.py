"""Deciding which replicas have drifted: their state is no longer, bit for bit, that of the others.

Each header carries a checksum of a slice of the state, and the slices take turns. If two differ, or if the
state is about to be saved or has just been copied, the replicas compare all of it before they average:

    all are equal         the sync goes on
    most are equal        the others are ended, restart, and heal
    there is no majority  one state is kept on a guess, which the journal calls a guess

Invariants:

1. A sync in which a difference has shown commits nowhere, so it takes no gradient from a culprit.
2. A replica that knows that it is blamed saves nothing. If the majority blames it, it donates nothing either.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otptorch.journal.causes import BadLoop, Cause, Drifted

# The state is cut into so many slices at most, so a difference shows within so many syncs.
SLICES = 64
# So many guesses, each soon after the last, are no accident of the hardware.
_GUESSES = 3


class TensorMark(NamedTuple):
    """What a replica tells the others of one tensor. `largest` is the magnitude of its largest number."""

    checksum: int
    largest: float


# By the name of each tensor.
Marks = Mapping[str, TensorMark]


@dataclass(frozen=True)
class Drift:
    """What the ranks of one number have found, in that quorum."""

    quorum: int
    rank: int
    # The replicas whose state is kept, and for each other one, a tensor in which it differs from them.
    kept: tuple[int, ...]
    culprits: Mapping[int, str]
    # Whether those that are kept had no majority.
    is_guess: bool


def camps_of(checksums: Mapping[int, int]) -> list[list[int]]:
    """The replicas, in groups that have the same checksum."""
    camps = defaultdict(list)
    for replica, checksum in sorted(checksums.items()):
        camps[checksum].append(replica)
    return list(camps.values())


def _differing(first: Marks, second: Marks) -> list[str]:
    """The names of the tensors that differ, or that only one of the two has."""

    def checksum_in(marks: Marks, name: str) -> int | None:
        return marks[name].checksum if name in marks else None

    names = dict.fromkeys([*first, *second])
    return [name for name in names if checksum_in(first, name) != checksum_in(second, name)]


def judge(
    quorum: int,
    rank: int,
    camps: Sequence[Sequence[int]],
    marks: Mapping[int, Marks],
    origin: Callable[[int], int],
) -> Drift:
    """Choose the state to keep. A *camp* is the replicas that have one checksum.

    `marks` are those of the first replica of each camp, and `origin` gives whose copy a replica is.
    A donor and its new copies have one vote between them, since they would share a flaw. The camp with the
    most votes is kept. Between equal ones, it is the one with the smallest numbers where they differ: a
    flipped bit ruins a model only if it makes a number huge, so a wrong guess then does the least harm.
    """
    first = marks[camps[0][0]]
    disputed = {name for camp in camps for name in _differing(first, marks[camp[0]])}

    def votes(camp: Sequence[int]) -> int:
        return len({*map(origin, camp)})

    def doubt(camp: Sequence[int]) -> tuple[int, float]:
        sizes = [mark.largest for name, mark in marks[camp[0]].items() if name in disputed]
        return -votes(camp), math.inf if any(map(math.isnan, sizes)) else sum(sizes)

    kept = min(camps, key=doubt)
    culprits = {
        replica: _differing(marks[kept[0]], marks[camp[0]])[0]
        for camp in camps
        if camp is not kept
        for replica in camp
    }
    return Drift(quorum, rank, tuple(kept), culprits, is_guess=2 * votes(kept) <= sum(map(votes, camps)))


class DriftRecord:
    """The roster's memory of what has been found. Every member of a quorum reports the same drift."""

    def __init__(self) -> None:
        self._judged_quorum = 0
        self._recent_guesses = 0
        self._syncs_since_guess = 0

    def note(self, drift: Drift) -> bool:
        """Count it, and return True, unless another member of its quorum has reported first."""
        if drift.quorum <= self._judged_quorum:
            return False
        self._judged_quorum = drift.quorum
        if drift.is_guess:
            self._recent_guesses += 1
            self._syncs_since_guess = 0
        return True

    def note_equal(self) -> None:
        """Several replicas have committed a sync."""
        self._syncs_since_guess += 1
        if self._syncs_since_guess > 2 * SLICES:
            self._recent_guesses = 0

    def cause(self, drift: Drift, replica: int) -> Cause:
        """What a culprit is ended for. Guesses that keep coming are put down to the loop."""
        tensor = drift.culprits[replica]
        if drift.is_guess and self._recent_guesses >= _GUESSES:
            return BadLoop(
                f"the replicas have come to differ {_GUESSES} times in a row, last in {tensor}. Either the "
                "loop changes that by each replica's own data or random numbers, as Embedding(max_norm=) "
                "does, or their hosts round differently. Change it only from what all replicas have alike, "
                "and use hosts of one kind. To train on with replicas that differ, give the job "
                "check_drift=False, or launch it with --no-check-drift"
            )
        return Drifted(tensor, drift.kept[0], len(drift.kept), drift.is_guess)
