"""Finding the rank that the others are waiting for."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import trio

from otptorch.journal.causes import Hung
from otptorch.runtime.host import Host
from otptorch.runtime.member import Member
from otptorch.runtime.wire import Inspected
from otptorch.training.control.roster import Roster, Seat
from otptorch.training.control.stragglers import Stragglers
from otptorch.training.protocol.messages import Pulse
from otptorch.training.settings import Timeouts

# A learned deadline is this many times the longest step seen, and at least the floor. A wrong guess
# costs a job with replicas one heal, but a plain script all since its last checkpoint.
_MARGIN = 10
_FLOOR_WITH_REPLICAS, _FLOOR_PLAIN = 60.0, 300.0
# A plain script marks no steps. Until it has moved this often, it gets this multiple of the deadline.
_WARM_MOVES, _COLD_FACTOR = 3, 5
# A script cannot mark a slow section. While no replica waits for it, it gets this multiple of the deadline.
_UNWATCHED_FACTOR = 10
# A newcomer's first step, once others wait for it, gets at least this multiple of the deadline.
_FIRST_STEP_FACTOR = 2


@dataclass
class Signs:
    """What is known of one rank, on the watch's clock."""

    heard: float
    moved: float
    pulse: Pulse = field(default_factory=Pulse)
    moves: int = 0


def ahead(ranks: Collection[Signs]) -> list[bool]:
    """For each rank of a replica, whether it is waiting for another."""
    communicating = [signs.pulse.communicating for signs in ranks]
    if any(communicating) and not all(communicating):
        # Counts would mislead here if they include sends and receives, so compare only the rest's.
        rest = iter(ahead([signs for signs in ranks if not signs.pulse.communicating]))
        return [is_inside or next(rest) for is_inside in communicating]
    least: dict[str, int] = {}
    for signs in ranks:
        for group, count in signs.pulse.collectives.items():
            least[group] = min(count, least.get(group, count))
    # A rank that has reported no group at all is behind in every one.
    unheard = any(not signs.pulse.collectives and signs.moves == 0 for signs in ranks)
    return [
        any(count > (0 if unheard else least[group]) for group, count in signs.pulse.collectives.items())
        for signs in ranks
    ]


