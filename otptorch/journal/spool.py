"""Slow writes, done on a thread so that a slow disk or terminal never holds up supervision."""

import queue
import threading
import traceback
from collections.abc import Callable


class Spool:
    """Does writes in order on its own thread, and refuses new ones while `limit` bytes are waiting."""

    # What a waiting write costs beside its payload, so that tiny ones are bounded too.
    _OVERHEAD = 256

    def __init__(self, name: str, limit: int) -> None:
        self._limit = limit
        # The bytes waiting are the difference of these two. One thread writes each, so they need no lock.
        self._accepted = 0
        self._done = 0
        self._abandoned = False
        self._writes: queue.SimpleQueue[tuple[int, Callable[[], object]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, name=f"otptorch-{name}", daemon=True)
        self._thread.start()

    def offer(self, write: Callable[[], object], size: int, *, share: float = 1.0) -> bool:
        """Queue `write` unless more than `share` of the limit is in use. It must handle its own errors."""
        if self._accepted - self._done > self._limit * share:
            return False
        self._accepted += size + self._OVERHEAD
        self._writes.put((size + self._OVERHEAD, write))
        return True

    def mark(self) -> Callable[[], bool]:
        """A function that tells, without waiting, whether the writes accepted so far have been done."""
        accepted = self._accepted
        return lambda: self._done >= accepted

    def flush(self, timeout: float) -> None:
        """Wait for the writes that have been accepted so far."""
        reached = threading.Event()
        self._writes.put((0, reached.set))
        reached.wait(timeout)

    def close(self, timeout: float) -> None:
        """Wait for the accepted writes. Those that have not begun after `timeout` never will."""
        self._writes.put(None)
        self._thread.join(timeout)
        self._abandoned = True

    def _work(self) -> None:
        while True:
            item = self._writes.get()
            if item is None or self._abandoned:
                return
            size, write = item
            try:
                write()
            except BaseException:  # A mistake in one write must not lose all those after it.
                traceback.print_exc()
            self._done += size
