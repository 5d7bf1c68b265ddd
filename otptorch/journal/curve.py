"""A job's loss over a run of any length."""

_POINTS = 2000


class Curve:
    """The loss, in a bounded number of points. Whenever there are too many, neighbours are averaged."""

    def __init__(self) -> None:
        # Sums of the time, the step and the loss, and how many were summed.
        self._sums: list[list[float]] = []
        self._width = 1

    def add(self, at: float, step: int, loss: float) -> None:
        sums = self._sums
        if sums and sums[-1][3] < self._width:
            last = sums[-1]
            last[:] = last[0] + at, last[1] + step, last[2] + loss, last[3] + 1
            return
        if len(sums) == _POINTS:
            pairs = zip(sums[::2], sums[1::2], strict=True)
            sums[:] = [[a + b for a, b in zip(*pair, strict=True)] for pair in pairs]
            self._width *= 2
        sums.append([at, step, loss, 1])

    def points(self) -> list[tuple[float, float, float]]:
        return [(at / count, step / count, loss / count) for at, step, loss, count in self._sums]
