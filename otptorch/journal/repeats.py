"""Telling which events a controller has journalled a second time, after it has taken a run over.

An agent learns a second or two late what its controller has written, so it gives the next controller a rank's
last messages again. That controller knows them by their receipts, and leaves them out. A journal from before
there were receipts has them as new events, with numbers and times of their own, and the fold must not count
those twice. Commits and logged numbers are left to jobs.py, which knows them by their steps.
"""

from collections import deque

from otptorch.journal import events

# The events that come from a rank and that the fold adds up.
RankReport = events.Restored | events.HealFinished | events.StepSkipped | events.CheckpointFailed
# This many are remembered for each child, which is more than it is likely to send in a second.
_REPORTS_KEPT = 64

# An event's type and its step. Other fields, such as a heal's phases, are worked out anew by each controller.
_Key = tuple[type[events.Event], int]


class Repeats:
    """Remembers the latest reports of each child's present attempt, by the child's path."""

    def __init__(self) -> None:
        self._latest: dict[str, deque[_Key]] = {}
        # What `_latest` had at the last takeover, less those that have come again since.
        self._expected: dict[str, list[_Key]] = {}

    def on_takeover(self) -> None:
        self._expected = {path: list(keys) for path, keys in self._latest.items()}

    def on_child_started(self, path: str) -> None:
        """A new attempt may truly do what the last one did, such as restore the same checkpoint."""
        self._latest.pop(path, None)
        self._expected.pop(path, None)

    def is_repeat(self, event: RankReport) -> bool:
        """Whether an earlier controller has journalled this. Call it once for each report, in order."""
        key = (type(event), event.step)
        expected = self._expected.get(event.path, [])
        if key in expected:
            expected.remove(key)
            return True
        self._latest.setdefault(event.path, deque(maxlen=_REPORTS_KEPT)).append(key)
        return False
