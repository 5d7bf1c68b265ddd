"""How long a job's rounds usually take, and which of them were stalls.

A *round* is the time from one step's first commit to the next one's. Under DiLoCo it has many steps.

A controller that takes a run over journals the commits that it has missed, all with the time of the takeover.
Until the first commit that was journalled as it happened, the job is *catching up*. The times of the commits
in between mean nothing, so that whole stretch is judged as one round.
"""

import math
import statistics
from collections import deque
from typing import NamedTuple

# The usual time of a step is the median of so many rounds, so that a few slow ones do not move it.
_PACES_KEPT = 15
# A round with a failure or a new quorum in it is a stall once it takes this many times the usual.
_STALL_FACTOR = 1.25
# Any other round must be far longer, both in proportion and in seconds, since steps do vary.
_QUIET_STALL_FACTOR = 3.0
_QUIET_STALL_SECONDS = 5.0
# After a takeover, a commit is a missed one if it follows the last in under this share of the usual time.
_MISSED_FACTOR = 0.5
# That usual time for a step, in a job that has no pace yet.
_ASSUMED_PACE = 0.01
# Missed commits are journalled at once. Without this limit, a job that had sped up would never catch up.
_CATCH_UP_SECONDS = 60.0


class FirstCommit(NamedTuple):
    """The first commit of a step."""

    at: float
    step: int


class LateRound(NamedTuple):
    """A stall: a round that `began` at that moment has taken `seconds` beyond the usual."""

    began: float
    seconds: float


class _CatchUp(NamedTuple):
    """A takeover whose missed commits may still be coming."""

    taken_over_at: float
    # The job's last commit under the earlier controller.
    last: FirstCommit


class Rounds:
    """Learns one job's pace from its rounds, and judges each round by the pace so far."""

    def __init__(self) -> None:
        # Whether the round under way has seen a failure or a new quorum.
        self.is_disturbed = False
        # The seconds that a step took, in each of the latest rounds that nothing disturbed.
        self._paces: deque[float] = deque(maxlen=_PACES_KEPT)
        # How many steps the last round had, which is what the next is expected to have.
        self._steps = 0
        self._catch_up: _CatchUp | None = None

    @property
    def pace(self) -> float | None:
        """The seconds that a step takes when nothing is wrong."""
        if not self._paces:
            return None
        return statistics.median(self._paces)

    @property
    def is_catching_up(self) -> bool:
        return self._catch_up is not None

    def on_takeover(self, now: float, last: FirstCommit) -> None:
        """A second takeover in one stretch of catching up prolongs that stretch."""
        if self._catch_up:
            last = self._catch_up.last
        self._catch_up = _CatchUp(now, last)

    def stop_catching_up(self) -> None:
        self._catch_up = None

    def overdue(self, took: float) -> float:
        """What the round under way has taken beyond the usual, if that is far too long. Otherwise 0."""
        return self._excess(took, self._steps, is_disturbed=False)

    def judge(self, start: FirstCommit, end: FirstCommit) -> LateRound | None:
        """Take the round between these two commits. Returns its stall, if it had one."""
        self._steps = end.step - start.step
        if self._catch_up:
            if self._is_missed(self._catch_up, start, end):
                return None
            start = self._catch_up.last
            self._catch_up = None
        took = end.at - start.at
        steps = end.step - start.step
        excess = self._excess(took, steps, is_disturbed=self.is_disturbed)
        if not self.is_disturbed:
            self._paces.append(took / steps)
        return LateRound(start.at, excess) if excess else None

    def _is_missed(self, catch_up: _CatchUp, start: FirstCommit, end: FirstCommit) -> bool:
        """Whether the commit at the `end` of a round may be from before the takeover."""
        if start.step == catch_up.last.step:
            return True  # The first one comes after the controllers' silence, so its time cannot tell.
        usual = (self.pace or _ASSUMED_PACE) * self._steps
        is_recent = end.at - catch_up.taken_over_at < _CATCH_UP_SECONDS
        return is_recent and end.at - start.at < _MISSED_FACTOR * usual

    def _excess(self, took: float, steps: int, *, is_disturbed: bool) -> float:
        """What `steps` steps in `took` seconds have taken beyond the usual, or 0 if that is no stall."""
        factor = _STALL_FACTOR
        if not is_disturbed:
            if took <= _QUIET_STALL_SECONDS:
                return 0.0
            factor = _QUIET_STALL_FACTOR
        usual = (self.pace or math.inf) * steps
        if took > factor * usual:
            return took - usual
        return 0.0
