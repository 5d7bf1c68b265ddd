"""What one replica was doing at each moment of a run. jobs.py moves it from one activity to the next.

    starting      its first start, up to its first quorum
    training      it is in the quorum
    stalled       it was in the quorum, in a round that never ended
    discarded     from its last sync until its failure was found, which includes any hang
    restarting    its old processes are being stopped, and new ones started
    queued        it waits for hosts
    joining       its new ranks set up, and wait for a donor
    healing       it receives the state
    stopped       it has ended, and its time no longer counts

A recovery goes from training through discarded, restarting, perhaps queued, joining and healing, back to
training. A replica's spans never overlap and leave no gap, so each of its seconds is counted once.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from otptorch.journal.incidents import IncidentState

Activity = Literal[
    "starting", "training", "stalled", "discarded", "restarting", "queued", "joining", "healing", "stopped"
]


class Span(NamedTuple):
    """A stretch of time that a replica spent on one activity."""

    start: float
    end: float
    activity: Activity


@dataclass(slots=True)
class Departure:
    """A replica can leave the quorum before its failure is told. This holds the costs until then."""

    at: float
    step: int
    discarded_seconds: float
    # How long the others have stood still since, and that time summed over them.
    stall: float = 0.0
    stall_cost: float = 0.0


@dataclass(slots=True)
class ReplicaTimeline:
    """One replica, across its attempts and allocations: its past `spans`, and its `activity` `since` then."""

    since: float
    activity: Activity = "starting"
    spans: list[Span] = field(default_factory=list)
    # Whether it has committed a step since it last joined.
    has_committed: bool = False
    # The failure that it is recovering from, or has just recovered from.
    incident: IncidentState | None = None
    departure: Departure | None = None
    # How many seconds of the current activity are already in that incident's cost.
    charged: float = 0.0

    def charge_until(self, now: float) -> None:
        """Brings the incident's cost up to date, if the replica is still away because of it."""
        if not self.incident or self.activity in ("training", "stalled", "stopped"):
            return
        uncharged = now - self.since - self.charged
        if uncharged:
            self.incident.add_lost_time(self.activity, uncharged)
        self.charged = now - self.since
