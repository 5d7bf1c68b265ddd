"""Each failure, followed from its culprit through the supervisors' decisions to its recovery.

One failure shows in several events: its ranks' exits, their group's exit, an `incident`, a decision, and
perhaps the exits of the supervisors above. They may come in any order, and all add to one `IncidentState`:

    open         the first of those events has come
    decided      a supervisor has restarted the child, or has given up and so made the failure its own
    recovered    the child runs again or, if it is a replica, trains again
    overtaken    the child failed again before it had recovered, and a later incident takes over

Totals cover every failure of a run. Memory is bounded, so only the latest are kept one by one.
"""

import re
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import TypeVar

from otptorch.journal import events
from otptorch.journal.causes import Cause, Exited, Party, Preempted

INCIDENTS_KEPT = 1000
_GROUPS_KEPT = 200
_VICTIMS_KEPT = 64
# This bounds each table of failures that wait for a further event. For a temporary child, none may come.
_PENDING_KEPT = 1024
_NUMBER = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?")
# These injected faults end no process, so a failure that follows one is not its doing.
_HARMLESS_FAULTS = ("abort", "slow", "throttle", "controller", "controller-freeze")

K = TypeVar("K")
Decision = events.RestartDecided | events.SupervisorGaveUp


def replica_of(event: events.Event) -> int | None:
    """The replica whose training this event bears on. What befalls a standby leaves its replica training."""
    below_replica = event.path.rpartition("/replica-")[2]
    if "/standby" in below_replica:
        return None
    return event.replica


@dataclass(eq=False, slots=True)
class IncidentState:
    """One failure, and what has come of it so far. `RunState.incidents` lists them.

    These attributes are public. Any other may change. Moments are seconds since the epoch.

    Attributes:
        number: What `otptorch why` calls it, counting from 1.
        at: The moment when it was found.
        culprit: Who failed.
        cause: Why. It is None for a permanent child that returned.
        injected: The kind of fault that was injected to cause it, or None.
        recovered_at: The moment when the child was back, or None.
        cost: The seconds that it took from training, summed over all replicas.
        steps_discarded: The steps that had to be done again.
    """

    number: int
    at: float
    # The path of the child that failed. For a rank, that is its whole group.
    path: str
    attempt: int | None
    culprit: Party
    cause: Cause | None
    group: "IncidentGroup" = field(init=False, repr=False)
    # A permanent child that returns has not failed, but it counts as an incident since it costs a restart.
    has_returned: bool = False
    injected: str | None = None
    # The last step that its job had committed.
    step: int = 0
    victims: list[Party] = field(default_factory=list)
    victim_count: int = 0
    stacks: dict[str, str] = field(default_factory=dict)
    decisions: list[Decision] = field(default_factory=list)
    heal: events.HealFinished | None = None
    restored: events.Restored | None = None
    new_hosts: list[str] = field(default_factory=list)
    recovered_at: float | None = None
    # The number of the failure that came before this one had recovered.
    overtaken_by: int | None = None
    steps_discarded: int = 0
    # The seconds that the failed child lost, by what it was doing.
    lost: dict[str, float] = field(default_factory=dict)
    # How long the other replicas stood still.
    stall: float = 0.0
    cost: float = 0.0

    def add_lost_time(self, activity: str, seconds: float) -> None:
        """Counts time that the failed child itself spent on `activity`."""
        self.lost[activity] = self.lost.get(activity, 0.0) + seconds
        self.add_cost(seconds)

    def add_cost(self, seconds: float) -> None:
        self.cost += seconds
        self.group.cost += seconds

    def add_discarded_steps(self, steps: int) -> None:
        self.steps_discarded += steps
        self.group.steps_discarded += steps


@dataclass(eq=False, slots=True)
class IncidentGroup:
    """Failures of one kind, which differ only in their numbers: which replica, which step, which address."""

    first: IncidentState
    last: IncidentState
    count: int = 0
    injected: int = 0
    cost: float = 0.0
    steps_discarded: int = 0
    # How many there were in each replica, or at each path outside a replica.
    places: Counter[str] = field(default_factory=Counter)
    # Once a run has too many kinds, one mixed group takes all the rest.
    is_mixed: bool = False


def _remember(pending: dict[K, IncidentState], key: K, incident: IncidentState) -> None:
    """Adds it as the newest entry, and forgets the oldest if there are too many."""
    pending.pop(key, None)
    pending[key] = incident
    if len(pending) > _PENDING_KEPT:
        del pending[next(iter(pending))]


def _kind_of(incident: IncidentState) -> tuple[str, str]:
    """The path and the cause without their numbers. An exit code stays, since each means something else."""
    cause = str(incident.cause)
    if not isinstance(incident.cause, Exited):
        cause = _NUMBER.sub("#", cause)
    return _NUMBER.sub("#", incident.path), cause


