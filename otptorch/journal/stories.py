"""Each failure, followed from its culprit through the supervisors' decisions to its recovery."""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TypeVar

from otptorch.journal import events
from otptorch.journal.causes import Cause, Exited, Party, Preempted

# Totals cover every failure. Only this many are remembered one by one.
STORIES_KEPT = 1000
_KINDS_KEPT = 200
_VICTIMS_KEPT = 64
# Of failures that still wait for an incident, a decision or a start. For a temporary child, none may come.
_PENDING_KEPT = 1024
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?")
# Injected faults that end no process.
_HARMLESS = ("abort", "slow")

K = TypeVar("K")
Decision = events.RestartDecided | events.SupervisorGaveUp


def replica_of(event: events.Event) -> int | None:
    """The replica whose training this event bears on. What befalls a standby leaves it training."""
    return (
        None
        if event.replica is None or "/standby" in event.path.rpartition("/replica-")[2]
        else event.replica
    )


@dataclass(eq=False, slots=True)
class Story:
    number: int
    at: float
    # The child that failed, which for a rank is its whole group.
    path: str
    attempt: int | None
    culprit: Party
    cause: Cause | None
    repeats: "Repeats" = field(init=False, repr=False)
    has_returned: bool = False  # It has no cause, and is an incident only for costing a restart.
    injected: str | None = None
    step: int = 0  # Its job's last committed one.
    victims: list[Party] = field(default_factory=list)
    victim_count: int = 0
    stacks: dict[str, str] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    heal: events.HealFinished | None = None
    restored: events.CheckpointRestored | None = None
    new_hosts: list[str] = field(default_factory=list)
    recovered_at: float | None = None
    # The failure that came before it had recovered.
    overtaken_by: int | None = None
    steps_discarded: int = 0
    # Seconds that the failed child lost, by what it was doing.
    lost: dict[str, float] = field(default_factory=dict)
    # How long the other replicas stood still.
    stall: float = 0.0
    # All of it, counting each replica's seconds.
    cost: float = 0.0

    def lose(self, activity: str, seconds: float) -> None:
        self.lost[activity] = self.lost.get(activity, 0.0) + seconds
        self.charge(seconds)

    def charge(self, seconds: float) -> None:
        self.cost += seconds
        self.repeats.cost += seconds

    def discard(self, steps: int) -> None:
        self.steps_discarded += steps
        self.repeats.steps_discarded += steps


@dataclass(eq=False, slots=True)
class Repeats:
    """Failures that differ only in their numbers: which replica, which step, which address."""

    first: Story
    last: Story
    count: int = 0
    injected: int = 0
    cost: float = 0.0
    steps_discarded: int = 0
    places: Counter[str] = field(default_factory=Counter)
    is_mixed: bool = False


def _keep(pending: dict[K, Story], key: K, story: Story) -> None:
    pending.pop(key, None)
    pending[key] = story
    if len(pending) > _PENDING_KEPT:
        del pending[next(iter(pending))]


class Stories:
    def __init__(self) -> None:
        self.count = 0
        self.recent: deque[Story] = deque(maxlen=STORIES_KEPT)
        self.repeats: dict[object, Repeats] = {}
        # Failures by host, without those that were injected or announced.
        self.hosts: Counter[str] = Counter()
        # By path and attempt. An incident may come before its child's exit, or after its restart.
        self._by_attempt: dict[tuple[str, int | None], Story] = {}
        self._faults: dict[str, events.FaultInjected] = {}
        # By supervisor and then child: exits that it has not answered.
        self._undecided: dict[str, dict[str, Story]] = {}
        self._down: dict[str, Story] = {}

    def fault(self, event: events.FaultInjected) -> None:
        if event.kind not in _HARMLESS:
            self._faults[event.path if event.rank is None else event.path.rpartition("/")[0]] = event

    def incident(self, event: events.Incident, now: float) -> Story:
        story = self._by_attempt.get((event.path, event.attempt)) or self._open(event, event.cause, now)
        if event.culprit.host and not story.culprit.host and not story.injected:
            self.hosts[event.culprit.host] += 1
        story.culprit, story.stacks = event.culprit, event.stacks
        story.victims, story.victim_count = event.victims[:_VICTIMS_KEPT], len(event.victims)
        story.discard(event.steps_discarded)
        return story

    def failed(self, event: events.ChildExited, now: float) -> Story | None:
        story = self._by_attempt.get((event.path, event.attempt)) or self._passed_up(event.path, event.cause)
        if story is None and event.rank is not None:  # One of a group, whose own exit comes next.
            return None
        story = story or self._open(event, event.cause, now)
        parent, _, name = event.path.rpartition("/")
        _keep(self._undecided.setdefault(parent, {}), name, story)
        return story

    def restarting(self, event: events.RestartDecided, now: float) -> None:
        story = self._undecided.get(event.path, {}).pop(event.child, None)
        if story is None and event.counts:  # A permanent child has ended by itself, without an error.
            story = self._open(
                events.ChildExited("normal", None, path=f"{event.path}/{event.child}"), None, now
            )
            story.has_returned = True
        if story:
            story.decisions.append(event)

    def gave_up(self, event: events.SupervisorGaveUp, now: float) -> Story:
        story = self._passed_up(event.path, event.cause) or self._open(event, event.cause, now)
        story.decisions.append(event)
        _keep(self._by_attempt, (event.path, event.attempt), story)
        return story

    def started(self, event: events.ChildStarted, now: float) -> None:
        self._by_attempt.pop((event.path, event.attempt), None)  # A deleted child's name may be used again.
        if story := self._down.pop(event.path, None):
            story.recovered_at = now
            story.lost["restarting"] = now - story.at

    def _passed_up(self, supervisor: str, cause: Cause | None) -> Story | None:
        """The child's failure that a supervisor has made its own."""
        undecided = self._undecided.get(supervisor, {})
        name = next((name for name in reversed(undecided) if undecided[name].cause == cause), None)
        return None if name is None else undecided.pop(name)

    def _open(self, event: events.Event, cause: Cause | None, now: float) -> Story:
        self.count += 1
        replica = replica_of(event)
        story = Story(self.count, now, event.path, event.attempt, Party(event.path, replica), cause)
        fault = self._faults.pop(event.path, None)
        if fault and fault.attempt == event.attempt and not isinstance(cause, Preempted):
            story.injected = fault.kind
        self.recent.append(story)
        _keep(self._by_attempt, (event.path, event.attempt), story)
        self._group(story)
        if replica is None:  # A replica is back only once it trains, which its job sees.
            if earlier := self._down.get(event.path):
                earlier.overtaken_by = story.number
            _keep(self._down, event.path, story)
        return story

    def _group(self, story: Story) -> None:
        cause = str(story.cause) if isinstance(story.cause, Exited) else _NUMBER.sub("#", str(story.cause))
        key: object = _NUMBER.sub("#", story.path), cause
        if key not in self.repeats and len(self.repeats) >= _KINDS_KEPT:
            key = None
        if key not in self.repeats:
            self.repeats[key] = Repeats(story, story, is_mixed=key is None)
        story.repeats = repeats = self.repeats[key]
        repeats.last = story
        repeats.count += 1
        repeats.injected += story.injected is not None
        replica = story.culprit.replica
        repeats.places[story.path if replica is None else f"replica-{replica}"] += 1
