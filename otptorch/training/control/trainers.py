"""A replica's ranks, as one child: they start together, fail together and restart together."""

import signal
from dataclasses import dataclass, replace

import trio

from otptorch.journal import events
from otptorch.journal.causes import Hung, LostHost
from otptorch.runtime import link, wire
from otptorch.runtime.group import Group
from otptorch.runtime.member import Member
from otptorch.runtime.placement import Machine
from otptorch.runtime.process import ProcessChild
from otptorch.training.control.coordinator import Coordinator
from otptorch.training.control.gpu_check import check_hosts
from otptorch.training.control.roster import Seat
from otptorch.training.protocol import messages
from otptorch.training.settings import RankSettings
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context

# After a failure, what a plain script's other ranks get between SIGTERM and SIGKILL, as under torchrun.
_VICTIM_GRACE = 30.0


@dataclass(frozen=True, eq=False)
class Trainers(ProcessChild):
    coordinator: Coordinator
    replica: int

    async def run(self, context: Context) -> Exit:
        context.started()  # Finding hosts and setting up take long, and must hold up no other replica.
        roster = self.coordinator.roster
        if not self.coordinator.plain:
            await roster.beacon.lit.wait()
        # With no peer to heal from, a script must read its newest checkpoint, and so set up again.
        is_wanted = not roster.is_ending and (roster.is_training or not self.coordinator.scripted)
        standby = await self.coordinator.benches[self.replica].take(is_wanted=is_wanted)
        if roster.is_ending:
            return context.exit("normal")
        ranks = _Ranks(context, self.coordinator, self.replica)
        if standby:
            ranks.adopt(standby)
        outcome = await ranks.run()
        self.coordinator.recoveries[self.replica].stopped()
        return outcome


