"""When a controller may tell an agent to forget news, which it keeps for the next controller until then.

News that has arrived is not safe yet. It may wait for a task to turn it into an event, and the event may wait
for a slow disk. A controller that died then would take the only copy with it. So news goes through three
stages: it has *arrived* by one ping of the agent's, is *with the journal* by the next, and is *written* once
the disk has all that the journal had been given at that second ping.
"""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from otptorch.journal.journal import Journal

# While the disk stands still, no more than this many counts wait for it. Later news is counted afterwards.
_MOST_WAITING = 8


class _Waiting(NamedTuple):
    """A count of news that the journal has, and how to ask whether the disk has it too."""

    news: int
    is_written: Callable[[], bool]


class Acknowledgements:
    """Follows one agent's news through the three stages. News is counted from the start of its connection."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._arrived = 0
        self._with_journal = 0
        self._waiting: deque[_Waiting] = deque()

    def at_ping(self, arrived: int) -> int | None:
        """Given how much has arrived, return how much is written, or None if that is no more than before."""
        if self._arrived > self._with_journal and len(self._waiting) < _MOST_WAITING:
            self._with_journal = self._arrived
            self._waiting.append(_Waiting(self._with_journal, self._journal.mark()))
        self._arrived = arrived

        written = None
        while self._waiting and self._waiting[0].is_written():
            written = self._waiting.popleft().news
        return written
