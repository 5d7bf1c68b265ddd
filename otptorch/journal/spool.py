"""Slow writes, kept away from supervision."""

import queue
import threading
from collections.abc import Callable


class Spool:
    """Does writes in order on its own thread, and refuses new ones while `limit` bytes are waiting."""

    # What a waiting write costs beside its payload, so that tiny ones are bounded too.
    _OVERHEAD = 256

    def __init__(self, name: str, limit: int) -> None:
        self._limit = limit
        # Each counter has one writer, so neither needs a lock.
        self._accepted = 0
        self._done = 0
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

    def close(self, timeout: float) -> None:
        self._writes.put(None)
        self._thread.join(timeout)

    def _work(self) -> None:
        while item := self._writes.get():
            size, write = item
            write()
            self._done += size
