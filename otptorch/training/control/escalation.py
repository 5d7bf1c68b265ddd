"""A training job's `decide` functions: which failures another try cannot cure.

A failure is first put to its replica's supervisor, which restarts the ranks on the same hosts. If that gives
up, the job's supervisor gets new hosts for the replica. A *fatal* failure, such as a lost state, makes both
give up. Wherever the answer is None, the supervisor goes by its budget of restarts.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import trio

from otptorch.journal.causes import (
    BadCheckpoint,
    BadData,
    BadLoop,
    Drifted,
    Exited,
    LostState,
    Raised,
    Refused,
    TooSlow,
)
from otptorch.training.control.spec import JobSpec
from otptorch.training.protocol.dealing import PieceName
from otptorch.training.protocol.membership import NO_DONOR_LEFT, Membership
from otptorch.training.protocol.suspects import DEATHS, MOST_SKIPPED, Blame, began_in_worker
from otptorch.tree import policy
from otptorch.tree.budget import Budget
from otptorch.tree.exits import Exit

# Exceptions of these kinds come from the code or its configuration, not from the host that it runs on.
_MISTAKES = {
    *("ArithmeticError", "AssertionError", "AttributeError", "ImportError", "IndentationError", "IndexError"),
    *("KeyError", "ModuleNotFoundError", "NameError", "NotImplementedError", "SyntaxError", "TypeError"),
    *("UnboundLocalError", "ValueError", "ZeroDivisionError"),
}

# So many times in a row, a replica's restart is free if it has only lost its last donor in a heal.
_FREE_LOST_DONORS = 8

EPILOGUE_FAILED = "the code after the training loop failed"

# What a `decide` function returns.
Answer = policy.Decision | policy.GiveUp | None


class DiedOn(NamedTuple):
    """The data that an attempt was computing when it died, if any, and what that death is taken to show."""

    name: PieceName | None
    blame: Blame


class _OwnError(NamedTuple):
    """An exception or a bad exit status, and the step that the replica had committed by then."""

    step: float
    exit: Exit


class _ChargedFailure(NamedTuple):
    """A failure that has cost a replica a restart, and the data that it was computing."""

    name: PieceName | None
    replica: int
    exit: Exit


@dataclass
class ReplicaHistory:
    """One replica's history, across its attempts and allocations."""

    # How many attempts in a row may get no further than `best_step`. Restarts that are far apart never use up
    # `max_restarts`, so without this a replica could fail at the same step for ever.
    futile_attempts: Budget
    best_step: int = 0
    # Commits past `best_step` in the current attempt. The first can be a peer's work, got by healing.
    new_commits: int = 0
    # Whether the current attempt had got to the code after the loop.
    had_finished: bool = False
    last_step: int | None = None  # Committed in the current attempt.
    # A later commit clears this. One that is left when the job ends may be of the code after the loop.
    error: _OwnError | None = None
    died_on: DiedOn | None = None
    # Whether a majority has found its state wrong before, on the hosts that it has.
    has_drifted: bool = False
    # This has a limit, since replicas that all wait for a state could otherwise restart each other for ever.
    lost_donors: Budget = field(default_factory=lambda: Budget(allowed=_FREE_LOST_DONORS))

    def begin_attempt(self) -> None:
        self.new_commits = 0
        self.had_finished = False
        self.last_step = None
        self.died_on = None

    def committed(self, step: int) -> None:
        self.last_step = step
        self.error = None
        self.lost_donors.refill()
        self.new_commits += step > self.best_step
        self.best_step = max(self.best_step, step)


