"""Getting a failure into the run folder before a supervisor acts on it, in a run that can be taken over.

An agent remembers a dead process until another takes its place, or the host is given back. The journal is
written on a thread, some time after each event. So if a restart overtook that thread and the controller then
died, the next one would find no trace of the failure, and would neither explain it nor count it.
"""

from collections.abc import Callable

import trio

from otptorch.journal.journal import Journal

# Training matters more than its journal, so a disk that stands still holds a restart up only for this long.
_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.001


class WriteAhead:
    """Waits for the journal's disk, unless that has yet to write what an earlier wait gave up on."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._has_disk_recovered: Callable[[], bool] = lambda: True

    async def wait(self) -> None:
        """Return once the run folder has all the events and output so far, or has taken too long."""
        if not self._has_disk_recovered():
            return
        is_written = self._journal.mark()
        with trio.move_on_after(_PATIENCE_SECONDS) as patience:
            while not is_written():
                await trio.sleep(_POLL_SECONDS)
        if patience.cancelled_caught:
            self._has_disk_recovered = is_written
