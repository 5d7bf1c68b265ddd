"""A replica's ranks, as one child: they start together, fail together and restart together."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain

import trio

from otptorch.journal import events
from otptorch.journal.causes import Cause, Hung, LostHost
from otptorch.runtime import link, wire
from otptorch.runtime.blame import is_secondhand
from otptorch.runtime.group import Group
from otptorch.runtime.member import Member, unheard_messages
from otptorch.runtime.process import ProcessChild
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.coordinator import Coordinator
from otptorch.training.control.escalation import DiedOn
from otptorch.training.control.gpu_check import check_hosts
from otptorch.training.protocol import membership, messages, snapshots
from otptorch.training.protocol.dealing import PieceName
from otptorch.training.protocol.history import HistoryNews, HistoryWanted
from otptorch.training.protocol.takeover import last, unanswered
from otptorch.training.rank.servers import LighthouseMoved
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint.disks import DiskCall
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context
from otptorch.tree.timeouts import move_on_after_awake

# After a failure, what a plain script's other ranks get between SIGTERM and SIGKILL, as under torchrun.
_VICTIM_GRACE = 30.0
# In a drain, after these shares of the grace the round is cut short, and then the state saved as it is.
_HURRY_AFTER = 0.5
_RESCUE_AFTER = 0.6


@dataclass(frozen=True, eq=False)
class Trainers(ProcessChild):
    """The child spec of one replica's ranks. An attempt takes the replica's standby if it has one."""

    coordinator: Coordinator
    replica: int

    async def run(self, context: Context) -> Exit:
        context.started()  # Finding hosts and setting up take long, and must hold up no other replica.
        coordinator = self.coordinator
        roster = coordinator.roster.machine
        coordinator.snapshots.use(self.replica, context.allocation)
        # Its ranks live on from an earlier controller, and the takeover waits for them to be added.
        if context.is_resumed:
            return await self._run(_TrainingRanks(context, coordinator, self.replica))
        await coordinator.takeover.is_over.wait()
        if not coordinator.plain:
            await coordinator.roster.lighthouse.is_up.wait()
        # With no peer to heal from, a script must read its newest checkpoint, and so set up again.
        is_wanted = roster.needs(self.replica) and (roster.is_training or not coordinator.scripted)
        standby = await coordinator.standby_slots[self.replica].take(is_wanted=is_wanted)
        if not roster.needs(self.replica):
            return context.exit("normal")
        ranks = _TrainingRanks(context, coordinator, self.replica)
        if standby:
            ranks.adopt(standby)
        return await self._run(ranks)

    async def _run(self, ranks: Group) -> Exit:
        """Run one attempt to its end."""
        outcome = await ranks.run()
        self.coordinator.recoveries[self.replica].stopped()
        return outcome


class _TrainingRanks(Group):
    """One attempt of a replica's ranks.

    It is the controller's end of their links: `heard` hands each of their messages to the part of the job
    that deals with it. The roster has an entry for the attempt from its making until `ending`.
    """

    def __init__(self, context: Context, coordinator: Coordinator, replica: int) -> None:
        job = coordinator.job
        super().__init__(context, job.program, size=job.ranks, store=coordinator.store)
        self._coordinator = coordinator
        self._roster = coordinator.roster
        self._record = coordinator.escalation.records[replica]
        self._record.begin_attempt()
        # Whether other replicas were training when this attempt began, so that it will heal.
        self._has_peers = self._roster.machine.is_training
        self._batches = coordinator.batches[replica][0] if self._has_peers else 0
        self._settings: RankSettings
        self._recovery = coordinator.recoveries[replica]
        # The ranks' reports of the current heal, until all have come.
        self._heals: list[messages.Healed] = []
        # When each rank last pulsed. The loss of its host is dated from then.
        self._heard_at: dict[Member, float] = {}
        # The steps of the current round, which are lost if this attempt fails.
        self._unsynced_steps = 0
        # What each rank was last known to compute, and how many ranks have got through each suspect.
        self._computing: dict[Member, messages.Computing] = {}
        self._survived: Counter[PieceName] = Counter()
        self._is_draining = False
        # In a job of a script, the members that this attempt's end may cost a step. See incidents.py.
        self._survivors: set[ReplicaAttempt] = set()
        # This is set once there is nothing left for a drain to wait for.
        self._is_drained = trio.Event()
        self.attempt = ReplicaAttempt(replica, self, self._record_event)
        self._roster.add(self.attempt)

    def adopt(self, other: Group) -> None:
        """Promote a standby, whose ranks have already set up and wait to be told."""
        super().adopt(other)
        self._recovery.started()
        self.attempt.tell(messages.Promoted(self._batches))
        # The watch knows a rank only from its first pulse, and one that froze as a standby sends none.
        for member in self.members:
            self._coordinator.hangs.hear(member, messages.Pulse())

    def resume(self) -> None:
        """Journal what the ranks did while they had no controller."""
        coordinator = self._coordinator
        known = self.context.shared.past.latest(events.HealFinished, self.context.path)
        known_step = known.step if known and known.attempt == self.context.attempt else None
        unheard = [unheard_messages(self.inherited[member]) for member in self.members if self.inherited]
        for message in chain.from_iterable(unheard):
            if isinstance(message, messages.Healed) and message.step != known_step:
                self._healed(message)
        for of_rank in unheard:
            for event in coordinator.takeover.missed_events(self.context, of_rank):
                if isinstance(event, events.NumbersLogged):
                    self._roster.record(event)
                elif not isinstance(event, events.Logged):  # A member journals those itself.
                    self._record_event(event)

    def _recall(self, member: Member) -> None:
        """Take up what an inherited rank has last said, and tell it what it may still be waiting for."""
        coordinator = self._coordinator
        transcript = member.transcript
        settings = last(transcript, RankSettings)
        if settings is None:
            member.tell(self._settings)
        elif settings.standby_for and not last(transcript, messages.Promoted):
            member.tell(messages.Promoted(self._batches))
        if not coordinator.plain:
            member.tell(LighthouseMoved(self._roster.lighthouse.address))
        question = unanswered(transcript, snapshots.FindKeepers, snapshots.RankKeepers)
        if question:
            self.heard(member, question)
        for message in transcript:
            match message:
                case messages.Pulse() | messages.Computing() | messages.NotComputing() | messages.Warned():
                    self.heard(member, message)
                case messages.Join():
                    coordinator.folders.claim(message.checkpoints)
                case messages.Drain(whole_job=False):
                    self.preempt()

    async def prepare(self) -> None:
        """Before any rank starts: choose the settings, catch up with inherited ranks, and check the GPUs."""
        await self._coordinator.takeover.is_over.wait()
        settings = await self._coordinator.settings(self.attempt.replica)
        self._settings = replace(settings, has_peers=self._has_peers, batches=self._batches)
        if self.inherited:
            for member in self.members:
                self._recall(member)
        # Ranks that already run are not checked, since their memory would pass for a leak.
        if not self.members:
            await check_hosts(self.context, self._coordinator.job, settings.gpus, self.fail)

    def environment(self, rank: int) -> dict[str, str]:
        return super().environment(rank) | self._coordinator.environment(self.attempt.replica)

    def heard(self, member: Member, message: object) -> None:
        coordinator, attempt = self._coordinator, self.attempt
        match message:
            # A save that ends while the attempt is being stopped is on the disk all the same.
            case messages.Saved(step, folder, seconds) if not self._roster.is_running(attempt):
                self._record_event(events.CheckpointSaved(step, folder, seconds))
            case events.Event() if not self._roster.is_running(attempt):
                self.context.emit(message)
            case _ if not self._roster.is_running(attempt):
                pass  # Its ranks are being stopped, and the roster has forgotten them.
            case link.Ready():
                self._recovery.started()
                member.tell(self._settings)
            case messages.Pulse():
                self._hear_pulse(member, message)
            case DiskCall():
                coordinator.folders.serve(member, message)
            case messages.CallMade():
                coordinator.calls.hear(attempt.replica, message)
            case HistoryNews():
                coordinator.history.keep(member.rank or 0, message)
            case HistoryWanted():
                is_training = self._roster.machine.is_training
                member.tell(coordinator.history.answer(member.rank or 0, message, is_training=is_training))
            case wire.Ended():
                if member.cause is None:
                    coordinator.hangs.forget([member])
                if self.have_all_ended:
                    self._is_drained.set()
            case messages.Discarded(steps):
                coordinator.incidents.synced(attempt, discarded=steps)
            case messages.Healed():
                self._healed(message)
            case messages.Computing():
                self._computing[member] = message
            case messages.NotComputing():
                self._computing.pop(member, None)
            case messages.Survived(name):
                self._survived[name] += 1
                if self._survived[name] == len(self.members):
                    del self._survived[name]
                    coordinator.inquiry.survived(name)
            case events.NumbersLogged():
                self._roster.record(message)
            case snapshots.FindKeepers() | snapshots.FindSnapshot():
                coordinator.snapshots.hear(attempt, member, message)
            case messages.Warned():
                self.preempt()
            case messages.Join():
                self._join(member, message)
            # Commits and restores go to the roster below, which journals them once it has counted them.
            case events.Event() if not isinstance(message, events.StepCommitted | events.Restored):
                self._record_event(message)
            case _:
                self._roster.hear(attempt, member.rank or 0, message)

    def _hear_pulse(self, member: Member, pulse: messages.Pulse) -> None:
        """Every pulse goes to the hang watch. Rank 0's also speak for the replica."""
        self._coordinator.hangs.hear(member, pulse)
        self._heard_at[member] = trio.current_time()
        if not member.rank:
            self._unsynced_steps = pulse.unsynced_steps
            if pulse.syncs_from:
                self._roster.hear(self.attempt, 0, messages.AtSync(pulse.syncs_from))

    def _join(self, member: Member, join: messages.Join) -> None:
        """A replica is ready to train. Tell it what it has missed, and have the roster admit it."""
        # A TorchTitan config can name a folder of its own, which the controller learns only now.
        refusal = self._coordinator.folders.claim(join.checkpoints)
        if refusal:
            self.fail(member, refusal)
        else:
            self._coordinator.inquiry.tell(self.attempt)
            self._coordinator.calls.tell(self.attempt)
            self._roster.hear(self.attempt, 0, join)

    def _record_event(self, event: events.Event) -> None:
        """Journal an event of this replica's, and let the parts of the job that follow such events see it."""
        coordinator, replica = self._coordinator, self.attempt.replica
        match event:
            case events.StepCommitted():
                self._unsynced_steps = 0
                self._recovery.clear()
                self._record.committed(event.step)
                coordinator.inquiry.trained()
                coordinator.calls.review()
                coordinator.batches[replica].append(event.batches or 0)
                coordinator.standby_slots[replica].trains(self.context.attempt)
                coordinator.incidents.synced(self.attempt, discarded=0)
            case events.CheckpointRestored() | events.SnapshotRestored() if event.phases:
                event.phases = self._recovery.healed(event.phases["quorum"], event.phases["transfer"])
            case events.CheckpointSaved():
                coordinator.failed_save = None
            case events.CheckpointFailed():
                coordinator.failed_save = self.context.exit("crash", event.cause)
        self.context.emit(event)
        coordinator.snapshots.note(event)

    def _healed(self, heal: messages.Healed) -> None:
        """Each rank reports its own heal. The journal gets one event, once all of them have."""
        # Some ranks may have reported an earlier heal to an earlier controller.
        self._heals = [*(each for each in self._heals if each.step == heal.step), heal]
        if len(self._heals) < len(self.members):
            return
        heals = self._heals
        self._heals = []
        slowest = max(heals, key=lambda each: each.seconds)
        phases = self._recovery.healed(slowest.waited, slowest.seconds)
        size = sum(each.bytes for each in heals)
        transport = "+".join(sorted({way for each in heals for way in each.transport.split("+")}))
        self.context.emit(
            events.HealFinished(slowest.donor, slowest.step, size, phases["transfer"], phases, transport)
        )

    def fail(self, member: Member, cause: Cause) -> None:
        super().fail(member, cause)
        self._is_drained.set()

    def finish(self) -> None:
        super().finish()
        self._is_drained.set()

    async def drain(self) -> None:
        """Ask the replica to leave after its next sync, and wait until it has."""
        self._is_draining = True
        self._coordinator.finish_takeover()
        # A script knows no drain. It gets the signal, and the grace in which to do as it likes.
        if self._coordinator.scripted:
            self.stop_signal = self.launchers_signal
            if self._has_peers and not self._roster.entry(self.attempt).commits:
                self.grace = 0  # It has nothing of its own to save, and may hold half of a heal.
            return
        if not self._roster.machine.is_stopping:
            self._roster.handle(membership.StopAsked(self.attempt.replica))
        try:
            if self.members:
                await self._wait_for_drain()
        except trio.Cancelled:
            self.context.emit(events.StopOverdue(self.grace))
            raise
        self.grace = 0  # The drain was their time to stop.

    async def _wait_for_drain(self) -> None:
        """A replica that does not come to its next sync in time is hurried, and then rescued."""
        roster = self._roster
        with move_on_after_awake(self.grace * _HURRY_AFTER):
            await self._is_drained.wait()
            return
        self.members[0].tell(messages.Hurry())
        with move_on_after_awake(self.grace * (_RESCUE_AFTER - _HURRY_AFTER)):
            await self._is_drained.wait()
            return
        # When the whole job stops, no other replica will outlive this one.
        doubted = set(roster.attempts) if roster.machine.is_stopping else set()
        roster.handle(membership.ReplicaStalled(self.attempt.replica, doubted))
        await self._is_drained.wait()

    def ending(self) -> None:
        """Take the attempt out of the job, so that the survivors need not wait for its processes to stop."""
        coordinator, attempt = self._coordinator, self.attempt
        coordinator.finish_takeover()
        coordinator.hangs.forget(self.members)
        if coordinator.scripted and attempt.replica in self._roster.machine.members:
            self._survivors = self._roster.members - {attempt}
        self._record.had_finished = self._roster.entry(attempt).is_in_epilogue
        if attempt.is_doomed:  # We injected this failure, so it is not held against the code after the loop.
            self._record.last_step = None
            self._record.had_finished = False
        has_returned = bool(self.members) and all(m.ended.is_set() and not m.cause for m in self.members)
        if coordinator.scripted and self._is_draining:
            # A script that exits when told to has not shown that its training is complete.
            has_returned = False
        is_final = not self.has_failed and self._refusal is None
        self._suspect_the_data()
        self._roster.remove(attempt, is_final=is_final, has_returned=has_returned)
        coordinator.incidents.forget(attempt)
        coordinator.calls.review()
        self._recovery.noticed(self._began_to_fail())
        if self.attempt.is_dismissed or (self.has_failed and not self._coordinator.plain):
            self.grace = 0  # Their peers have the state, and are waiting for their sockets to close.
        elif self.has_failed:
            self.grace = min(self.grace, _VICTIM_GRACE)

    def _suspect_the_data(self) -> None:
        """If the rank that failed first was computing some samples, count the failure against those."""
        culprit = min(self._failed, key=lambda member: is_secondhand(member.cause), default=None)
        if culprit and culprit.cause and not (self.attempt.is_doomed or self._refusal):
            work = self._computing.get(culprit)
            blame = self._coordinator.inquiry.died(self.attempt, work, culprit.cause)
            self._record.died_on = DiedOn(work.name if work else None, blame)

    def _began_to_fail(self) -> float:
        """When the failure began, as far as anyone can tell.

        The kernel reports a death at once, so that began now. A hang or a lost host is noticed only later.
        """
        now = trio.current_time()
        moments = [now]
        for member in self.members:
            if isinstance(member.cause, Hung):
                moments.append(now - member.cause.seconds)
            elif isinstance(member.cause, LostHost):
                moments.append(self._heard_at.get(member, now))
        return self.attempt.doomed_at or min(moments)

    def report(self, incident: events.Incident) -> None:
        """Journal the incident, once it is known what it has cost the other replicas."""
        incident.steps_discarded = self._unsynced_steps
        survivors = self._survivors and self._survivors & self._roster.members
        self._coordinator.incidents.report(incident, self.context.emit, survivors)
