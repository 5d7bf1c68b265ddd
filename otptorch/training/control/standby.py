"""A second set of a replica's ranks, which has run the user's set-up and waits to be its next attempt.

The roster and the Lighthouse know nothing of it until it is promoted.
"""

from dataclasses import KW_ONLY, dataclass, replace

import trio
from msgspec import structs

from otptorch.journal import events
from otptorch.runtime import link
from otptorch.runtime.group import Group
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild
from otptorch.training.control.coordinator import Coordinator
from otptorch.training.protocol import messages
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context


@dataclass(frozen=True, eq=False)
class Standby(ProcessChild):
    """The child spec that keeps one replica's standby ready, and starts another whenever one has been used.

    A standby holds no state, so it gets no time to stop.
    """

    coordinator: Coordinator
    replica: int
    _: KW_ONLY
    shutdown: float = 0.0

    async def run(self, context: Context) -> Exit:
        context.started()
        slot = self.coordinator.standby_slots[self.replica]
        while True:
            attempt = await slot.next_attempt()
            group = _StandbyRanks(context, self.coordinator, self.replica, attempt)
            slot.fill(group)
            try:
                outcome = await group.run()
            finally:
                slot.empty()
            # That was one standby's outcome. This child goes on, to start the next.
            context.outcome = None
            # The ranks that train report a lost or preempted host, once they have drained.
            if outcome.spoils_allocation:
                return context.exit("normal")
            if not group.is_released or outcome.failed:
                return outcome


class _StandbyRanks(Group):
    """One standby's ranks, from their start until they are promoted or ended.

    `attempt` is the number of the attempt that they are to become.
    """

    # A standby holds no state, so a controller that takes over starts another.
    can_be_inherited = False

    def __init__(self, context: Context, coordinator: Coordinator, replica: int, attempt: int) -> None:
        job = coordinator.job
        super().__init__(context, replace(job.program, echo=False), size=job.ranks, store=coordinator.store)
        self._is_finished = False
        self._coordinator = coordinator
        self._replica = replica
        self._attempt = attempt
        self._began = trio.current_time()
        # The ranks that have finished their set-up.
        self._parked: set[Member] = set()

    @property
    def is_released(self) -> bool:
        """Whether we ended this standby on purpose: it was not wanted, or it has grown too old."""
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
                    # A script's place in its data comes from the checkpoint that it read, and no heal
                    # replaces that. So its standby is renewed before that place is far out of date.
                    if self._coordinator.scripted:
                        self._over.deadline = trio.current_time() + self._coordinator.job.timeouts.standby

    def report(self, incident: events.Incident) -> None:
        """Report a standby's failure by its path alone. Its replica has not failed, and trains on."""
        incident.culprit, incident.victims = structs.replace(incident.culprit, replica=None), []
        super().report(incident)

    def finish(self) -> None:
        self._is_finished = True
        super().finish()
