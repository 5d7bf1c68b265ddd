"""The controller's side: it keeps the reported waits, and breaks each cycle among them."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache

import trio

from otptorch.actors.control.directory import Directory
from otptorch.actors.deadlock.graph import Stall, find_cycles, find_stalls, involved_in
from otptorch.actors.deadlock.messages import Blocker, BreakWait, ConfirmWait, WaitReport
from otptorch.actors.deadlock.waits import CONFIRM_SECONDS
from otptorch.runtime.member import Member
from otptorch.tree.node import Context, Shared

# A supervisor's progress changes who waits for whom, and no report says so. So we search by the clock.
_SEARCH_SECONDS = 0.25
# A longer cycle is cut short in the message, though not in `Deadlock.actors`.
_MOST_NAMED = 32

Stalls = Mapping[Member, Stall[Member]]


@dataclass
class _WaitingActor:
    """An actor that has reported waits: its attempt, the name under which it listens, and those waits."""

    context: Context
    name: str
    waits: dict[int, WaitReport] = field(default_factory=dict)


class DeadlockDetector:
    """One for all of a tree's meshes. It does nothing while no actor has reported a wait."""

    def __init__(self, shared: Shared) -> None:
        self._directory = shared.service(Directory)
        self._waiting: dict[Member, _WaitingActor] = {}
        self._has_reports = trio.Event()
        self._serials = itertools.count()
        # The ConfirmWaits that have yet to be answered, by their serial numbers.
        self._questions: dict[int, trio.Event] = {}
        shared.supervise("deadlock detector", self._search)

    def hear(self, member: Member, context: Context, message: WaitReport | ConfirmWait) -> None:
        """Takes a message from the actor `member`, which is part of the attempt `context`."""
        match message:
            case ConfirmWait(serial=serial) if serial in self._questions:
                self._questions[serial].set()
            case WaitReport(blockers=()):
                self._drop_wait(member, message.id)
            case WaitReport():
                actor = self._waiting.setdefault(member, _WaitingActor(context, message.name))
                actor.waits[message.id] = message
                self._has_reports.set()

    def forget(self, member: Member) -> None:
        """That actor has ended."""
        self._waiting.pop(member, None)

    def _drop_wait(self, member: Member, id: int) -> None:
        actor = self._waiting.get(member)
        if actor:
            actor.waits.pop(id, None)
            if not actor.waits:
                self.forget(member)

    async def _search(self) -> None:
        """Look for cycles, for as long as any wait is reported."""
        while True:
            if not self._waiting:
                self._has_reports = trio.Event()
                await self._has_reports.wait()
            await trio.sleep(_SEARCH_SECONDS)
            stalls = self._find_stalls()
            async with trio.open_nursery() as nursery:
                for cycle in find_cycles(stalls):
                    nursery.start_soon(self._break_if_real, cycle, involved_in(cycle, stalls))

    def _find_stalls(self) -> Stalls:
        """The actors that are stuck, if the reports and the supervisors' present states are all true."""
        by_name = {actor.name: member for member, actor in self._waiting.items()}
        constructing = {member: actor.context for member, actor in self._waiting.items() if not member.ready}

        @cache
        def holders_of(blocker: Blocker) -> list[Member]:
            if blocker.name in by_name:
                return [by_name[blocker.name]]
            listing = self._directory.listing(blocker.mesh)
            if blocker.name or listing is None:
                return []
            return listing.constructors_ahead_of(blocker.rank, constructing)

        waits = {member: actor.waits.values() for member, actor in self._waiting.items()}
        return find_stalls(waits, holders_of)

    async def _break_if_real(self, cycle: list[Member], stalls: Stalls) -> None:
        """Have the actors confirm a cycle's waits, and then order one of them to raise Deadlock."""
        if not await self._confirm(stalls):
            return
        # The actors have vouched for their waits. Whether a supervisor is still held up is ours to check.
        now = self._find_stalls()
        if any(now.get(member) != stall for member, stall in stalls.items()):
            return

        def fitness(member: Member) -> tuple[bool, bool, float]:
            # We spare actors whom the error would crash, and above all constructors, which would only meet
            # the same cycle again. Among equals, the call that closed the cycle fails.
            wait = stalls[member].wait
            return wait.has_caller, member.ready is not None, wait.began

        victim = max(cycle, key=fitness)
        start = cycle.index(victim)
        victim.tell(_explain(cycle[start:] + cycle[:start], stalls))

    async def _confirm(self, stalls: Stalls) -> bool:
        """Asks each actor whether it still waits. One that does not stays silent."""
        serials = []
        for member, stall in stalls.items():
            serial = next(self._serials)
            serials.append(serial)
            self._questions[serial] = trio.Event()
            member.tell(ConfirmWait(stall.wait.id, frozenset(stall.holders), serial))
        try:
            with trio.move_on_after(CONFIRM_SECONDS) as timer:
                for serial in serials:
                    await self._questions[serial].wait()
        finally:
            for serial in serials:
                del self._questions[serial]
        return not timer.cancelled_caught


def _explain(cycle: list[Member], stalls: Stalls) -> BreakWait:
    """The order that breaks the wait of the cycle's first actor, with a message that goes round the cycle."""
    actors = []
    clauses = []
    for member in cycle:
        stall = stalls[member]
        blocker, holder = stall.first
        actors.append(member.path)
        clause = f"{member.path}, in {stall.wait.doing}, waits for {blocker.path}"
        if holder.path != blocker.path:
            actors.append(blocker.path)
            clause += f", which its supervisor can start only after {holder.path}"
        clauses.append(clause)
    if len(clauses) > _MOST_NAMED:
        clauses[_MOST_NAMED:] = [f"and so on, through {len(clauses) - _MOST_NAMED} more"]
    message = (
        f"This call is part of a deadlock: {'; '.join(clauses)}. An actor handles one message at a time, and "
        "none before its constructor has returned. Pass what is needed as an argument, or use broadcast for "
        "one of the calls."
    )
    return BreakWait(stalls[cycle[0]].wait.id, message, tuple(actors))
