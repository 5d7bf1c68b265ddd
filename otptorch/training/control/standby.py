"""A second set of a replica's ranks, which has run the user's set-up and waits to be its next attempt.

It has no seat, so the roster and the Lighthouse know nothing of it until it is promoted.
"""

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING

import trio
from msgspec import structs

from otptorch.journal import events
from otptorch.runtime import link
from otptorch.runtime.group import Group
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild
from otptorch.training.protocol import messages
from otptorch.tree import policy
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context

if TYPE_CHECKING:
    from otptorch.training.control.coordinator import Coordinator

STANDBY = "standby"
# Such as from having no room beside the ranks that train.
_FAILURES_IN_A_ROW = 3


class Bench:
    """Where one replica's standby waits."""

    def __init__(self) -> None:
        self.group: _Waiting | None = None
        self._attempt = 0
        self._is_due = trio.Event()
        self._failures = 0

    def trains(self, attempt: int) -> None:
        """Only now does a standby begin, so that its set-up does not compete with a recovery."""
        self._attempt = attempt
        self._is_due.set()

    async def next_attempt(self) -> int:
        while not self._is_due.is_set():
            await self._is_due.wait()
        return self._attempt + 1

    async def take(self, *, is_wanted: bool) -> Group | None:
        """The standby, for the attempt that begins now. One that will not do is stopped."""
        self._is_due = trio.Event() if self._is_due.is_set() else self._is_due
        if (group := self.group) is None:
            return None
        if is_wanted and group.is_running:
            self._failures = 0
            return group
        group.finish()
        await group.gone.wait()
        return None

    def decide(self) -> policy.Decision:
        """A standby's failures spend none of its replica's budget."""
        self._failures += 1
        return "restart_free" if self._failures < _FAILURES_IN_A_ROW else "stop"


@dataclass(frozen=True, eq=False)
class Standby(ProcessChild):
    coordinator: "Coordinator"
    replica: int
    _: KW_ONLY
    shutdown: float = 0.0

    async def run(self, context: Context) -> Exit:
        context.started()
        bench = self.coordinator.benches[self.replica]
        while True:
            attempt = await bench.next_attempt()
            bench.group = group = _Waiting(context, self.coordinator, self.replica, attempt)
            try:
                outcome = await group.run()
            finally:
                bench.group = None
                group.gone.set()
            context.outcome = None
            if outcome.spoils_allocation:  # That is for the ranks that train to report, after their drain.
                return context.exit("normal")
            if not group.is_released or outcome.failed:
                return outcome


class _Waiting(Group):
    def __init__(self, context: Context, coordinator: "Coordinator", replica: int, attempt: int) -> None:
        job = coordinator.job
        super().__init__(context, replace(job.program, echo=False), size=job.ranks, store=job.store)
        self.gone = trio.Event()
        self._is_finished = False
        self._coordinator = coordinator
        self._replica = replica
        self._attempt = attempt
        self._began = trio.current_time()
        self._parked: set[Member] = set()

    @property
    def is_released(self) -> bool:
        return self._is_finished or trio.current_time() >= self._over.deadline

    async def prepare(self) -> None:
        self._settings = replace(await self._coordinator.settings(self._replica), standby_for=self._attempt)

    def environment(self, rank: int) -> dict[str, str]:
        restarts = {"TORCHELASTIC_RESTART_COUNT": str(self._attempt - 1)}
        return super().environment(rank) | self._coordinator.environment(self._replica) | restarts

    def heard(self, member: Member, message: object) -> None:
        match message:
            case link.Ready():
                member.tell(self._settings)
            case messages.Parked():
                self._parked.add(member)
                if len(self._parked) == len(self.members):
                    self.context.emit(events.StandbyReady(round(trio.current_time() - self._began, 3)))
                    # No heal brings a script's place in its data, which is as old as the checkpoint it read.
                    if self._coordinator.scripted:
                        self._over.deadline = trio.current_time() + self._coordinator.job.timeouts.standby

    def report(self, incident: events.Incident) -> None:
        """By its path alone, since the replica has not failed."""
        incident.culprit, incident.victims = structs.replace(incident.culprit, replica=None), []
        super().report(incident)

    def finish(self) -> None:
        self._is_finished = True
        super().finish()
