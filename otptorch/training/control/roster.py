"""The shell round the roster's state machine: it carries out the orders, and keeps the timers.

All decisions are in protocol/roster.py and protocol/script_roster.py.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import trio

from otptorch.journal.events import Event
from otptorch.runtime.member import announce, tell_all
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.lighthouse import LighthouseContact
from otptorch.training.control.takeover import JobTakeover
from otptorch.training.protocol import membership, messages
from otptorch.training.protocol.membership import Membership, RosterEntry
from otptorch.training.protocol.script_roster import ScriptRoster
from otptorch.training.protocol.takeover import TookOver
from otptorch.tree.node import Context
from otptorch.tree.timeouts import wait_awake

# Ranks that can be rescued at all find a whole step well within this time. See state/checkpoint/rescue.py.
_RESCUE_BEGINS_SECONDS = 10.0


@dataclass
class _RescueNews:
    """How far a rescue that has been ordered has got, for the task that times it."""

    begun: trio.Event = field(default_factory=trio.Event)
    ended: trio.Event = field(default_factory=trio.Event)


def _is_routine(event: membership.RosterEvent, machine: Membership[Any]) -> bool:
    """Whether the event is a rank's everyday message, which cannot change the roster's milestones."""
    is_heard = isinstance(event, membership.Heard) and not isinstance(event.message, messages.Join)
    return is_heard and not machine.is_ending


class LiveRoster:
    """Owns a job's roster machine and its running attempts, and turns the machine's orders into I/O.

    `record` journals an event as the job's. `save_seconds` bounds a rescue that has begun. Until a takeover
    is over, the machine hears only of attempts that start, and other events wait.
    """

    def __init__(
        self,
        machine: Membership[Any],
        context: Context,
        record: Callable[[Event], None],
        save_seconds: float,
        takeover: JobTakeover,
    ) -> None:
        self.record = record
        self.machine = machine
        self.lighthouse = LighthouseContact(machine.replicas, on_death=self._lighthouse_died)
        # The running attempt of each replica that has one. The machine has an entry for each.
        self.attempts: dict[int, ReplicaAttempt] = {}
        self._context = context
        self._takeover = takeover
        # The events that have come during a takeover, in order.
        self._deferred: list[membership.RosterEvent] = []
        self._save_seconds = save_seconds
        self._rescues: dict[ReplicaAttempt, _RescueNews] = {}

    @property
    def members(self) -> set[ReplicaAttempt]:
        """The attempts that were in the last quorum, and are still running."""
        return {self.attempts[replica] for replica in self.machine.members}

    def entry(self, attempt: ReplicaAttempt) -> RosterEntry:
        """What the machine knows of an attempt that is running."""
        entry: RosterEntry = self.machine.entries[attempt.replica]
        return entry

    def is_running(self, attempt: ReplicaAttempt) -> bool:
        """False once the attempt has been removed, though its processes may still be stopping."""
        return self.attempts.get(attempt.replica) is attempt

    def add(self, attempt: ReplicaAttempt) -> None:
        self.attempts[attempt.replica] = attempt
        self.handle(membership.AttemptStarted(attempt.replica))

    def remove(self, attempt: ReplicaAttempt, *, is_final: bool, has_returned: bool) -> None:
        """Take an attempt out of the job. The arguments are those of `membership.AttemptOver`."""
        del self.attempts[attempt.replica]
        self._rescue_ended(attempt)
        self.handle(membership.AttemptOver(attempt.replica, is_final, has_returned))

    def hear(self, attempt: ReplicaAttempt, rank: int, message: object) -> None:
        """Pass a rank's message to the machine. News of a rescue also goes to that rescue's timer."""
        if isinstance(message, messages.RescueBegun) and attempt in self._rescues:
            self._rescues[attempt].begun.set()
        if isinstance(message, messages.RescueEnded):
            self._rescue_ended(attempt)
        self.handle(membership.Heard(attempt.replica, rank, message))

    def handle(self, event: membership.RosterEvent) -> None:
        """Give the machine one event, and carry out the orders that it returns."""
        if not self._takeover.is_over.is_set():
            if isinstance(event, membership.AttemptStarted):
                self.machine.handle(event)
            else:
                self._deferred.append(event)
            return
        was_ending = self.machine.is_ending
        orders = self.machine.handle(event)
        # Record the milestones before anyone acts on them, so that a later controller agrees with what the
        # ranks were told. Routine messages skip this, since there are many and none changes a milestone.
        if self._takeover.term and (was_ending or not _is_routine(event, self.machine)):
            self._takeover.note(milestones=self.machine.milestones)
        for order in orders:
            self._carry_out(order)

    def take_over(self, event: TookOver) -> None:
        """Rebuild the machine for the attempts that have been added, which are an earlier controller's."""
        self._takeover.is_over.set()
        self.handle(event)
        # Only an adopted Lighthouse has a transcript. Any other has replaced one that died unseen.
        if not (self.lighthouse.member and self.lighthouse.member.transcript):
            self._lighthouse_died()
        deferred, self._deferred = self._deferred, []
        for each in deferred:
            self.handle(each)

    def _carry_out(self, order: membership.RosterOrder) -> None:
        match order:
            case membership.TellRanks():
                self._tell(order)
            case membership.Note(event, None):
                self.record(event)
            case membership.Note(event, int(replica), None):
                self.attempts[replica].record(event)
            case membership.Note(event, int(replica), int(rank)):
                self.attempts[replica].group.members[rank].emit(event)
            case membership.Vouch(ids):
                self.lighthouse.vouch(ids)
            case membership.DismissAttempt(replica):
                self.attempts[replica].is_dismissed = True
                self.attempts[replica].group.finish()
            case membership.FailAttempt(replica, rank, cause):
                group = self.attempts[replica].group
                group.fail(group.members[rank], cause)

    def _tell(self, order: membership.TellRanks) -> None:
        attempts = [self.attempts[replica] for replica in order.replicas]
        ranks = slice(None) if order.rank is None else slice(order.rank, order.rank + 1)
        groups = [attempt.group.members[ranks] for attempt in attempts]
        # This goes out to replicas in turn. No other message may, since a later one could overtake it.
        if isinstance(order.message, messages.Dissolve):
            announce(groups, order.message)
        else:
            tell_all((member for members in groups for member in members), order.message)
        if isinstance(order.message, messages.Rescue):
            for attempt in attempts:
                self._rescues[attempt] = news = _RescueNews()
                self._context.shared.spawn(self._time_rescue, attempt, news)

    async def _time_rescue(self, attempt: ReplicaAttempt, news: _RescueNews) -> None:
        """Give up on a rescue that does not begin or end in time. Its replica cannot be ended until then."""
        await wait_awake(news.begun, _RESCUE_BEGINS_SECONDS)
        if news.begun.is_set():
            await wait_awake(news.ended, self._save_seconds)
        if not news.ended.is_set():
            self.abandon_rescue(attempt)

    def abandon_rescue(self, attempt: ReplicaAttempt) -> None:
        """Wait no longer for that replica's rescue, if one was ordered."""
        if attempt in self._rescues:
            self._rescue_ended(attempt)
            self.handle(membership.RescueOverdue(attempt.replica))

    def _rescue_ended(self, attempt: ReplicaAttempt) -> None:
        news = self._rescues.pop(attempt, None)
        if news:
            news.begun.set()
            news.ended.set()

    def _lighthouse_died(self) -> None:
        # A Replica's quorum stands without it. TorchFT's Manager asks it at every step.
        if isinstance(self.machine, ScriptRoster):
            self.handle(membership.QuorumStuck())
