"""One incident for each failure, with what it cost the other replicas."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import trio

from otptorch.journal.causes import Party, Preempted
from otptorch.journal.events import ChildExited, Incident
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.tree.node import Shared

# The longest that an incident is held back for the survivors' news.
_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class _OpenIncident:
    """An incident that has not been journalled yet, and the survivors whose news it waits for."""

    incident: Incident
    emit: Callable[[Incident], None]
    awaited: set[ReplicaAttempt]


def _party(exit: ChildExited) -> Party:
    return Party(exit.path, exit.replica, exit.rank, exit.host, exit.pid)


class Incidents:
    """Holds each incident back until it can say what the failure has cost.

    A script's survivors may lose the step that they were in, and say so only when their sync has failed. A
    Replica's survivors lose none, so its incidents name no survivors, and are journalled at once.
    """

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._open: list[_OpenIncident] = []
        # The steps that a survivor has discarded before the failure that caused it has been reported.
        self._early: dict[ReplicaAttempt, int] = {}

    def report(
        self, incident: Incident, emit: Callable[[Incident], None], survivors: set[ReplicaAttempt]
    ) -> None:
        """Call `emit` once each survivor's sync has ended, or after a short wait for that."""
        entry = _OpenIncident(incident, emit, set(survivors))
        self._open.append(entry)
        self._shared.spawn(self._close_later, entry)
        for attempt in survivors & self._early.keys():
            self.synced(attempt, discarded=self._early.pop(attempt))
        if not survivors:
            self._close(entry)

    def report_missed(self, job: str) -> None:
        """Journal the incidents that an earlier controller was holding back when it was lost.

        They are rebuilt from the ranks' exits, which do not say what steps were discarded.
        """
        past = self._shared.past
        exits_by_parent: defaultdict[str, list[ChildExited]] = defaultdict(list)
        for exit in past.latest_beneath(ChildExited, job):
            if exit.rank is not None:
                exits_by_parent[exit.path.rpartition("/")[0]].append(exit)
        for path, exits in exits_by_parent.items():
            end = past.latest(ChildExited, path)
            if not (end and end.cause and end.attempt) or isinstance(end.cause, Preempted):
                continue
            ranks = [exit for exit in exits if exit.attempt == end.attempt]
            culprit = next((exit for exit in ranks if exit.cause == end.cause), None)
            if culprit and not past.has_event(Incident, path, end.attempt):
                victims = [_party(exit) for exit in ranks if exit is not culprit]
                incident = Incident(_party(culprit), victims, end.cause, 0)
                incident.path, incident.attempt, incident.replica = path, end.attempt, end.replica
                self._shared.journal.emit(incident)

    def synced(self, attempt: ReplicaAttempt, *, discarded: int) -> None:
        """A replica's sync has ended, and has cost it `discarded` steps. Those count in the oldest open
        incident.
        """
        waiting = [entry for entry in self._open if attempt in entry.awaited]
        if discarded and waiting:
            waiting[0].incident.steps_discarded += discarded
            waiting[0].incident.victims.append(Party(attempt.group.context.path, attempt.replica))
        elif discarded:
            self._early[attempt] = self._early.get(attempt, 0) + discarded
        else:
            self._early.pop(attempt, None)
        for entry in waiting:
            entry.awaited.remove(attempt)
            if not entry.awaited:
                self._close(entry)

    def forget(self, attempt: ReplicaAttempt) -> None:
        """That attempt has ended, so no incident need wait for it."""
        self.synced(attempt, discarded=0)

    async def _close_later(self, entry: _OpenIncident) -> None:
        await trio.sleep(_WAIT_SECONDS)
        self._close(entry)

    def _close(self, entry: _OpenIncident) -> None:
        if entry in self._open:
            self._open.remove(entry)
            entry.emit(entry.incident)
