"""Finding the rank that the others are waiting for.

When one rank hangs, all soon stand still, so a timeout alone cannot tell culprit from victim. Each rank sends
a `Pulse` now and then, with how far it has got and whether it waits for others. A rank *moves* when its pulse
changes, and is *silent* when none comes. It is *ahead* if it has begun a collective that another rank of its
replica has not.

Rules:

1. A rank is convicted if it has not moved for longer than its limit, and is neither ahead nor waiting for
   other replicas. A silent rank has neither excuse, and nor do ranks that are all ahead of each other.
2. The limit is the *deadline*, which is `Timeouts.hang` or is learned from the job's steps. It is longer
   where slowness is expected, as in set-up, a first step, a slow section or the code after the loop.
3. Time does not count while the controller is stalled, a debugger holds a rank, or the network is cut.
4. A learned deadline is a guess, so the last holder of the state is *spared* until `Timeouts.startup`.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from weakref import WeakSet

import trio

from otptorch.journal.causes import Hung
from otptorch.journal.events import HangSuspected
from otptorch.runtime.debuggers import Debuggers
from otptorch.runtime.host import Host
from otptorch.runtime.member import Member
from otptorch.runtime.wire import Inspected
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.evictions import Evictions
from otptorch.training.control.roster import LiveRoster
from otptorch.training.control.stragglers import Stragglers
from otptorch.training.protocol.membership import QuorumStuck, ReplicaStalled, Standing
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
_MOST_OTHER_STACKS = 64


@dataclass
class Signs:
    """What is known of one rank, on the watch's clock."""

    # When its last pulse came, and when one last differed from the one before.
    heard: float
    moved: float
    pulse: Pulse = field(default_factory=Pulse)
    # How often its counts of collectives have changed.
    moves: int = 0
    # The value of `moved` when it was last spared, so that one standstill is reported once.
    suspected_at: float | None = None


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
    """Owns the signs of life of a job's ranks, and judges them once a tick.

    `plain` is for a script without replicas, and `can_mark` for a workload that can call `slow_section`.
    """

    def __init__(
        self,
        roster: LiveRoster,
        timeouts: Timeouts,
        debuggers: Debuggers,
        *,
        plain: bool,
        can_mark: bool,
        evictions: Evictions | None = None,
    ) -> None:
        self._roster = roster
        self._timeouts = timeouts
        self._debuggers = debuggers
        self._plain = plain
        self._can_mark = can_mark
        self._floor = _FLOOR_PLAIN if plain else _FLOOR_WITH_REPLICAS
        # This clock runs only while we do, so a stall of the controller is not held against the ranks.
        self._clock = 0.0
        self._longest_step = 0.0
        self._longest_first_step = 0.0
        self._signs: dict[Member, Signs] = {}
        # A convicted attempt may live on for a while, to save the state, and must not be convicted again.
        self._convicted: WeakSet[ReplicaAttempt] = WeakSet()
        self._stragglers = Stragglers(roster, timeouts.pulse, plain=plain, evictions=evictions)

    @property
    def deadline(self) -> float:
        """For how many seconds a rank may stand still in an ordinary step."""
        return self._timeouts.hang or max(self._floor, _MARGIN * self._longest_step)

    def allow(self, seconds: float) -> None:
        """A learned deadline is at least this long from now on."""
        self._floor = max(self._floor, seconds)

    def hear(self, member: Member, pulse: Pulse) -> None:
        """Take a rank's pulse, and learn from how long it had stood still."""
        self._stragglers.hear(member, pulse)
        signs = self._signs.setdefault(member, Signs(self._clock, self._clock))
        before = signs.pulse
        signs.pulse = pulse
        signs.heard = self._clock
        # A user who has given a process group a long timeout expects waits that long.
        self._floor = max(self._floor, pulse.patience)
        if pulse != before:
            # A wait for others or a slow section says nothing of how long a step takes.
            if self._is_warm(signs) and not before.waiting and before.allowance is None:
                self._longest_step = max(self._longest_step, self._clock - signs.moved)
            if before.progress and not (before.stepped or before.waiting):
                self._longest_first_step = max(self._longest_first_step, self._clock - signs.moved)
            signs.moved = self._clock
            signs.moves += pulse.collectives != before.collectives

    def forget(self, members: Iterable[Member]) -> None:
        """Stop watching ranks that have ended, or are being stopped."""
        for member in members:
            self._signs.pop(member, None)

    def _is_warm(self, signs: Signs) -> bool:
        """Whether the rank is past its first steps, which compile and fill caches, and so take far longer."""
        return signs.moves >= _WARM_MOVES if self._plain else signs.pulse.stepped

    async def run(self) -> None:
        """Tick until cancelled."""
        tick = self._timeouts.pulse
        while True:
            before = trio.current_time()
            await trio.sleep(tick)
            if any(process in self._signs for process in self._debuggers.held()):
                continue  # The clock stops for all, since any rank may be waiting for that one.
            self._clock += min(trio.current_time() - before, 2 * tick)
            self._stragglers.tick()
            await self._look()

    async def _look(self) -> None:
        """Examine each attempt, and tell the roster of a quorum that is stuck though no rank is to blame."""
        roster = self._roster
        # Replicas that have yet to be in a quorum do not count: convicting the one that they wait for
        # would lose the state.
        training = [each for each in roster.attempts.values() if self._is_training(each)]
        waiting = [
            signs for each in training for signs in self._ranks_of(each).values() if signs.pulse.waiting
        ]
        waited = max((self._clock - signs.moved for signs in waiting), default=None)
        for attempt in list(roster.attempts.values()):
            if roster.is_running(attempt) and attempt not in self._convicted:
                await self._examine(attempt, waited)
        stuck = {signs.pulse.asking for signs in waiting if self._clock - signs.moved > self.deadline}
        if stuck == {True, False}:  # Some have given up a step, and the rest are still inside it.
            roster.handle(QuorumStuck())

    def _is_training(self, attempt: ReplicaAttempt) -> bool:
        entry = self._roster.entry(attempt)
        return entry.quorum is not None and entry.standing is not Standing.RELEASED

    def _ranks_of(self, attempt: ReplicaAttempt) -> dict[Member, Signs]:
        return {member: self._signs[member] for member in attempt.group.members if member in self._signs}

    async def _examine(self, attempt: ReplicaAttempt, others_waited: float | None) -> None:
        """Convict one rank of this attempt, if any has stood still for too long without an excuse.

        `others_waited` is the longest that a rank which trains has been waiting for other replicas, if any
        is.
        """
        ranks = self._ranks_of(attempt)
        now = self._clock
        deadline = self.deadline
        if all(now - signs.moved <= deadline for signs in ranks.values()):
            return
        is_ahead = dict(zip(ranks, ahead(ranks.values()), strict=True))
        waits = [now - ranks[member].moved for member in ranks if is_ahead[member]]
        if others_waited is not None:
            waits.append(others_waited)
        waited = max(waits, default=-math.inf)
        begun = max((sum(signs.pulse.collectives.values()) for signs in ranks.values()), default=0)
        silent = [member for member, signs in ranks.items() if now - signs.heard > deadline / 2]
        for member in silent:
            if now - ranks[member].heard > deadline and (await member.inspect(stack=False)).frozen:
                await self._convict(attempt, member, now - ranks[member].moved)
                return
        if not self._roster.is_running(attempt):  # It has ended while we waited for its agents.
            return
        free = [member for member in ranks if not (is_ahead[member] or ranks[member].pulse.waiting)]
        if all(is_ahead.values()):
            free = list(ranks)  # Each waits for another: they have called different collectives.
        # A silent rank's last word is stale, so what it said about waiting is no excuse.
        for member in [*silent, *free]:
            stalled = now - ranks[member].moved
            limit = self._limit(attempt, ranks[member], waited, begun)
            if stalled > max(limit, ranks[member].pulse.allowance or 0):
                await self._convict(attempt, member, stalled)
                return

    def _limit(self, attempt: ReplicaAttempt, signs: Signs, waited: float, begun: int) -> float:
        """How long this rank may stand still outside a slow section.

        `waited` is the longest that another rank has been held up, or minus infinity if none is. `begun` is
        the most collectives that a rank of this replica has begun.
        """
        has_left = self._roster.entry(attempt).standing is Standing.RELEASED
        # Once some rank has finished, the rest are expected to do things other than train.
        is_epilogue = (
            has_left
            or self._roster.machine.is_complete
            or any(not member.alive for member in attempt.group.members)
        )
        if is_epilogue and attempt.is_doomed:  # A fault injected into the last step may strike only after it.
            return self.deadline
        if has_left:  # The code after the loop may well take longer than a step, and holds up nobody.
            return max(self._timeouts.startup, self.deadline)
        is_strict = self._timeouts.hang is not None and not is_epilogue
        if self._plain:
            return self._limit_without_replicas(signs, waited, begun, is_strict=is_strict)
        return self._limit_with_replicas(signs, waited, is_strict=is_strict)

    def _limit_with_replicas(self, signs: Signs, waited: float, *, is_strict: bool) -> float:
        """With `is_strict`, the user has set the deadline, so it holds even if nobody is kept waiting."""
        deadline = self.deadline
        startup = max(self._timeouts.startup, deadline)
        holds_others_up = waited > deadline
        is_in_first_step = signs.pulse.progress and not signs.pulse.stepped
        if is_in_first_step and holds_others_up and self._roster.machine.step:
            # It has joined a job under way, which has shown how long a first step takes.
            return min(startup, max(_FIRST_STEP_FACTOR * deadline, _MARGIN * self._longest_first_step))
        if not (signs.pulse.stepped and (is_strict or holds_others_up)):
            return startup
        is_evident = self._can_mark or waited >= 0 or self._roster.machine.replicas == 1
        return deadline if is_evident else _UNWATCHED_FACTOR * deadline

    def _limit_without_replicas(self, signs: Signs, waited: float, begun: int, *, is_strict: bool) -> float:
        """A plain script shows only its collectives. So unless `is_strict`, a rank that nobody waits for has
        no limit.
        """
        deadline = self.deadline
        startup = max(self._timeouts.startup, deadline)
        if self._is_warm(signs) and is_strict and signs.pulse.collectives:
            return deadline
        # Until one collective has completed, a rank may be fetching data while the rest wait at a barrier.
        if begun < 2:
            patience = startup
        elif self._is_warm(signs):
            patience = deadline
        else:
            patience = min(_COLD_FACTOR * deadline, startup)
        return deadline if waited > patience else math.inf

    async def _convict(self, attempt: ReplicaAttempt, culprit: Member, seconds: float) -> None:
        """Take everyone's stacks, and have the roster end this attempt.

        If that could lose the state on a mere guess, the attempt is only reported as suspected, and rescued.
        """
        if not self._roster.is_running(attempt) or culprit not in self._signs:
            return
        signs = self._signs[culprit]
        if self._is_spared(attempt, seconds) and signs.suspected_at == signs.moved:
            return
        # The hosts' leases decide whether a cut has lasted too long. Every rank gets a new deadline.
        if await self._is_network_cut():
            for each in self._signs.values():
                each.heard = self._clock
                each.moved = self._clock
            return
        seen: dict[str, Inspected] = {}

        async def take(member: Member) -> None:
            seen[member.path] = await member.inspect(stack=True)

        async with trio.open_nursery() as nursery:
            for member in [*attempt.group.members, *self._others(attempt)]:
                nursery.start_soon(take, member)
        if culprit not in self._signs:  # It has ended meanwhile.
            return
        found = seen[culprit.path]
        cause = None
        if self._is_spared(attempt, seconds):
            signs.suspected_at = signs.moved
            culprit.emit(HangSuspected(round(seconds, 2), self._timeouts.startup, found.stack))
        else:
            # It may have been a long evaluation, which will come again and must then be let through.
            self._floor = max(self._floor, min(2 * self.deadline, self._timeouts.startup))
            attempt.group.stacks = {path: each.stack for path, each in seen.items()}
            cause = Hung(round(seconds, 2), found.stack, found.frozen)
        self._roster.handle(ReplicaStalled(attempt.replica, self._doubted(), culprit.rank or 0, cause))
        if cause:
            self._convicted.add(attempt)
        if cause and found.frozen:  # None of its threads runs, so it cannot save.
            self._roster.abandon_rescue(attempt)

    def _is_spared(self, attempt: ReplicaAttempt, seconds: float) -> bool:
        """Whether an attempt that has stood still for `seconds` is let off for now, by rule 4."""
        is_guess = self._timeouts.hang is None and seconds <= self._timeouts.startup
        return is_guess and self._roster.machine.is_last_holder(attempt.replica, self._doubted())

    def _doubted(self) -> set[int]:
        """The replicas that are well on their way to a verdict themselves, and so are no safe copy of the
        state.
        """

        def stands_still(signs: Signs) -> bool:
            is_silent = self._clock - signs.heard > self.deadline / 2
            return is_silent or (self._clock - signs.moved > self.deadline / 2 and not signs.pulse.waiting)

        attempts = self._roster.attempts.values()
        return {each.replica for each in attempts if any(map(stands_still, self._ranks_of(each).values()))}

    async def _is_network_cut(self) -> bool:
        """Whether any host has lately been out of reach, which would explain why ranks stand still."""
        answers = []

        async def ask(host: Host) -> None:
            answers.append(await host.is_cut_off(quiet=min(self.deadline / 2, 1.0)))

        async with trio.open_nursery() as nursery:
            for host in {member.host for member in self._signs}:
                nursery.start_soon(ask, host)
        return any(answers)

    def _others(self, attempt: ReplicaAttempt) -> list[Member]:
        """Other replicas' ranks, as many as keep an incident a readable size."""
        return [member for member in self._signs if member not in attempt.group.members][:_MOST_OTHER_STACKS]
