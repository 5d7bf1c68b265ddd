"""Finding the ranks that the others keep waiting for, though they never hang.

A replica's ranks send their pulses at the same moments, so each set is a sample of who waits for whom.
A straggler is idle in far fewer samples than the typical rank. A replica that has been dealt fewer
microbatches keeps nobody waiting, so for that one, what counts is how much longer it makes each step.
"""

import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

from otptorch.journal.causes import TooSlow
from otptorch.journal.events import RankSlow
from otptorch.runtime.member import Member
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.evictions import Evictions, JobOutlook
from otptorch.training.control.roster import LiveRoster
from otptorch.training.protocol.membership import ReplicaStalled
from otptorch.training.protocol.messages import Pulse

# A rank is slow if the others wait for it for SHARE of the time, in WINDOWS windows in a row. A window is
# WINDOW pulses long.
WINDOW, SHARE, WINDOWS = 40, 0.25, 3
# While it stays slow, that is told again after this many windows.
_REMINDER_WINDOWS = 60
# The most ranks of one replica that are reported together.
_TOLD_AT_ONCE = 4
# A replica that is dealt fewer microbatches is slow if it still costs this share of a step.
_DRAG = 0.1
# Counts that differ by more include sends and receives, and say nothing of who is ahead.
_COMPARABLE = 64


def idle(pulses: Sequence[Pulse]) -> list[bool]:
    """For each of a replica's ranks at one moment, whether it is waiting for another rank or replica."""
    counts: dict[str, list[int]] = {}
    for pulse in pulses:
        for group, count in pulse.collectives.items():
            counts.setdefault(group, []).append(count)
    least = {group: min(each) for group, each in counts.items() if max(each) - min(each) <= _COMPARABLE}
    return [
        pulse.waiting
        or pulse.communicating
        or any(count > least.get(group, count) for group, count in pulse.collectives.items())
        for pulse in pulses
    ]


