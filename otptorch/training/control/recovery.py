"""Timing a replica's recovery by phase, on the controller's clock."""

from itertools import pairwise

import trio


class Recovery:
    """The moments of one replica's recovery so far, across its attempts.

    A recovery runs from the first failure to the heal, so attempts that fail on the way count as `start`.
    """

    def __init__(self) -> None:
        self._marks: dict[str, float] = {}

    def noticed(self, began: float) -> None:
        """A failure has been found, which `began` at that moment."""
        if "noticed" not in self._marks:
            self._marks = {"began": began, "noticed": trio.current_time()}

    def stopped(self) -> None:
        """The failed attempt's processes have ended."""
        self._marks.setdefault("stopped", trio.current_time())

    def started(self) -> None:
        """A rank of the new attempt runs."""
        self._marks["started"] = trio.current_time()

    def clear(self) -> None:
        """The replica is training, so its next failure begins a new recovery."""
        self._marks = {}

    def healed(self, waited: float, transfer: float) -> dict[str, float]:
        """End the recovery, and return the seconds of each phase.

        The rank has `waited` so many seconds for a donor, and `transfer` is how long the state took to
        arrive. Phases that did not happen, as when a live replica fell behind, are 0.
        """
        # We go back from the end of the set-up, so that no phase can have a negative length.
        moments = [trio.current_time() - transfer - waited]
        for mark in ("started", "stopped", "noticed", "began"):
            moments.insert(0, min(self._marks.get(mark, moments[0]), moments[0]))
        self.clear()
        spans = (end - start for start, end in pairwise(moments))
        phases = dict(zip(("detect", "stop", "start", "setup"), spans, strict=True))
        phases |= {"quorum": max(waited, 0.0), "transfer": transfer}
        return {name: round(seconds, 4) for name, seconds in phases.items()}
