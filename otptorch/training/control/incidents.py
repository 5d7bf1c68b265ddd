"""One incident for each failure, with what it cost the other replicas."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from otptorch.journal.causes import Party
from otptorch.journal.events import Incident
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
