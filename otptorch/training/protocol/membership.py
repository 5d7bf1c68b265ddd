"""Who is in a job, as a state machine with no I/O: `handle` takes an event and returns orders.

This is the part that all jobs share. roster.py adds the protocol of a `Replica`, and script_roster.py that
of an unchanged TorchFT script. Each attempt of a replica passes through these standings:

    SETTING_UP ──> JOINED ──> ADMITTED ──> RELEASED

Invariants:

1. A quorum is exactly the admitted replicas. The Lighthouse proposes it, but a late heartbeat there can
   cost only a retry, and never drops a replica or splits the job.
2. Quorums are numbered here, so their numbers only grow, whatever happens to the Lighthouse.
3. When a member dies or a sync fails, every member is told that the quorum is dissolved.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Generic, TypeVar

from msgspec import Struct

from otptorch.journal.causes import Cause, NoProgress
from otptorch.journal.events import Event, QuorumChanged, QuorumWaiting, SyncFailed
from otptorch.training.protocol import messages
from otptorch.training.protocol.progress import Ending
from otptorch.training.protocol.takeover import Milestones, TookOver
from otptorch.tree.budget import Budget

# Why a replica is ended that has half of a state, when nobody has the rest. It has done no wrong itself.
NO_DONOR_LEFT = NoProgress("no donor is left to complete its state")

# What happens to the roster.


class AttemptStarted(Struct, frozen=True):
    """The tree has started that replica's ranks."""

    replica: int


class Heard(Struct, frozen=True):
    """A rank of that replica's running attempt has sent a message."""

    replica: int
    rank: int
    message: object


class AttemptOver(Struct, frozen=True):
    """`is_final` if the tree will not start that replica again: it has returned, or was told to stop."""

    replica: int
    is_final: bool = False
    has_returned: bool = False


class GatheringOver(Struct, frozen=True):
    """The first quorum has waited long enough for the replicas that are still setting up."""


class StopAsked(Struct, frozen=True):
    """The whole job must drain, or with `replica`, that one alone."""

    replica: int | None = None


class Resized(Struct, frozen=True):
    """From now on the job has so many replicas. Those beyond that number must drain."""

    replicas: int


class ReplicaStalled(Struct, frozen=True):
    """That replica has stood still for too long. With a `cause`, its `rank` is to be ended for it.

    The `doubted` replicas stand still too, so they cannot be relied on to hold the state.
    """

    replica: int
    doubted: Collection[int] = ()
    rank: int = 0
    cause: Cause | None = None


class RescueOverdue(Struct, frozen=True):
    """That replica has not answered a `Rescue` in time."""

    replica: int


class QuorumStuck(Struct, frozen=True):
    """The current quorum cannot go on, although none of its members has died."""


RosterEvent = (
    AttemptStarted
    | Heard
    | AttemptOver
    | GatheringOver
    | StopAsked
    | Resized
    | ReplicaStalled
    | RescueOverdue
    | QuorumStuck
    | TookOver
)


# What the roster orders.


class TellRanks(Struct, frozen=True):
    """Send a message to one rank of each of these replicas, or with None to all of their ranks."""

    replicas: Sequence[int]
    message: object
    rank: int | None = 0


class Note(Struct, frozen=True):
    """Write an event to the journal, as the job's or as that replica's or rank's."""

    event: Event
    replica: int | None = None
    rank: int | None = None


class Vouch(Struct, frozen=True):
    """From now on, tell the Lighthouse that exactly these are alive."""

    ids: Sequence[str]


class DismissAttempt(Struct, frozen=True):
    """End that replica's attempt, which has done no wrong, but is of no more use."""

    replica: int


class FailAttempt(Struct, frozen=True):
    """End that replica's attempt as a failure of that rank, which the tree's restart policy counts."""

    replica: int
    rank: int
    cause: Cause


RosterOrder = TellRanks | Note | Vouch | DismissAttempt | FailAttempt


class Standing(Enum):
    """How far an attempt has come with the roster."""

    SETTING_UP = auto()
    # It is ready to train, but no quorum waits for it yet.
    JOINED = auto()
    # The tree vouches for it, and no quorum forms without it.
    ADMITTED = auto()
    # It will ask for no more quorums.
    RELEASED = auto()