class Stragglers:
    """Owns the samples of the current window, and for how many windows each rank has been slow.

    With `evictions`, a replica that stays slow may be ended, so that it gets new hosts.
    """

    def __init__(
        self, roster: LiveRoster, pulse_seconds: float, *, plain: bool, evictions: Evictions | None = None
    ) -> None:
        self._roster = roster
        self._evictions = evictions
        self._window_seconds = WINDOW * pulse_seconds
        self._plain = plain
        self._ticks = 0
        # Each rank's last few pulses, by beat. They do not all arrive at once.
        self._recent: dict[Member, dict[int, Pulse]] = {}
        # The last beat that has been counted for each attempt.
        self._sampled: dict[ReplicaAttempt, int] = {}
        # In this window: in how many samples each rank has been, and in how many of them it was idle.
        self._samples: Counter[Member] = Counter()
        self._idle: Counter[Member] = Counter()
        # For the windows since it was last told, the share that each suspect was waited for.
        self._streaks: dict[Member, list[float]] = {}
        # The ranks that have been reported as slow, and still are.
        self._told: set[Member] = set()

    def hear(self, member: Member, pulse: Pulse) -> None:
        """Keep a pulse that was sent on the beat. One sent in between has no peers to be compared with."""
        if pulse.beat:
            recent = self._recent.setdefault(member, {})
            recent[pulse.beat] = pulse
            if len(recent) > 3:
                del recent[min(recent)]

    def tick(self) -> None:
        """Take a sample of each replica that trains, and judge them at the end of a window."""
        members = self._roster.members
        attempts = [each for each in self._roster.attempts.values() if self._plain or each in members]
        for attempt in attempts:
            self._sample(attempt)
        self._ticks += 1
        if self._ticks % WINDOW == 0:
            self._judge(attempts)
            self._samples.clear()
            self._idle.clear()
            self._recent.clear()
            self._sampled.clear()

    def _sample(self, attempt: ReplicaAttempt) -> None:
        """Count the latest beat from which all of the attempt's ranks have a pulse, unless it has been
        counted.
        """
        members = attempt.group.members
        heard = [self._recent.get(member, {}) for member in members]
        beat = max(set.intersection(*map(set, heard)), default=0) if heard else 0
        if not beat or beat <= self._sampled.get(attempt, 0):
            return
        self._sampled[attempt] = beat
        pulses = [each[beat] for each in heard]
        # Starting up and slow sections are expected to hold the others up.
        if all((pulse.stepped or self._plain) and pulse.allowance is None for pulse in pulses):
            self._samples.update(members)
            self._idle.update(
                member for member, is_idle in zip(members, idle(pulses), strict=True) if is_idle
            )

    def _costs(self, attempts: Sequence[ReplicaAttempt]) -> dict[Member, float]:
        """The ranks that were slow in this window, each with the share of the time that it cost the rest."""
        # How much of the time each rank was idle, if it has enough samples to tell.
        shares = {member: self._idle[member] / n for member, n in self._samples.items() if n >= WINDOW / 2}
        typical = statistics.median_high(shares.values()) if shares else 0.0
        costs = {member: typical - share for member, share in shares.items() if typical - share >= SHARE}
        for attempt in attempts:
            drag = self._roster.entry(attempt).drag
            sampled = [member for member in attempt.group.members if member in shares]
            if drag >= _DRAG and sampled:
                # Its slow ranks are those that its others wait for, or else all of them.
                busiest = min(shares[member] for member in sampled)
                slow = [member for member in sampled if shares[member] - busiest < SHARE]
                costs |= {member: max(drag, costs.get(member, 0)) for member in slow}
        return costs

    def _judge(self, attempts: Sequence[ReplicaAttempt]) -> None:
        """End a window. Report the ranks that have been slow for long enough, and perhaps evict a replica."""
        costs = self._costs(attempts)
        self._streaks = {member: [*self._streaks.get(member, ()), cost] for member, cost in costs.items()}
        self._told &= self._streaks.keys()
        due = {}
        for member, streak in self._streaks.items():
            windows = _REMINDER_WINDOWS if member in self._told else WINDOWS
            if len(streak) >= windows:
                due[member] = streak
        self._tell(attempts, due)
        self._told |= due.keys()
        self._streaks |= {member: [] for member in due}
        if self._evictions:
            self._evict(self._evictions, attempts, costs)

    def _evict(
        self, evictions: Evictions, attempts: Sequence[ReplicaAttempt], costs: Mapping[Member, float]
    ) -> None:
        """Have the roster end a replica if `evictions` says so. Its cost is that of its slowest rank."""
        slowest: dict[int, Member] = {}
        for attempt in attempts:
            slow = [member for member in attempt.group.members if member in costs and member in self._told]
            if slow:
                slowest[attempt.replica] = max(slow, key=costs.__getitem__)
        machine = self._roster.machine
        outlook = JobOutlook(
            machine.entries, machine.members, machine.can_spare_one, machine.step, machine.steps_left
        )
        now = self._ticks / WINDOW * self._window_seconds
        evicted = evictions.review(now, outlook, {replica: costs[each] for replica, each in slowest.items()})
        if evicted:
            replica, seconds = evicted
            cause = TooSlow(round(costs[slowest[replica]], 2), round(seconds, 1))
            self._roster.handle(ReplicaStalled(replica, rank=slowest[replica].rank or 0, cause=cause))

    def _tell(self, attempts: Sequence[ReplicaAttempt], due: Mapping[Member, list[float]]) -> None:
        """Journal each replica's slowest ranks, or the replica as a whole if most of its ranks are slow."""

        def event(streak: list[float]) -> RankSlow:
            return RankSlow(round(statistics.mean(streak), 2), round(len(streak) * self._window_seconds, 1))

        for attempt in attempts:
            slow = [member for member in attempt.group.members if member in due]
            slow.sort(key=lambda member: statistics.mean(due[member]), reverse=True)
            if len(slow) > max(1, len(attempt.group.members) // 2):
                attempt.group.context.emit(event(due[slow[0]]))
            else:
                for member in slow[:_TOLD_AT_ONCE]:
                    member.emit(event(due[member]))
