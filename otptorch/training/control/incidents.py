"""One incident for each failure, with what it cost the other replicas."""

from collections.abc import Callable
from dataclasses import dataclass

import trio

from otptorch.journal.causes import Party
from otptorch.journal.events import Incident
from otptorch.training.control.roster import Seat
from otptorch.tree.node import Shared

_WAIT_SECONDS = 1.0


@dataclass(eq=False)
class _Open:
    incident: Incident
    emit: Callable[[Incident], None]
    awaited: set[Seat]


class Incidents:
    """A script's survivors may lose the step that they were in. Its incident waits a moment to count that."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._open: list[_Open] = []
        # What was discarded before the failure that caused it had been reported.
        self._early: dict[Seat, int] = {}

    def report(self, incident: Incident, emit: Callable[[Incident], None], survivors: set[Seat]) -> None:
        self._open.append(entry := _Open(incident, emit, set(survivors)))
        self._shared.spawn(self._close_later, entry)
        for seat in survivors & self._early.keys():
            self.synced(seat, discarded=self._early.pop(seat))
        if not survivors:
            self._close(entry)

    def synced(self, seat: Seat, *, discarded: int) -> None:
        """A replica's sync has ended, well or badly."""
        waiting = [entry for entry in self._open if seat in entry.awaited]
        if discarded and waiting:
            waiting[0].incident.steps_discarded += discarded
            waiting[0].incident.victims.append(Party(seat.group.context.path, seat.replica))
        elif discarded:
            self._early[seat] = self._early.get(seat, 0) + discarded
        else:
            self._early.pop(seat, None)
        for entry in waiting:
            entry.awaited.remove(seat)
            if not entry.awaited:
                self._close(entry)

    def forget(self, seat: Seat) -> None:
        self.synced(seat, discarded=0)

    async def _close_later(self, entry: _Open) -> None:
        await trio.sleep(_WAIT_SECONDS)
        self._close(entry)

    def _close(self, entry: _Open) -> None:
        if entry in self._open:
            self._open.remove(entry)
            entry.emit(entry.incident)