class HangWatch:
    def __init__(self, roster: Roster, timeouts: Timeouts, *, plain: bool, can_mark: bool) -> None:
        self._roster = roster
        self._timeouts = timeouts
        self._plain = plain
        self._can_mark = can_mark
        self._floor = _FLOOR_PLAIN if plain else _FLOOR_WITH_REPLICAS
        # It only runs while we do, so a stall of the controller is not held against the ranks.
        self._clock = 0.0
        self._longest_step = 0.0
        self._longest_first_step = 0.0
        self._signs: dict[Member, Signs] = {}
        self._stragglers = Stragglers(roster, timeouts.pulse, plain=plain)

    @property
    def deadline(self) -> float:
        return self._timeouts.hang or max(self._floor, _MARGIN * self._longest_step)

    def hear(self, member: Member, pulse: Pulse) -> None:
        self._stragglers.hear(member, pulse)
        signs = self._signs.setdefault(member, Signs(self._clock, self._clock))
        before, signs.pulse, signs.heard = signs.pulse, pulse, self._clock
        self._floor = max(self._floor, pulse.patience)
        if pulse != before:
            if self._is_warm(signs) and not before.waiting and before.allowance is None:
                self._longest_step = max(self._longest_step, self._clock - signs.moved)
            if before.progress and not (before.stepped or before.waiting):
                self._longest_first_step = max(self._longest_first_step, self._clock - signs.moved)
            signs.moved = self._clock
            signs.moves += pulse.collectives != before.collectives

    def forget(self, members: Iterable[Member]) -> None:
        for member in members:
            self._signs.pop(member, None)

    def _is_warm(self, signs: Signs) -> bool:
        return signs.moves >= _WARM_MOVES if self._plain else signs.pulse.stepped

    async def run(self) -> None:
        tick = self._timeouts.pulse
        while True:
            before = trio.current_time()
            await trio.sleep(tick)
            self._clock += min(trio.current_time() - before, 2 * tick)
            self._stragglers.tick()
            seats = [seat for seat in self._roster.seats.values() if not seat.has_left]
            # Not those who have yet to join: convicting the replica that they wait for would lose the state.
            members = (member for seat in seats if seat.epoch for member in seat.group.members)
            waiting = [
                signs for member in members if (signs := self._signs.get(member)) and signs.pulse.waiting
            ]
            waited = max((self._clock - signs.moved for signs in waiting), default=None)
            for seat in seats:
                await self._examine(seat, waited)
            stuck = {signs.pulse.asking for signs in waiting if self._clock - signs.moved > self.deadline}
            if stuck == {True, False}:  # Some have given up a step, and the rest are still inside it.
                self._roster.dissolve()

    async def _examine(self, seat: Seat, others_waited: float | None) -> None:
        ranks = {member: self._signs[member] for member in seat.group.members if member in self._signs}
        now, deadline = self._clock, self.deadline
        if all(now - signs.moved <= deadline for signs in ranks.values()):
            return
        is_ahead = dict(zip(ranks, ahead(ranks.values()), strict=True))
        waits = [now - ranks[member].moved for member in ranks if is_ahead[member]]
        waited = max(waits if others_waited is None else [others_waited, *waits], default=-math.inf)
        begun = max((sum(signs.pulse.collectives.values()) for signs in ranks.values()), default=0)
        silent = [member for member, signs in ranks.items() if now - signs.heard > deadline / 2]
        for member in silent:
            if now - ranks[member].heard > deadline and (await member.inspect(stack=False)).frozen:
                await self._convict(seat, member, now - ranks[member].moved)
                return
        free = [member for member in ranks if not (is_ahead[member] or ranks[member].pulse.waiting)]
        if all(is_ahead.values()):
            free = list(ranks)  # Each waits for another: they have called different collectives.
        is_epilogue = self._roster.is_complete or any(not member.alive for member in seat.group.members)
        # A silent rank's last word is stale, so what it said about waiting is no excuse.
        for member in [*silent, *free]:
            stalled = now - ranks[member].moved
            if stalled > self._limit(ranks[member], waited, begun, is_epilogue=is_epilogue):
                await self._convict(seat, member, stalled)
                return

    def _limit(self, signs: Signs, waited: float, begun: int, *, is_epilogue: bool) -> float:
        """How long this rank may stand still, given how long others have been waiting."""
        # Once some rank has finished, the rest are expected to do things other than train.
        is_strict = self._timeouts.hang is not None and not is_epilogue
        return max(signs.pulse.allowance or 0, self._usual_limit(signs, waited, begun, is_strict=is_strict))

    def _usual_limit(self, signs: Signs, waited: float, begun: int, *, is_strict: bool) -> float:
        deadline, startup = self.deadline, max(self._timeouts.startup, self.deadline)
        if not self._plain:
            if not signs.pulse.stepped and signs.pulse.progress and waited > deadline and self._roster.step:
                # It has joined a job under way, which has shown how long a first step takes.
                return min(startup, max(_FIRST_STEP_FACTOR * deadline, _MARGIN * self._longest_first_step))
            if not (signs.pulse.stepped and (is_strict or waited > deadline)):
                return startup
            is_evident = self._can_mark or waited >= 0 or self._roster.replicas == 1
            return deadline if is_evident else _UNWATCHED_FACTOR * deadline
        if self._is_warm(signs) and is_strict and signs.pulse.collectives:
            return deadline
        # Until one collective has completed, a rank may be fetching data while the rest wait at a barrier.
        patience = startup if begun < 2 else deadline if self._is_warm(signs) else _COLD_FACTOR * deadline
        return deadline if waited > min(patience, startup) else math.inf

    async def _convict(self, seat: Seat, culprit: Member, seconds: float) -> None:
        if await self._is_network_cut():  # The lease judges that. Everyone gets a new deadline.
            for signs in self._signs.values():
                signs.heard = signs.moved = self._clock
            return
        seen: dict[str, Inspected] = {}

        async def take(member: Member) -> None:
            seen[member.path] = await member.inspect(stack=True)

        async with trio.open_nursery() as nursery:
            for member in [*seat.group.members, *self._others(seat)]:
                nursery.start_soon(take, member)
        if culprit in self._signs:
            # It may have been a long evaluation, which will come again and must then be let through.
            self._floor = max(self._floor, min(2 * self.deadline, self._timeouts.startup))
            seat.group.stacks = {path: each.stack for path, each in seen.items()}
            found = seen[culprit.path]
            seat.group.fail(culprit, Hung(round(seconds, 2), found.stack, found.frozen))

    async def _is_network_cut(self) -> bool:
        answers = []

        async def ask(host: Host) -> None:
            answers.append(await host.is_cut_off(quiet=min(self.deadline / 2, 1.0)))

        async with trio.open_nursery() as nursery:
            for host in {member.host for member in self._signs}:
                nursery.start_soon(ask, host)
        return any(answers)

    def _others(self, seat: Seat) -> list[Member]:
        """Other replicas' ranks, as many as keep an incident a readable size."""
        return [member for member in self._signs if member not in seat.group.members][:64]
