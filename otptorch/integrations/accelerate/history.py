"""What a replay must know of the job's past, and how it gets to a replacement that has not joined yet."""

import math
import time
from collections.abc import Hashable

from otptorch.runtime.link import current_link
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.protocol.history import HistoryNews, HistoryWanted

# The most that one rank's records may take. They go to the controller, and with each heal and save.
_MOST_BYTES = 16 << 20
# The writer tells the controller of its step this often. The others wait while those since then are replayed.
_TELLING_SECONDS = 0.5
_ANSWER_SECONDS = 30.0


class LoopHistory:
    """Records that never change, such as an evaluation's outputs, each under a key that names its step."""

    def __init__(self, replica: FrameworkReplica) -> None:
        self.records: dict[Hashable, bytes] = {}
        self._replica = replica
        # How many of the records the controller has from us, and since when. None unless we are the writer.
        self._told: int | None = None
        self._told_at = -math.inf

    @property
    def room(self) -> int:
        """How many more bytes of records may be kept."""
        return _MOST_BYTES - sum(map(len, self.records.values()))

    def replace(self, records: dict[Hashable, bytes]) -> None:
        """Takes the records that a heal has brought. As the writer, we would tell all of them anew."""
        self.records = records
        self._told = None

    def tell(self, step: int) -> None:
        """If we are the writer, sends the controller the new records, and the step that a replay may reach.

        The records must be complete up to that step, and the script must have gone on after it.
        """
        if not self._replica.is_writer:
            self._told = None
            return
        now = time.monotonic()
        if self._told == len(self.records) and now < self._told_at + _TELLING_SECONDS:
            return
        news = dict(list(self.records.items())[self._told :])
        current_link().send(HistoryNews(step, news, is_whole=self._told is None))
        self._told = len(self.records)
        self._told_at = now

    def fetch(self) -> int:
        """Take what the controller has. Returns the step up to which all our ranks can now replay."""
        link = current_link()
        link.send(HistoryWanted(frozenset(self.records)))
        try:
            history = link.expect(HistoryNews, timeout=_ANSWER_SECONDS)
        except TimeoutError:  # The controller is being replaced. A heal will bring the history too.
            history = HistoryNews()
        self.records |= history.records
        return min(self._replica.gather_ranks(history.step))
