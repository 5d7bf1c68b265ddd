"""Keeping a large run's journal small. A small run's is complete."""

import math
from collections import Counter

from otptorch.journal import events

# A run on up to this many hosts has every commit written.
SMALL_RUN_HOSTS = 16
# Beyond that, a job writes one commit in this many seconds, and those that show a recovery.
COMMIT_SECONDS = 1.0
# Users' errors, and their other records, in any run: so many at once, and then one in so many seconds.
RECORD_BURST, RECORD_SECONDS = 10_000, 2.0


class Allowance:
    """A token bucket: `burst` at once, refilled by one in every `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._burst, self._seconds = burst, seconds
        self._tokens, self._at = float(burst), -math.inf

    def take(self, now: float) -> bool:
        self._tokens = min(self._burst, self._tokens + (now - self._at) / self._seconds)
        self._at = now
        if is_allowed := self._tokens >= 1:
            self._tokens -= 1
        return is_allowed


class Thinner:
    def __init__(self) -> None:
        self._hosts: Counter[str] = Counter()
        self._next_commit: dict[str, float] = {}
        self._step: dict[str, int] = {}
        # The attempt in which each replica was last seen to commit.
        self._attempts: dict[str, int | None] = {}
        self._records = {is_error: Allowance(RECORD_BURST, RECORD_SECONDS) for is_error in (False, True)}
        self._left_out: Counter[str | None] = Counter()

    def judge(self, event: events.Event, now: float) -> int | None:
        """None to leave the event out. Otherwise, how many like it have been left out since the last."""
        match event:
            case events.StepCommitted() if len(self._hosts) > SMALL_RUN_HOSTS:
                job = events.job_path(event)
                return self._count(job, is_kept=self._keeps(job, event, now))
            case events.Logged():
                is_kept = self._records[event.level == "error"].take(now)
                return self._count(None, is_kept=is_kept, more=event.thinned)
            case events.AllocationGranted():
                self._hosts.update(event.hosts)
            case events.AllocationReleased():
                self._hosts -= Counter(event.hosts)
            case events.QuorumChanged():
                self._next_commit.pop(event.path, None)
        return 0

    def _keeps(self, job: str, event: events.StepCommitted, now: float) -> bool:
        # Only a step's first commit, so that its time is when the step ended.
        is_due = event.step != self._step.get(job) and now >= self._next_commit.get(job, now)
        self._step[job] = event.step
        if is_due:
            self._next_commit[job] = now + COMMIT_SECONDS
        is_first = self._attempts.get(event.path, 0) != event.attempt
        self._attempts[event.path] = event.attempt
        return is_due or is_first

    def _count(self, stream: str | None, *, is_kept: bool, more: int = 0) -> int | None:
        if is_kept:
            return self._left_out.pop(stream, 0) + more
        self._left_out[stream] += 1 + more
        return None