class IncidentLog:
    """All the incidents of one run. Each `on_` method takes one kind of event."""

    def __init__(self) -> None:
        self.count = 0
        self.recent: deque[IncidentState] = deque(maxlen=INCIDENTS_KEPT)
        self.groups: dict[tuple[str, str] | None, IncidentGroup] = {}
        # Injected faults and preemptions are not counted here, since they say nothing against a host.
        self.failures_by_host: Counter[str] = Counter()
        # An `incident` event may come before its child's exit or after its restart. The attempt ties them.
        self._by_attempt: dict[tuple[str, int | None], IncidentState] = {}
        # The last fault that was injected at each path, until a failure there claims it.
        self._faults: dict[str, events.FaultInjected] = {}
        # The exits that a supervisor has yet to answer, by its path and then by the child's name.
        self._undecided: dict[str, dict[str, IncidentState]] = {}
        # Failed children that are not replicas, by path, until they start again.
        self._down: dict[str, IncidentState] = {}

    def on_fault_injected(self, event: events.FaultInjected) -> None:
        """Remembers the fault, so that the failure which follows can be marked as injected."""
        if event.kind in _HARMLESS_FAULTS:
            return
        path = event.path
        if event.rank is not None:
            # A rank fails together with its group, so the incident will have the group's path.
            path = path.rpartition("/")[0]
        self._faults[path] = event

    def on_incident(self, event: events.Incident, now: float) -> IncidentState:
        """Adds the culprit and the victims to that attempt's incident, which it opens if need be."""
        incident = self._by_attempt.get((event.path, event.attempt))
        if incident is None:
            incident = self._open(event, event.cause, now)
        if event.culprit.host and not incident.culprit.host and not incident.injected:
            self.failures_by_host[event.culprit.host] += 1
        incident.culprit = event.culprit
        incident.stacks = event.stacks
        incident.victims = event.victims[:_VICTIMS_KEPT]
        incident.victim_count = len(event.victims)
        incident.add_discarded_steps(event.steps_discarded)
        return incident

    def on_child_failed(self, event: events.ChildExited, now: float) -> IncidentState | None:
        """Returns None for a rank, because the exit of its group comes next and stands for it."""
        incident = self._by_attempt.get((event.path, event.attempt))
        if incident is None:
            incident = self._take_escalated(event.path, event.cause)
        if incident is None:
            if event.rank is not None:
                return None
            incident = self._open(event, event.cause, now)
        supervisor, _, name = event.path.rpartition("/")
        _remember(self._undecided.setdefault(supervisor, {}), name, incident)
        return incident

    def on_restart_decided(self, event: events.RestartDecided, now: float) -> None:
        """Adds the decision to the failure that it answers."""
        incident = self._undecided.get(event.path, {}).pop(event.child, None)
        if incident is None and event.counts:
            # No failure is waiting, so a permanent child has ended by itself, without an error.
            exit = events.ChildExited("normal", None, path=f"{event.path}/{event.child}")
            incident = self._open(exit, None, now)
            incident.has_returned = True
        if incident:
            incident.decisions.append(event)

    def on_gave_up(self, event: events.SupervisorGaveUp, now: float) -> IncidentState:
        """Returns the failure that the supervisor has given up over. Its own exit will add to that too."""
        incident = self._take_escalated(event.path, event.cause)
        if incident is None:
            incident = self._open(event, event.cause, now)
        incident.decisions.append(event)
        _remember(self._by_attempt, (event.path, event.attempt), incident)
        return incident

    def on_child_started(self, event: events.ChildStarted, now: float) -> None:
        """A child that is not a replica has recovered as soon as it runs again."""
        # A new child may take a deleted one's name, and count its attempts from 1 again.
        self._by_attempt.pop((event.path, event.attempt), None)
        incident = self._down.pop(event.path, None)
        if incident:
            incident.recovered_at = now
            incident.lost["restarting"] = now - incident.at

    def _take_escalated(self, supervisor: str, cause: Cause | None) -> IncidentState | None:
        """The latest unanswered failure of a child, if the supervisor itself now ends with that cause."""
        undecided = self._undecided.get(supervisor, {})
        for name in reversed(undecided):
            if undecided[name].cause == cause:
                return undecided.pop(name)
        return None

    def _open(self, event: events.Event, cause: Cause | None, now: float) -> IncidentState:
        """Begins the incident of the child that `event` is about."""
        self.count += 1
        replica = replica_of(event)
        incident = IncidentState(
            self.count, now, event.path, event.attempt, Party(event.path, replica), cause
        )
        fault = self._faults.pop(event.path, None)
        if fault and fault.attempt == event.attempt and not isinstance(cause, Preempted):
            incident.injected = fault.kind
        self.recent.append(incident)
        _remember(self._by_attempt, (event.path, event.attempt), incident)
        self._add_to_group(incident)

        # A replica has recovered only once it trains, which its JobState sees. We watch for all others.
        if replica is None:
            earlier = self._down.get(event.path)
            if earlier:
                earlier.overtaken_by = incident.number
            _remember(self._down, event.path, incident)
        return incident

    def _add_to_group(self, incident: IncidentState) -> None:
        kind: tuple[str, str] | None = _kind_of(incident)
        if kind not in self.groups and len(self.groups) >= _GROUPS_KEPT:
            kind = None
        if kind not in self.groups:
            self.groups[kind] = IncidentGroup(incident, incident, is_mixed=kind is None)
        group = self.groups[kind]
        incident.group = group
        group.last = incident
        group.count += 1
        if incident.injected is not None:
            group.injected += 1
        if incident.culprit.replica is None:
            group.places[incident.path] += 1
        else:
            group.places[f"replica-{incident.culprit.replica}"] += 1
