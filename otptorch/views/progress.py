"""The progress bar that a terminal gets for each job: its step, its loss, its replicas and the time left."""

from collections import deque

from otptorch.journal import events
from otptorch.journal.jobs import JobState
from otptorch.views.formatting import count, duration

_CELLS = 20
# The pace is that of so many of the last updates, which come about ten times a second at most.
_UPDATES_KEPT = 300
# A loop that is to end by `break` is often given a number of steps that it will never reach.
_LONGEST_SECONDS = 1000 * 86400


class ProgressBar:
    def __init__(self) -> None:
        self._plan = events.LoopStarted()
        # When the job had done what share of its work.
        self._history: deque[tuple[float, float]] = deque(maxlen=_UPDATES_KEPT)

    def plan(self, event: events.LoopStarted) -> None:
        self._plan = event

    def _share(self, commit: events.StepCommitted) -> float | None:
        """A loop with both limits ends at the nearer one."""
        pairs = [(commit.step, self._plan.steps), (commit.samples, self._plan.samples)]
        shares = [min(1.0, done / total) for done, total in pairs if total and done is not None]
        return max(shares, default=None)

    def _seconds_left(self, now: float, share: float) -> float | None:
        if self._history and share < self._history[-1][1]:  # The job has gone back to a checkpoint.
            self._history.clear()
        self._history.append((now, share))
        then, share_then = self._history[0]
        if share == share_then:
            return None
        return (1 - share) * (now - then) / (share - share_then)

    def line(self, now: float, job: JobState, commit: events.StepCommitted) -> str:
        share = self._share(commit)
        left = None if share is None else self._seconds_left(now, share)
        is_endless = left is not None and left > _LONGEST_SECONDS
        parts = [f"step {job.step}"]
        if share is not None and not is_endless:
            total = f"/{self._plan.steps}" if self._plan.steps else ""
            parts = [f"[{'#' * int(share * _CELLS):-<{_CELLS}}]", f"step {job.step}{total}"]
        if job.loss is not None:
            parts.append(f"loss {job.loss:.3f}")
        parts.append(count(len(job.participants), "replica"))
        if left is not None and not is_endless:
            parts.append(f"{duration(left)} left")
        return "  ".join(parts)
