"""The rules of snapshots, with no I/O: which slot to write, how often, and which snapshot to resume from.

A replica that is a quorum by itself copies its state, between two steps, to memory that its agents keep. Each
rank has two *slots* there, and the same two on a second host if the job has one. A slot's *label* says which
snapshot it holds a *share* of. A snapshot is *whole* if every rank's share is on some live host.

Invariants:

1. The ranks take each snapshot between the same two steps, under one name.
2. They begin one only when all have ended the last, and never in the slot of the last whole one. So a death
   at any moment leaves a whole snapshot, once there has been one.
3. All snapshots are forgotten when a quorum of several forms. Only such a quorum can find that a state is
   wrong, so no state that is known to be wrong is ever resumed from.
"""

import math
import statistics
import struct
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from otptorch.journal.events import Event, QuorumChanged, SnapshotsStarted
from otptorch.runtime.wire import KeeperAddress

Where = TypeVar("Where")

# A share of up to so many bytes is taken every second step at least, even if the steps are very short.
SMALL_BYTES = 1 << 20
# The share of a rank's time that its snapshots may take.
_OVERHEAD = 0.02
# A snapshot also slows the step after it: it empties the processor's caches, and its vote and its sending use
# other threads. That can cost as much as the copy itself.
_MARGIN = 2
# Ranks meet at least this often, in turns, in case their steps have become much longer.
_LONGEST_WAIT = 64
_LABEL = struct.Struct("<7q")


class SnapshotName(NamedTuple):
    """Of two names, the greater is the newer. `number` counts the snapshots that `replica` has begun."""

    quorum: int
    number: int
    step: int
    replica: int
    slot: int

    def block(self, rank: int) -> str:
        return block_name(self.replica, rank, self.slot)


def block_name(replica: int, rank: int, slot: int) -> str:
    """What an agent knows a slot by."""
    return f"replica-{replica}/{rank}/{slot}"


class SlotLabel(NamedTuple):
    """Says whose share of which snapshot a slot holds. `size` is how much of the slot is in use."""

    snapshot: SnapshotName
    rank: int
    size: int

    def encode(self) -> bytes:
        fields = _LABEL.pack(*self.snapshot, self.rank, self.size)
        return fields + (zlib.crc32(fields) + 1).to_bytes(8, "little")

    @staticmethod
    def decode(data: bytes) -> "SlotLabel | None":
        """None for a slot that is empty, or whose writer died before it had written all of the label."""
        if len(data) < _LABEL.size:
            return None
        *snapshot, rank, size = _LABEL.unpack_from(data)
        label = SlotLabel(SnapshotName(*snapshot), rank, size)
        return label if label.encode() == data else None


@dataclass(frozen=True)
class WholeSnapshot(Generic[Where]):
    """For each rank: the label of its share, and the places that have it."""

    name: SnapshotName
    shares: Sequence[tuple[SlotLabel, Sequence[Where]]]


# Between a rank and the controller.


@dataclass(frozen=True)
class FindKeepers:
    """From any rank, whose share has so many bytes. The answer is `RankKeepers`."""

    size: int


@dataclass(frozen=True)
class RankKeepers:
    """Where a rank keeps its snapshots: on its own host, and on a second one."""

    own: KeeperAddress | None
    second: KeeperAddress | None


@dataclass(frozen=True)
class FindSnapshot:
    """From a founder's rank 0. The answer is `NewestSnapshot`."""


@dataclass(frozen=True)
class NewestSnapshot:
    """`saved_step` is the newest on the disk.

    With `saves_first`, the job has got no further since it last resumed, and may be about to give up.
    """

    snapshot: WholeSnapshot[KeeperAddress] | None
    saved_step: int = 0
    saves_first: bool = False


# The controller's part.


def outdated_before(event: Event) -> int | None:
    """If that event makes the snapshots of all quorums before some number useless: that number."""
    match event:
        case QuorumChanged(quorum_id=number, participants=[_, _, *_]) | SnapshotsStarted(quorum_id=number):
            return number
    return None


def newest_snapshot(
    found: Iterable[tuple[Where, SlotLabel]], ranks: int, checkpoint_step: int
) -> WholeSnapshot[Where] | None:
    """The one to resume from, given every label that the job's hosts have. A newer checkpoint comes first.

    A newer rescue does not. It may have caught the loop in the middle of a turn, which a snapshot never has,
    and the few steps that it is ahead take about as long to do again as it takes to read.
    """
    places: defaultdict[SnapshotName, dict[int, tuple[SlotLabel, list[Where]]]] = defaultdict(dict)
    for where, label in found:
        _, copies = places[label.snapshot].setdefault(label.rank, (label, []))
        copies.append(where)
    name = max((name for name, shares in places.items() if len(shares) == ranks), default=None)
    if name is None or name.step < checkpoint_step:
        return None
    return WholeSnapshot(name, [places[name][rank] for rank in range(ranks)])


