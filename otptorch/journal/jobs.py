"""The fold's picture of a training job: its quorum, its loss, and where each replica's time went."""

import math
import statistics
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from otptorch.journal import events
from otptorch.journal.causes import Hung
from otptorch.journal.curve import Curve
from otptorch.journal.stories import Story

# `discarded` is the time from a replica's last sync until its failure was found, which includes any hang.
Activity = Literal[
    "starting", "training", "stalled", "discarded", "restarting", "queued", "joining", "healing", "stopped"
]

_PACES_KEPT = 15
# A round is a stall once it takes this many times the usual. With no failure in it, it must be far longer.
_STALL_FACTOR, _QUIET_STALL_FACTOR, _QUIET_STALL_SECONDS = 1.25, 3.0, 5.0


class Span(NamedTuple):
    start: float
    end: float
    activity: Activity


@dataclass(slots=True)
class Leaving:
    """What is known from when a replica leaves the quorum until its failure is told."""

    at: float
    step: int
    discarded: float
    stall: float = 0.0
    stall_cost: float = 0.0


@dataclass(slots=True)
class Lane:
    """One replica, across its attempts and allocations."""

    since: float
    activity: Activity = "starting"
    spans: list[Span] = field(default_factory=list)
    has_committed: bool = False  # Since it last joined.
    # The failure that it is recovering from, or has just recovered from.
    story: Story | None = None
    leaving: Leaving | None = None
    # How much of the current activity its story has been charged for.
    charged: float = 0.0

    def charge_until(self, now: float) -> None:
        if self.story and self.activity not in ("training", "stalled", "stopped"):
            if seconds := now - self.since - self.charged:
                self.story.lose(self.activity, seconds)
            self.charged = now - self.since


