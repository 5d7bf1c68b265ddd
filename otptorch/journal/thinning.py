"""Keeping a large run's journal small. A small run's is complete."""

import math
from collections import Counter

from otptorch.journal import events

# A run on up to this many hosts has every commit written.
SMALL_RUN_HOSTS = 16
# Beyond that, a job writes one commit in this many seconds, and those that show a recovery.
COMMIT_SECONDS = 1.0
# In any run, so many of users' log records are written at once, and then one in so many seconds.
RECORD_BURST = 10_000
RECORD_SECONDS = 2.0


class TokenBucket:
    """A rate limit: `burst` at once, and then one in every `seconds`."""

    def __init__(self, burst: int, seconds: float) -> None:
        self._burst = burst
        self._seconds = seconds
        self._tokens = float(burst)
        self._at = -math.inf

    def take(self, now: float) -> bool:
        """Whether one more is allowed at the moment `now`."""
        self._tokens = min(self._burst, self._tokens + (now - self._at) / self._seconds)
        self._at = now
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True


class Thinner:
    """Decides which commits and log records are written. Every other event always is."""

    def __init__(self) -> None:
        self._hosts: Counter[str] = Counter()
        # For each job: when its next commit is due to be written, and the last step that we saw.
        self._next_commit: dict[str, float] = {}
        self._step: dict[str, int] = {}
        # The attempt in which each replica was last seen to commit.
        self._attempts: dict[str, int | None] = {}
        # Errors have a limit of their own, so that chatter cannot crowd them out.
        self._records = {is_error: TokenBucket(RECORD_BURST, RECORD_SECONDS) for is_error in (False, True)}
        # Commits are counted by their job's path, and log records under None.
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
            case events.AllocationGranted() | events.ControllerReplaced():
                self._hosts.update(event.hosts)
            case events.AllocationReleased():
                self._hosts -= Counter(event.hosts)
            case events.QuorumChanged():
                self._next_commit.pop(event.path, None)
        return 0

    def _keeps(self, job: str, event: events.StepCommitted, now: float) -> bool:
        """Whether a large job's commit is written."""
        # Of a step's commits only the first can be due, so that its time is when the step ended.
        is_due = event.step != self._step.get(job) and now >= self._next_commit.get(job, now)
        self._step[job] = event.step
        if is_due:
            self._next_commit[job] = now + COMMIT_SECONDS
        # An attempt's first commit is always kept, because it shows that the replica has recovered.
        is_first = self._attempts.get(event.path, 0) != event.attempt
        self._attempts[event.path] = event.attempt
        return is_due or is_first

    def _count(self, stream: str | None, *, is_kept: bool, more: int = 0) -> int | None:
        """The answer for `judge`. `more` counts the records that the process itself has left out."""
        if is_kept:
            return self._left_out.pop(stream, 0) + more
        self._left_out[stream] += 1 + more
        return None