class Escalation:
    """Owns each replica's history of failures, and answers for the job's supervisors.

    `refund` takes a failure off a replica's budget of restarts.
    """

    def __init__(self, roster: Membership[Any], job: JobSpec, refund: Callable[[int, Exit], None]) -> None:
        self.records: defaultdict[int, ReplicaHistory] = defaultdict(
            lambda: ReplicaHistory(Budget(allowed=max(job.max_restarts, 1)))
        )
        self._roster = roster
        self._plain = job.replicas is None
        self._skips_bad_samples = job.bad_samples == "skip"
        self._refund = refund
        # The latest failures that were counted against a replica, though its data may prove to be the cause.
        self._charged: deque[_ChargedFailure] = deque(maxlen=64)
        # The type and the message of each likely bug that has used up an allocation since the last progress.
        self._mistakes: set[tuple[str, str]] = set()
        # The Lighthouse's restarts are not new allocations, so they have a budget of their own.
        self._lighthouse_restarts = Budget(allowed=10, within=10.0)
        # Once this is set, the job's supervisor gives up too, with the same words.
        self._fatal: policy.GiveUp | None = None

    def in_replica(self, replica: int, exit: Exit) -> Answer:
        """What a replica's supervisor does about a failure of its ranks. None leaves that to its budget."""
        record = self.records[replica]
        is_error = isinstance(exit.cause, Raised | Exited)
        if is_error and record.had_finished:
            record.error = _OwnError(math.inf, exit)
        elif is_error and record.last_step is not None:
            record.error = _OwnError(record.last_step, exit)
        if isinstance(exit.cause, LostState):
            self._fatal = policy.GiveUp("the training state is lost")
        elif isinstance(exit.cause, BadCheckpoint):
            self._fatal = policy.GiveUp("its checkpoints cannot be used")
        elif isinstance(exit.cause, BadData):
            self._fatal = policy.GiveUp("its data cannot be used")
        elif isinstance(exit.cause, BadLoop):
            self._fatal = policy.GiveUp("its training loop must be corrected")
        elif not self._roster.needs(replica):
            return "stop"
        elif is_error and record.had_finished:
            return "stop"  # It would only fail again. The job fails once the others have ended.
        elif isinstance(exit.cause, Refused):
            self._fatal = policy.GiveUp("its request for hosts cannot be granted")
        elif isinstance(exit.cause, Drifted) and not exit.cause.is_guess and record.has_drifted:
            return policy.GiveUp("its state has gone wrong twice on these hosts")
        elif exit.cause == NO_DONOR_LEFT and record.lost_donors.spend():
            return self._fatal or "restart_free"  # The failure is its donor's, who pays for it.
        elif record.died_on and self._blames_data(replica, exit, *record.died_on):
            return self._fatal or "restart_free"
        elif not (self._plain or exit.spoils_allocation):
            record.has_drifted |= isinstance(exit.cause, Drifted) and not exit.cause.is_guess
            return self._count_if_futile(record) or self._fatal
        return self._fatal

    def _count_if_futile(self, record: ReplicaHistory) -> policy.GiveUp | None:
        """Give up on these hosts if too many attempts in a row have failed without getting further."""
        futile = record.futile_attempts
        if record.new_commits > 1:
            self._mistakes.clear()
            futile.refill()
        elif not futile.spend():
            futile.refill()  # The next hosts get as many tries.
            return policy.GiveUp(
                f"{futile.allowed + 1} attempts in a row got no further than step {record.best_step}"
            )
        return None

    def _blames_data(self, replica: int, exit: Exit, name: PieceName | None, blame: Blame) -> bool:
        """Whether the data is to blame for this failure, which then costs the replica no restart.

        Data that cannot be skipped is fatal. Once samples are skipped, their earlier victims are refunded.
        """
        if blame is Blame.NONE:
            self._charged.append(_ChargedFailure(name, replica, exit))
            return False
        if blame is Blame.UNSKIPPABLE:
            self._fatal = policy.GiveUp("its source cannot be read past a bad batch")
        elif blame is Blame.ENDLESS:
            self._fatal = policy.GiveUp(
                f"{MOST_SKIPPED} batches in a row were skipped, and the next kills too"
            )
        elif blame is Blame.CONDEMNED and not self._skips_bad_samples:
            self._fatal = policy.GiveUp(f"the same samples have killed their trainer {DEATHS} times")
        elif blame is Blame.CONDEMNED:
            for died_on, innocent, failure in self._charged:
                # A worker that read ahead may have died of these samples while its rank computed others.
                if died_on == name or (began_in_worker(exit.cause) and began_in_worker(failure.cause)):
                    self._refund(innocent, failure)
                    self.records[innocent].futile_attempts.refill()
        return True

    def epilogue_error(self) -> Exit | None:
        """An error that came after the last step: no peer has made up for it, as for a lost step."""
        errors = (record.error for record in self.records.values() if record.error)
        return next((exit for step, exit in errors if step >= self._roster.step), None)

    def in_job(self, exit: Exit) -> Answer:
        """What the job's supervisor does about a failure of the Lighthouse, or of a replica as a whole."""
        if exit.name == "lighthouse":
            if self._lighthouse_restarts.spend(trio.current_time()):
                return "restart_free"
            return policy.GiveUp("the Lighthouse keeps failing")
        record = self.records[int(exit.name.removeprefix("replica-"))]
        # The replica is leaving its hosts, and a drift on others is a first one again.
        record.has_drifted = False
        if isinstance(exit.cause, TooSlow):  # Evictions have a budget of their own, which ends no job.
            return self._fatal or "restart_free"
        if self._fatal or exit.reason != "gave_up":
            return self._fatal
        if self._plain:
            return policy.GiveUp("its restarts are used up")
        cause = exit.cause
        if isinstance(cause, Raised) and cause.base in _MISTAKES and record.new_commits <= 1:
            mistake = cause.type, cause.message
            if mistake in self._mistakes:
                return policy.GiveUp(
                    f"the same {cause.type} on two allocations is a bug that no host will cure"
                )
            self._mistakes.add(mistake)
        return "restart"