class JobState:
    def __init__(self, path: str) -> None:
        self.path = path
        self.status: events.Status | None = None
        self.participants: list[int] = []
        self.quorum_id = 0
        self.step = self.first_step = 0
        self.first_loss: float | None = None
        self.saved_step: int | None = None
        # How many replicas have committed `step`.
        self.commits = 0
        self.lanes: dict[int, Lane] = {}
        # When the number of replicas that train changed, and to what.
        self.headcount: list[tuple[float, int]] = []
        # When healthy replicas stood still.
        self.stalls: list[tuple[float, float]] = []
        # How long it had stood still when it was stopped.
        self.stuck_for = 0.0
        self.trained_from: float | None = None
        self.committed_at: float | None = None
        self._curve = Curve()
        self._loss_sum, self._loss_count, self._earlier_loss = 0.0, 0, math.nan
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._training = 0
        # Seconds a step, in the latest rounds that nothing disturbed.
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        self._round_steps = 0
        self._is_disturbed = False
        self._disturber: Story | None = None
        self._last_story: Story | None = None

    @property
    def loss(self) -> float | None:
        """The replicas' mean, at the latest step for which any gave one."""
        loss = self._loss_sum / self._loss_count if self._loss_count else self._earlier_loss
        return None if math.isnan(loss) else loss

    @property
    def pace(self) -> float | None:
        """Seconds a step, when nothing is wrong."""
        return statistics.median(self._paces) if self._paces else None

    def curve(self) -> list[tuple[float, float, float]]:
        """Time, step and loss."""
        is_known = self._loss_count and self.committed_at is not None
        newest = [(self.committed_at or 0.0, float(self.step), self.loss or 0.0)] if is_known else []
        return self._curve.points() + newest

    def seconds(self, now: float) -> dict[str, float]:
        """The replicas' time since the job first trained, by what it went into."""
        totals: dict[str, float] = dict(self._seconds)
        for lane in self.lanes.values():
            totals[lane.activity] = totals.get(lane.activity, 0.0) + self._counted(lane.since, now)
        if overdue := self.overdue(now):
            cost = overdue * self._survivors()
            totals["training"], totals["stalled"] = totals["training"] - cost, totals.get("stalled", 0) + cost
        return {name: seconds for name, seconds in totals.items() if name != "stopped" and seconds > 0}

    def overdue(self, now: float) -> float:
        """How long the job has been standing still, if its next sync is very late."""
        return self._stall(now, self._round_steps, is_disturbed=False) if self._survivors() else 0.0

    def goodput(self, now: float) -> float | None:
        """The share of that time which went into steps that were kept."""
        seconds = self.seconds(now)
        return seconds.get("training", 0.0) / sum(seconds.values()) if seconds else None

    def rank_started(self, replica: int, now: float, *, needs_quorum: bool) -> None:
        lane = self.lane(replica, now)
        if not needs_quorum and lane.activity != "training":
            self._resume(lane, now)
        elif lane.activity in ("restarting", "queued"):
            self._turn(lane, "joining" if lane.story else "starting", now)

    def replica_started(self, replica: int, now: float) -> None:
        lane = self.lane(replica, now)
        self.status = None
        if lane.activity == "stopped":
            lane.story = None
            self._turn(lane, "restarting", now)

    def queued(self, replica: int, now: float) -> None:
        if (lane := self.lane(replica, now)).activity in ("starting", "restarting"):
            self._turn(lane, "queued", now)

    def granted(self, replica: int, hosts: list[str], now: float) -> None:
        lane = self.lane(replica, now)
        if lane.story:
            lane.story.new_hosts = hosts
        if lane.activity == "queued":
            self._turn(lane, "restarting" if lane.story else "starting", now)

    def quorum(self, event: events.QuorumChanged, now: float) -> None:
        before, after = set(self.participants), set(event.participants)
        self.participants, self.quorum_id, self._is_disturbed = event.participants, event.quorum_id, True
        for replica in before - after:
            if (lane := self.lane(replica, now)).activity == "training":
                self._leave(lane, now, self.committed_at or 0.0)
        for replica in after - before:
            if (lane := self.lane(replica, now)).activity != "training":
                self._resume(lane, now)

    def failed(self, story: Story, *, needs_quorum: bool) -> None:
        """A failure of one of its replicas, or of its Lighthouse."""
        self._is_disturbed, self._disturber, story.step = True, story, self.step
        if (replica := story.culprit.replica) is None:
            return
        self._last_story, lane, now = story, self.lane(replica, story.at), story.at
        self.participants = [other for other in self.participants if other != replica]
        if lane.activity == "training":
            # Of a plain script's work, only the length of a hang is known.
            stuck = story.cause.seconds if isinstance(story.cause, Hung) else 0.0
            self._leave(lane, now, self.committed_at or 0.0 if needs_quorum else now - stuck)
        if leaving := lane.leaving:
            story.at, story.step, story.stall, lane.leaving = leaving.at, leaving.step, leaving.stall, None
            story.lose("discarded", leaving.discarded)
            story.charge(leaving.stall_cost)
        else:
            self._turn(lane, "restarting", now)
            if lane.story:
                lane.story.overtaken_by = story.number
        lane.story = story

    def stopped(self, replica: int, now: float, *, is_told_to: bool) -> None:
        lane = self.lane(replica, now)
        if is_told_to and lane.activity == "training" and (stall := self.overdue(now)):
            # The round that it was stuck in never ended.
            self._turn(lane, "stalled", now - stall)
            self.stuck_for = stall
        self._turn(lane, "stopped", now)
        lane.story = lane.leaving = None

    def healed(self, event: events.HealFinished, now: float) -> None:
        lane = self.lane(event.replica or 0, now)
        if lane.activity not in ("training", "joining", "starting"):
            return
        # A heal between two syncs comes before its quorum. One at a sync began with it.
        is_at_sync = lane.activity == "training" and not lane.has_committed
        if lane.story and lane.story.heal:  # This one is no part of that recovery.
            lane.story, is_at_sync = None, False
        self._turn(lane, "healing", lane.since if is_at_sync else now - event.seconds)
        self._resume(lane, now)
        if lane.story:
            lane.story.heal = event

    def restored(self, event: events.CheckpointRestored) -> None:
        story = self._last_story
        if story:
            story.restored = event
            story.discard(event.steps_discarded)
        redone = self._reclassify("redone", event.steps_discarded * (self.pace or 0.0) * len(self.lanes))
        if story:
            story.charge(redone)
        self._close_step()
        self.step, self.commits = event.step, 0

    def committed(self, event: events.StepCommitted, now: float) -> None:
        if event.step != self.step:
            self._advance(event.step, now)
        self.commits += 1
        if event.loss is not None:
            self._loss_sum += event.loss
            self._loss_count += 1
            if event.step == self.first_step or not self.first_step:
                self.first_step, self.first_loss = event.step, self.loss
        lane = self.lanes.get(event.replica or 0)
        if lane and not lane.has_committed and lane.activity == "training":
            lane.has_committed = True

    def finished(self, event: events.JobFinished, now: float) -> None:
        self.status = event.status
        self.step = max(self.step, event.step)  # The last commits may have been thinned.
        for replica in self.lanes:
            self.stopped(replica, now, is_told_to=event.status != "finished")

    def lane(self, replica: int, now: float) -> Lane:
        return self.lanes.get(replica) or self.lanes.setdefault(replica, Lane(now))

    def _advance(self, step: int, now: float) -> None:
        if self.committed_at is not None and step > self.step:
            steps = self._round_steps = step - self.step
            self._charge_stall(now, self._stall(now, steps, is_disturbed=self._is_disturbed))
            if not self._is_disturbed:
                self._paces.append((now - self.committed_at) / steps)
        self._close_step()
        self.step, self.commits, self.committed_at = step, 0, now
        self._is_disturbed, self._disturber, self.stuck_for = False, None, 0.0

    def _close_step(self) -> None:
        if self._loss_count:
            self._earlier_loss = self._loss_sum / self._loss_count
            self._curve.add(self.committed_at or 0.0, self.step, self._earlier_loss)
            self._loss_sum, self._loss_count = 0.0, 0

    def _stall(self, now: float, steps: int, *, is_disturbed: bool) -> float:
        """What the round under way has taken beyond the usual, if that is a stall."""
        took = now - (self.committed_at or now)
        if not is_disturbed and took <= _QUIET_STALL_SECONDS:
            return 0.0
        usual = (self.pace or math.inf) * steps
        return (
            took - usual if took > (_STALL_FACTOR if is_disturbed else _QUIET_STALL_FACTOR) * usual else 0.0
        )

    def _survivors(self) -> int:
        """The replicas that have been in this round from its start."""
        began = self.committed_at or 0.0
        return sum(lane.activity == "training" and lane.since <= began for lane in self.lanes.values())

    def _charge_stall(self, now: float, stall: float) -> None:
        if stall and (survivors := self._survivors()):
            self.stalls.append((now - stall, now))
            cost = self._reclassify("stalled", stall * survivors)
            if leaving := next((lane.leaving for lane in self.lanes.values() if lane.leaving), None):
                leaving.stall += stall
                leaving.stall_cost += cost
            elif self._disturber:
                self._disturber.stall += stall
                self._disturber.charge(cost)

    def _reclassify(self, activity: str, seconds: float) -> float:
        self._seconds["training"] -= seconds
        self._seconds[activity] += seconds
        return seconds

    def _leave(self, lane: Lane, now: float, kept_until: float) -> None:
        lane.story = None
        began = min(max(lane.since, kept_until), now)
        self._turn(lane, "discarded", began, counted_at=now)
        self._turn(lane, "restarting", now)
        lane.leaving, lane.has_committed = Leaving(now, self.step, now - began), False

    def _resume(self, lane: Lane, now: float) -> None:
        if self.trained_from is None:
            self.trained_from = now
        self._turn(lane, "training", now)
        lane.leaving = None
        if lane.story:
            lane.story.recovered_at = now
            self._disturber = self._disturber or lane.story

    def _turn(self, lane: Lane, activity: Activity, now: float, counted_at: float | None = None) -> None:
        now = max(now, lane.since)
        if now > lane.since:
            lane.spans.append(Span(lane.since, now, lane.activity))
            self._seconds[lane.activity] += self._counted(lane.since, now)
        lane.charge_until(now)
        working = ("training", "stalled", "healing")
        if change := (activity in working) - (lane.activity in working):
            self._training += change
            self.headcount.append((counted_at or now, self._training))
        lane.activity, lane.since, lane.charged = activity, now, 0.0

    def _counted(self, start: float, end: float) -> float:
        return 0.0 if self.trained_from is None else max(0.0, end - max(start, self.trained_from))
