"""A job's loss and its logged numbers over a run of any length, in a bounded amount of memory."""

import math
from typing import NamedTuple

# More than a chart has pixels for. It must be even, since a full curve is halved in pairs.
_MOST_POINTS = 2000


class Point(NamedTuple):
    """A moment, a step and the loss there. In a long run, each is the mean over several steps."""

    at: float
    step: float
    loss: float


class _Sums(NamedTuple):
    """The totals of the steps that make up one point of a curve."""

    at: float
    step: float
    loss: float
    steps: int

    def plus(self, other: "_Sums") -> "_Sums":
        return _Sums(
            self.at + other.at, self.step + other.step, self.loss + other.loss, self.steps + other.steps
        )

    def mean(self) -> Point:
        return Point(self.at / self.steps, self.step / self.steps, self.loss / self.steps)


class LossCurve:
    """The loss by step. Whenever there are too many points, neighbours are averaged in pairs."""

    def __init__(self) -> None:
        self._sums: list[_Sums] = []
        self._steps_per_point = 1

    def add(self, at: float, step: int, loss: float) -> None:
        new = _Sums(at, step, loss, 1)
        if self._sums and self._sums[-1].steps < self._steps_per_point:
            self._sums[-1] = self._sums[-1].plus(new)
            return
        if len(self._sums) == _MOST_POINTS:
            pairs = zip(self._sums[::2], self._sums[1::2], strict=True)
            self._sums = [first.plus(second) for first, second in pairs]
            self._steps_per_point *= 2
        self._sums.append(new)

    def points(self) -> list[Point]:
        return [each.mean() for each in self._sums]


class LossHistory:
    """Averages the losses that the replicas report for one step, and puts each finished step on a curve."""

    def __init__(self) -> None:
        # The mean at the first step for which any replica gave a loss.
        self.first: float | None = None
        self._first_step = 0
        self._curve = LossCurve()
        # These two are of the newest step, which more replicas may still commit.
        self._sum = 0.0
        self._count = 0
        self._earlier_mean = math.nan

    @property
    def latest(self) -> float | None:
        """The mean at the latest step for which any replica gave a loss."""
        mean = self._earlier_mean
        if self._count:
            mean = self._sum / self._count
        if math.isnan(mean):
            return None
        return mean

    def add(self, step: int, loss: float) -> None:
        """Takes one replica's loss at the newest step."""
        self._sum += loss
        self._count += 1
        if step == self._first_step or not self._first_step:
            self._first_step = step
            self.first = self.latest

    def close_step(self, at: float, step: int) -> None:
        """Call it when the job moves on from `step`, which was committed at the moment `at`."""
        if self._count:
            self._earlier_mean = self._sum / self._count
            self._curve.add(at, step, self._earlier_mean)
            self._sum = 0.0
            self._count = 0

    def points(self, at: float | None, step: int) -> list[Point]:
        """The curve, up to and including the newest `step`, which was committed at the moment `at`."""
        points = self._curve.points()
        if self._count and at is not None:
            points.append(Point(at, float(step), self.latest or 0.0))
        return points


class LoggedSeries:
    """One of the numbers that a loop logs: its first value, its latest, and its curve."""

    def __init__(self) -> None:
        self.first: float | None = None
        self.latest = math.nan
        # The step of the latest value, by which the job tells one that comes late.
        self.step = -1
        self.curve = LossCurve()

    def add(self, at: float, step: int, value: float) -> None:
        if self.first is None:
            self.first = value
        self.latest = value
        self.step = step
        if math.isfinite(value):
            self.curve.add(at, step, value)
