"""What the roster of a job of `Replica`s knows of each running attempt."""

from dataclasses import dataclass, field
from typing import NamedTuple

from otptorch.journal.causes import Cause
from otptorch.training.protocol import messages
from otptorch.training.protocol.membership import RosterEntry
from otptorch.training.protocol.progress import Version
from otptorch.tree.budget import Budget

# A reply that keeps a replica busy until it asks again.
ReplicaTask = messages.Heal | messages.Found | messages.SaveLast


class DueFailure(NamedTuple):
    """The rank and the cause for which an attempt will be ended, once it has tried to save."""

    rank: int
    cause: Cause


@dataclass(eq=False)
class ReplicaEntry(RosterEntry):
    """An attempt that has joined waits on a `question`, carries out a `task`, or with neither, trains."""

    join: messages.Join = field(default_factory=lambda: messages.Join(""))
    # The newest version that it is known to hold.
    version: Version | None = None
    question: messages.Ask | None = None
    task: ReplicaTask | None = None
    # The donor of its last heal, until it has been in a quorum since.
    last_donor: int | None = None
    failed_heals: Budget = field(default_factory=lambda: Budget(allowed=4))
    # Whether it has yet to answer a `Propose`, and whether it has been sent a `Drain`.
    is_proposing: bool = False
    is_draining: bool = False
    # While this is set, the attempt counts as no holder, and no quorum forms.
    due_failure: DueFailure | None = None
    # Whether it has been sent a `Rescue`, which has neither ended nor timed out.
    is_rescuing: bool = False
    # As in its last `Committed`.
    slowness: float = 1.0

    @property
    def will_leave(self) -> bool:
        """Whether it has been told to go, or has asked to."""
        return self.is_draining or bool(self.question and self.question.leaves)

    @property
    def is_aligned(self) -> bool:
        """Whether it waits, and its loop has missed no turn. Such a one is the better writer and donor."""
        return self.question is not None and self.question.is_aligned