@dataclass(eq=False)
class RosterEntry:
    """What the roster knows of one attempt of one replica."""

    replica: int
    standing: Standing = Standing.SETTING_UP
    id: str = ""
    # The last quorum that it was in.
    quorum: int | None = None
    commits: int = 0
    # Whether it has been let go with the finished model, and runs the code after the loop.
    is_in_epilogue: bool = False
    # The last committed step that it is known to hold, or None if it holds no state.
    step: int | None = None
    # Its syncs that failed in a row: by an error of its own, and with it as the first to notice.
    own_errors: Budget = field(default_factory=lambda: Budget(allowed=4))
    noticed_errors: Budget = field(default_factory=lambda: Budget(allowed=19))
    # The last quorum that an error of its own broke. All of its ranks may report the same one.
    blamed_for: int = 0
    # The share of a step that the job loses to its slowness, although it is dealt less.
    drag: float = 0.0


SomeEntry = TypeVar("SomeEntry", bound=RosterEntry)


class Membership(ABC, Generic[SomeEntry]):
    """What every roster keeps: the attempts, the current quorum, and the budgets of failed syncs."""

    def __init__(self, replicas: int, min_replicas: int) -> None:
        self.replicas = replicas
        self.entries: dict[int, SomeEntry] = {}
        # Those of the last quorum that are still here.
        self.members: set[int] = set()
        # The last step that anyone has committed, or that the job was restored to.
        self.step = 0
        self.steps_left: float | None = None
        self.is_stopping = False
        # How a job of Replicas has ended, once its holders have been released.
        self.ending: Ending | None = None
        self._min_replicas = min_replicas
        # True while the first quorum waits for all replicas to set up.
        self.is_gathering = True
        # The number of the last quorum, and the last number given out for any purpose.
        self._quorum = self._last_number = 0
        self._is_dissolved = True
        # The wait for more replicas that was last journalled, until a quorum forms.
        self._waiting: QuorumWaiting | None = None
        self._orders: list[RosterOrder] = []

    def handle(self, event: RosterEvent) -> list[RosterOrder]:
        """Take one event, and return what must be done about it, in order."""
        match event:
            case Heard(replica, rank, messages.Broken() as report):
                self._sync_failed(self.entries[replica], rank, report)
            case QuorumStuck():
                self._dissolve()
            case _:
                self._handle(event)
        orders, self._orders = self._orders, []
        return orders

    @abstractmethod
    def _handle(self, event: RosterEvent) -> None: ...

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether training has run to its end."""

    @abstractmethod
    def needs(self, replica: int) -> bool:
        """Whether there is any point in starting that replica again."""

    @property
    @abstractmethod
    def milestones(self) -> Milestones:
        """What a later controller's roster must be given, beside the ranks' transcripts."""

    def unfinished(self) -> str | None:
        """Once every attempt has ended: what the job was to do and has not."""
        return None

    @property
    def is_ending(self) -> bool:
        return self.is_stopping or self.is_complete

    @property
    def is_training(self) -> bool:
        """Whether some member of the last quorum has committed a step in its present attempt."""
        return any(self.entries[replica].commits for replica in self.members)

    @property
    def is_short(self) -> bool:
        """Whether replicas are waiting because there are fewer than `min_replicas`."""
        return self._waiting is not None

    @property
    def has_enough(self) -> bool:
        """Whether enough replicas have set up for a quorum."""
        return len(self._with(Standing.JOINED, Standing.ADMITTED)) >= self._min_replicas

    @property
    def can_spare_one(self) -> bool:
        """Whether every replica trains, and the job would train on without one of them."""
        return len(self.members) == self.replicas > self._min_replicas and not self.is_ending

    def is_last_holder(self, replica: int, doubted: Collection[int] = ()) -> bool:
        """Whether ending that replica could lose a committed step."""
        entry = self.entries[replica]
        if entry.step is None or entry.standing is Standing.RELEASED:
            return False
        others = (other for other in self._holders() if other is not entry and other.replica not in doubted)
        return all((other.step or 0) < entry.step for other in others)

    def _holders(self) -> list[SomeEntry]:
        """The admitted replicas that hold a state, of whatever step."""
        return [entry for entry in self._with(Standing.ADMITTED) if entry.step is not None]

    def _with(self, *standings: Standing) -> list[SomeEntry]:
        return [entry for entry in self.entries.values() if entry.standing in standings]

    def _tell(self, entry: RosterEntry, message: object, *, rank: int | None = 0) -> None:
        self._orders.append(TellRanks([entry.replica], message, rank))

    def _fail(self, entry: SomeEntry, rank: int, cause: Cause) -> None:
        self._orders.append(FailAttempt(entry.replica, rank, cause))

    def _vouch(self) -> None:
        """Bring the Lighthouse's idea of who is alive into line with who is admitted."""
        self._orders.append(Vouch([entry.id for entry in self._with(Standing.ADMITTED)]))

    def _next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def _form_quorum(self, entries: Sequence[SomeEntry]) -> None:
        """Make these attempts the next quorum, and journal that. The caller tells them."""
        self._quorum = self._next_number()
        self._is_dissolved = False
        self._waiting = None
        self.members = {entry.replica for entry in entries}
        for entry in entries:
            entry.quorum = self._quorum
        self._orders.append(Note(QuorumChanged(self._quorum, sorted(self.members))))

    def _recall_quorum(
        self, event: TookOver, number: int, replicas: Collection[int], *, is_whole: bool
    ) -> None:
        """After a takeover, take up the last quorum that any rank was told of.

        It goes on only if it `is_whole`, which says that all of its members are known to train in it.
        """
        self._quorum = number
        self._last_number = event.last_number(number)
        admitted = self._with(Standing.ADMITTED)
        self.members = {entry.replica for entry in admitted if entry.quorum == number}
        self._is_dissolved = not (number and is_whole) or event.is_broken(number)
        if number and self._is_dissolved:
            # A replica may be in an older quorum, or have been spared the news of this one's end.
            told = sorted(entry.replica for entry in admitted if entry.quorum)
            self._orders.append(TellRanks(told, messages.Dissolve(number), rank=None))
        if not self.is_ending and not self.entries.keys() >= set(replicas):
            self._orders.append(Note(QuorumChanged(self._next_number(), sorted(self.members))))
        self._vouch()

    def _note_too_few(self, entries: Sequence[SomeEntry], fewest: int = 0) -> None:
        """Journal that these replicas wait for more, unless that very wait has been journalled already."""
        participants = sorted(entry.replica for entry in entries)
        if self._waiting is None or self._waiting.participants != participants:
            self._waiting = QuorumWaiting(participants, fewest or self._min_replicas)
            self._orders.append(Note(self._waiting))

    def _release(self, entry: SomeEntry) -> None:
        """No quorum waits for that attempt any more."""
        entry.standing = Standing.RELEASED
        if entry.replica in self.members:
            self.members.remove(entry.replica)
            if not self.is_ending:
                # The others may not meet again for a whole round, but the journal should know now.
                self._orders.append(Note(QuorumChanged(self._next_number(), sorted(self.members))))

    def _remove(self, replica: int) -> SomeEntry:
        """Forget an attempt that has ended, and free the members who may be waiting for it."""
        entry = self.entries.pop(replica)
        self._release(entry)
        if entry.quorum == self._quorum:
            self._dissolve()
        self._vouch()
        return entry

    def _dissolve(self) -> None:
        """Free everyone who is waiting inside the current quorum."""
        if not self._is_dissolved:
            self._is_dissolved = True
            self._orders.append(TellRanks(sorted(self.members), messages.Dissolve(self._quorum), rank=None))

    def _committed(self, entry: SomeEntry, step: int) -> None:
        """That attempt has committed a step, so its earlier failed syncs no longer count against it."""
        self.step = max(self.step, step)
        entry.step = step
        entry.commits += 1
        entry.own_errors.refill()
        entry.noticed_errors.refill()

    def _sync_failed(self, entry: SomeEntry, rank: int, report: messages.Broken) -> None:
        """Dissolve the quorum so that all try again, and end a replica whose syncs fail too often."""
        is_within_budget = True
        if report.own and report.quorum > entry.blamed_for:
            entry.blamed_for = report.quorum
            is_within_budget &= entry.own_errors.spend()
        if report.quorum == self._quorum and not self._is_dissolved:
            self._orders.append(Note(SyncFailed(report.error, report.own), entry.replica, rank))
            is_within_budget &= entry.noticed_errors.spend()
            self._dissolve()
        if report.quorum != self._quorum or entry.replica not in self.members:
            # This rank is in an older quorum, whose dissolution it may have missed. Tell it again.
            self._tell(entry, messages.Dissolve(report.quorum), rank=rank)
        if not is_within_budget:
            self._fail(entry, rank, NoProgress(f"its syncs keep failing, last with {report.error}"))
