"""Injecting faults, on demand or on a seeded schedule."""

import itertools
import random
import signal
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

import trio

from otptorch.journal.events import FaultInjected
from otptorch.runtime import wire
from otptorch.training.control.roster import LiveRoster
from otptorch.training.protocol.messages import Inject
from otptorch.training.protocol.roster import Roster
from otptorch.tree.checks import check_choice, check_count, check_seconds
from otptorch.tree.exits import SpecError

# The faults that are a signal from the rank's agent.
_SIGNALS = {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV, "freeze": signal.SIGSTOP}
# The rank is killed when it has copied half of its next snapshot.
MID_SNAPSHOT = "mid-snapshot"
# The faults that a rank does to itself: see rank/sabotage.py.
_FROM_WITHIN = (
    "exception",
    "exit",
    "oom",
    "abort",
    "hang",
    "hang-gil",
    "slow",
    "throttle",
    "drift",
    MID_SNAPSHOT,
)
# The faults that need not end the rank at once, so that its attempt does not count as doomed.
_SURVIVABLE = ("abort", "slow", "throttle", "drift", MID_SNAPSHOT, "lighthouse")
# "lighthouse" and "agent" kill the job's Lighthouse, and the agent of the rank's host.
KINDS = (*_SIGNALS, *_FROM_WITHIN, "lighthouse", "agent")


@dataclass(frozen=True)
class Faults:
    """A seeded schedule of faults, with which to test that a job recovers.

    A fault waits until its target is training and, if the job has several replicas, until another is too. So
    it tests recovery, and not the loss of every copy.

    Args:
        every: The seconds between faults.
        kinds: The kinds to choose from. `otptorch inject --help` lists them.
        seed: Fixes the sequence of kinds and targets.
        after_step: No fault comes before this step is committed.
        limit: The most faults to inject. By default there is no limit.

    Raises:
        SpecError: A kind is unknown, or a number is out of range.

    Example:
        ```python
        TrainingJob("job", train, replicas=3, faults=Faults(every=60, kinds=["kill", "hang"]))
        ```
    """

    every: float
    _: KW_ONLY
    kinds: Sequence[str] = ("kill",)
    seed: int = 0
    after_step: int = 0
    limit: int | None = None

    def __post_init__(self) -> None:
        check_seconds("Faults", "every", self.every, zero=self.limit is not None)
        check_count("Faults", "after_step", self.after_step, least=0)
        check_count("Faults", "limit", self.limit or 0, least=0)
        if isinstance(self.kinds, str) or not self.kinds:
            raise SpecError(f"Faults: kinds is {self.kinds!r}. Use a list, such as ['kill', 'hang'].")
        for kind in self.kinds:
            check_choice("Faults", "kind", kind, KINDS)

    def check_possible(self, *, has_lighthouse: bool, is_python: bool) -> None:
        """Raise SpecError if a job of a Script could never be dealt one of the kinds.

        We cannot reach a script's state, so it cannot drift. A program cannot be told to harm itself.
        """
        for kind in self.kinds:
            is_missing = kind == "drift" or (kind == "lighthouse" and not has_lighthouse)
            if is_missing or (kind in _FROM_WITHIN and not is_python):
                raise SpecError(f"Faults: this job has nothing that {kind!r} could strike. Leave it out.")


class Injector:
    """Deals faults to one job's processes, for `JobHandle.inject` and for a schedule of `Faults`.

    `plain` is for a script without replicas, which commits no steps and counts as training once it runs.
    """

    def __init__(self, roster: LiveRoster, ranks: int, *, plain: bool, takes_snapshots: bool) -> None:
        self._roster = roster
        self._ranks = ranks
        self._plain = plain
        self._takes_snapshots = takes_snapshots

    @property
    def _replicas(self) -> int:
        return self._roster.machine.replicas

    def inject(self, kind: str, replica: int | None, rank: int) -> str:
        """Deal one fault now, and return the path of its target. `replica` defaults to the last.

        Raises LookupError if there is no such process now, or if it cannot suffer that kind.
        """
        check_choice("inject", "kind", kind, KINDS)
        attempts = self._roster.attempts
        if replica is None:
            replica = max(attempts, default=0)
        attempt = attempts.get(replica)
        member = None
        if kind == "lighthouse":
            member = self._roster.lighthouse.member
        elif attempt and 0 <= rank < len(attempt.group.members):
            member = attempt.group.members[rank]
        if member is None or not (member.ready and member.alive):
            target = "Lighthouse" if kind == "lighthouse" else f"rank {rank} of replica {replica}"
            raise LookupError(
                f"No {target} is running now. The job has replicas 0 to {self._replicas - 1}, "
                f"each with ranks 0 to {self._ranks - 1}."
            )
        if kind in _FROM_WITHIN and not member.is_python:
            raise LookupError(
                f"{kind} needs a Python script. For a program, use {', '.join(_SIGNALS)} or agent."
            )
        is_of_replicas = isinstance(self._roster.machine, Roster)
        has_state = is_of_replicas and attempt and self._roster.entry(attempt).commits
        if kind == "drift" and not has_state:
            raise LookupError("drift needs a replica that has trained, in a job that is not of a Script.")
        if kind == MID_SNAPSHOT and not (self._takes_snapshots and self._roster.members == {attempt}):
            raise LookupError(
                f"{kind} needs a replica that takes snapshots: one that trains alone, and is no Script. "
                "Use kill, or first scale the job to 1 replica."
            )
        member.emit(FaultInjected(kind))
        if kind not in _SURVIVABLE and attempt:
            attempt.doomed_at = attempt.doomed_at or trio.current_time()
        if kind == "agent":
            member.host.send(wire.Die())
        elif kind in _FROM_WITHIN:
            member.tell(Inject(kind))
        else:
            member.signal(_SIGNALS.get(kind, signal.SIGKILL))
        return member.path

    async def follow(self, faults: Faults, done: int = 0) -> None:
        """Deal the schedule's faults, less the first `done`, which earlier controllers have dealt."""
        chance = random.Random(faults.seed)
        while self._roster.machine.step < faults.after_step or not self._training():
            await trio.sleep(0.02)
        for number in itertools.islice(itertools.count(), faults.limit):
            kind = chance.choice(faults.kinds)
            replica = chance.randrange(self._replicas)
            rank = chance.randrange(self._ranks)
            # The draws above are made even so, or the rest of the sequence would differ.
            if number < done:
                continue
            await trio.sleep(faults.every)
            while not self._try(kind, replica % self._replicas, rank):  # The job may have shrunk.
                await trio.sleep(0.02)

    def _training(self) -> set[int]:
        """The replicas that have committed a step in their current attempt, and have no fatal fault on its
        way.
        """
        attempts = self._roster.attempts.values()
        return {
            attempt.replica
            for attempt in attempts
            if (self._roster.entry(attempt).commits or self._plain) and not attempt.is_doomed
        }

    def _try(self, kind: str, replica: int, rank: int) -> bool:
        """Deal the fault if its target is training, and is not the only replica of several that is."""
        training = self._training()
        has_enough = len(training) >= min(2, self._replicas)
        if self._roster.machine.is_ending or replica not in training or not has_enough:
            return False
        try:
            self.inject(kind, replica, rank)
        except LookupError:
            return False
        return True