# A rank's part.


class Vote(NamedTuple):
    """What a rank says when the ranks meet. All then go by the greatest of each."""

    # Whether it has not written its share of the last snapshot, and whether it is still sending that.
    has_missed: float = False
    is_sending: float = False
    # Whether that share is on its own host only.
    lacks_second: float = False
    # Whether it can keep no snapshots for now, and whether it has only just found that out.
    is_paused: float = False
    has_failed: float = False
    # The turns until it can afford a snapshot, and those that it would then need before the next.
    wait: float = 0
    interval: float = 1


class SlotTurns:
    """When the ranks meet, and what they then write. Each rank has one, and tells it the same."""

    def __init__(self, replica: int) -> None:
        # The quorum of one that snapshots are taken in, or None while another replica holds the state too.
        self.quorum: int | None = None
        # The last snapshot that all ranks are known to have ended well.
        self.whole: SnapshotName | None = None
        self._replica = replica
        # The snapshot that some rank may still be writing or sending.
        self._begun: SnapshotName | None = None
        self._tries = 0
        self._turns_left = 0
        self._saved_step: int | None = None
        self._is_urgent = False

    def resumed_from(self, name: SnapshotName) -> None:
        """That snapshot must stay whole until we have one of our own."""
        self.whole = name

    def is_time_to_meet(self, quorum: int | None, saved_step: int, *, is_alone: bool) -> bool:
        """Call it before each step. `quorum` is None between two quorums."""
        before = self.quorum
        self.quorum = (quorum or before) if is_alone else None
        # A snapshot goes with each checkpoint, or else a crash soon after would be resumed from the disk.
        self._is_urgent = self.quorum is not None and self._saved_step not in (None, saved_step)
        self._saved_step = saved_step
        self._turns_left -= 1
        if self.quorum != before or self._is_urgent:
            self._turns_left = 0
        return self.quorum is not None and self._turns_left <= 0

    def decide(self, votes: Vote, step: int) -> SnapshotName | None:
        """The snapshot to take now, if any."""
        assert self.quorum is not None
        if self._begun and not votes.is_sending:
            if not votes.has_missed:
                self.whole = self._begun
            self._begun = None
        if votes.is_sending or votes.is_paused or (votes.wait and not self._is_urgent):
            self._turns_left = int(min(votes.wait, _LONGEST_WAIT))
            return None
        self._turns_left = int(min(votes.interval, _LONGEST_WAIT))
        self._tries += 1
        slot = 1 - self.whole.slot if self.whole else 0
        self._begun = SnapshotName(self.quorum, self._tries, step, self._replica, slot)
        return self._begun


class SnapshotPace:
    """Spaces one rank's snapshots, so that they take under 2% of its time.

    It goes by medians, so that one slow step or one interrupted copy does not hold the next snapshot back.
    """

    def __init__(self) -> None:
        self.is_small = True
        self._turns: deque[float] = deque(maxlen=5)
        # What each of the latest snapshots has cost, with the meetings that followed it.
        self._costs: deque[float] = deque(maxlen=5)
        self._trained = 0.0

    def turn_ended(self, seconds: float) -> None:
        self._turns.append(seconds)
        self._trained += seconds

    def taken(self, size: int, seconds: float) -> None:
        """A share of so many bytes has been written."""
        self.is_small = size <= SMALL_BYTES
        self._costs.append(seconds)
        self._trained = 0.0

    def spent(self, seconds: float) -> None:
        """Something else has been done for that share."""
        if self._costs:
            self._costs[-1] += seconds

    @property
    def wait(self) -> int:
        """The turns until this rank can afford a snapshot."""
        return 0 if self.is_small else self.turns_in(self._seconds_between - self._trained)

    @property
    def interval(self) -> int:
        """The turns that this rank needs between two snapshots."""
        turns = self.turns_in(self._seconds_between)
        return min(turns, 2) if self.is_small else turns

    def turns_in(self, seconds: float) -> int:
        """How many turns of the loop it takes to fill so many seconds."""
        if seconds <= 0:
            return 0
        return math.ceil(seconds / max(statistics.median(self._turns or [seconds]), 1e-6))

    @property
    def _seconds_between(self) -> float:
        return statistics.median(self._costs or [0.0]) * _MARGIN / _OVERHEAD