class _Ranks(Group):
    def __init__(self, context: Context, coordinator: Coordinator, replica: int) -> None:
        job = coordinator.job
        super().__init__(context, job.program, size=job.ranks, store=job.store)
        self._coordinator = coordinator
        self._roster = coordinator.roster
        self._record = coordinator.escalation.records[replica]
        self._record.begin_attempt()
        self._has_peers = self._roster.is_training
        self._batches = coordinator.batches[replica][0] if self._has_peers else 0
        self._settings: RankSettings
        self._recovery = coordinator.recoveries[replica]
        self._heals: list[messages.Healed] = []
        self._heard_at: dict[Member, float] = {}
        self._unsynced_steps = 0
        self._is_draining = False
        self._survivors: set[Seat] = set()
        self.seat = self._roster.seats[replica] = Seat(replica, self)

    def adopt(self, other: Group) -> None:
        super().adopt(other)
        self._recovery.started()
        self.seat.tell(messages.Promoted(self._batches))
        for member in self.members:  # One that froze while it waited will send none of its own.
            self._coordinator.hangs.hear(member, messages.Pulse())

    async def prepare(self) -> None:
        settings = await self._coordinator.settings(self.seat.replica)
        self._settings = replace(settings, has_peers=self._has_peers, batches=self._batches)
        if not self.members:  # A standby's memory would pass for a leak.
            await check_hosts(self.context, self._coordinator.job, settings.gpus, self.fail)

    def environment(self, rank: int) -> dict[str, str]:
        return super().environment(rank) | self._coordinator.environment(self.seat.replica)

    def heard(self, member: Member, message: object) -> None:
        coordinator, seat = self._coordinator, self.seat
        if self._roster.seats.get(seat.replica) is not seat and not isinstance(message, events.Event):
            return
        match message:
            case link.Ready():
                self._recovery.started()
                member.tell(self._settings)
            case messages.Pulse():
                coordinator.hangs.hear(member, message)
                self._heard_at[member] = trio.current_time()
                self._unsynced_steps = self._unsynced_steps if member.rank else message.unsynced_steps
            case wire.Ended():
                coordinator.hangs.forget([member] if member.cause is None else [])
            case messages.Joining():
                self._roster.joining(seat, member, message)
            case messages.Ratify():
                self._roster.ratify(member, message)
            case messages.Broken():
                self._roster.broken(seat, member, message)
            case messages.Discarded(steps):
                coordinator.incidents.synced(seat, discarded=steps)
            case messages.Healed():
                self._healed(message)
            case messages.Lends() | messages.FindDonor() | messages.Borrowing():
                coordinator.loans.hear(seat, member, message)
            case messages.Left(done):
                self._record.had_finished |= done
                self._roster.left(seat, done=done)
            case messages.Warned():
                self.preempt()
            case events.Event():
                self._record_event(message)

    def _record_event(self, event: events.Event) -> None:
        roster = self._roster
        match event:
            case events.StepCommitted():
                roster.committed(self.seat, event.step, event.round)
                self._unsynced_steps = 0
                self._recovery.clear()
                self._coordinator.batches[self.seat.replica].append(event.batches or 0)
                self._coordinator.benches[self.seat.replica].trains(self.context.attempt)
                self._record.committed(event.step)
                self._coordinator.incidents.synced(self.seat, discarded=0)
            case events.CheckpointRestored(phases={"quorum": waited, "transfer": seconds}):
                event.phases = self._recovery.healed(waited, seconds)
                roster.step, roster.round = event.step, 0
        self.context.emit(event)

    def _healed(self, heal: messages.Healed) -> None:
        self._heals.append(heal)
        if len(self._heals) < len(self.members):
            return
        heals, self._heals = self._heals, []
        slowest = max(heals, key=lambda each: each.seconds)
        phases = self._recovery.healed(slowest.waited, slowest.seconds)
        size = sum(each.bytes for each in heals)
        transport = "+".join(sorted({way for each in heals for way in each.transport.split("+")}))
        self.context.emit(
            events.HealFinished(slowest.donor, slowest.step, size, phases["transfer"], phases, transport)
        )

    async def drain(self) -> None:
        self._is_draining = True
        if self._coordinator.scripted:  # It gets the signal, and the grace to do as it likes.
            if self.context.shared.service(Machine).stopped_by == signal.SIGUSR1:
                self.stop_signal = signal.SIGUSR1
            if self._has_peers and not self.seat.commits:
                self.grace = 0  # It has nothing of its own to save, and may hold half of a heal.
            return
        if self.seat in self._roster.members or self.seat.has_left:
            self.seat.tell(messages.Drain(whole_job=False, seconds=self.grace))
            try:
                for member in self.members:
                    await member.ended.wait()
            except trio.Cancelled:
                self.context.emit(events.StopOverdue(self.grace))
                raise
        self.grace = 0

    def ending(self) -> None:
        self._coordinator.hangs.forget(self.members)
        if self.seat in self._roster.members and self._coordinator.scripted:
            self._survivors = self._roster.members - {self.seat}
        if self.seat.is_doomed:  # Whatever the moment, this is no fault of the code after the loop.
            self._record.last_step, self._record.had_finished = None, False
        has_returned = self.members and all(m.ended.is_set() and not m.cause for m in self.members)
        if has_returned and not self._is_draining:
            self._roster.end(complete=True)
        self._roster.remove(self.seat)
        self._coordinator.loans.forget(self.seat)
        self._coordinator.incidents.forget(self.seat)
        self._recovery.noticed(self._began_to_fail())
        if self.seat.is_dismissed or (self.has_failed and not self._coordinator.plain):
            self.grace = 0  # Their peers have the state, and are waiting for their sockets to close.
        elif self.has_failed:
            self.grace = min(self.grace, _VICTIM_GRACE)

    def _began_to_fail(self) -> float:
        """As far as anyone can tell. The kernel reports a death at once, so that begins now."""
        now = trio.current_time()
        moments = [now]
        for member in self.members:
            if isinstance(member.cause, Hung):
                moments.append(now - member.cause.seconds)
            elif isinstance(member.cause, LostHost):
                moments.append(self._heard_at.get(member, now))
        return self.seat.doomed_at or min(moments)

    def report(self, incident: events.Incident) -> None:
        incident.steps_discarded = self._unsynced_steps
        survivors = self._survivors & self._roster.members
        self._coordinator.incidents.report(incident, self.context.emit, survivors)
