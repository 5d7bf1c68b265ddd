"""What a script's loop has been through, kept in the controller for replacements that have yet to join.

A replacement of an Accelerate script replays the loop up to the job's step. With this history it does so
before it joins, while the others train on. The history is also part of the job's state, so nothing is lost
with this copy: a replacement that finds none replays after its heal.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

# The most that is kept, for all ranks together. A larger history is dropped.
_MOST_BYTES = 256 << 20


@dataclass(frozen=True)
class HistoryNews:
    """From each rank of the writer, and in answer to `HistoryWanted`.

    With it, a loop can be replayed up to `step`. Unless it `is_whole`, it has only the new records.
    """

    # It may be large, and a later controller does without it. So no agent keeps it in a transcript.
    topic: ClassVar[str] = ""

    step: int = 0
    records: Mapping[Hashable, bytes] = field(default_factory=dict)
    is_whole: bool = False


@dataclass(frozen=True)
class HistoryWanted:
    """From any rank, with the keys of the records that it has."""

    known: frozenset[Hashable]


class HistoryKeeper:
    """The controller's copy of the history, by rank. `ranks` is the size of a replica."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._by_rank: dict[int, HistoryNews] = {}

    def keep(self, rank: int, news: HistoryNews) -> None:
        """Add the news to that rank's history, or drop the history if it has a hole or grows too large."""
        before = self._by_rank.pop(rank, None)
        if news.is_whole:
            before = HistoryNews()
        if before is None:  # We have missed some records.
            return
        records = {**before.records, **news.records}
        if sum(map(len, records.values())) * self._ranks <= _MOST_BYTES:
            self._by_rank[rank] = HistoryNews(news.step, records)

    def answer(self, rank: int, question: HistoryWanted, *, is_training: bool) -> HistoryNews:
        """The records that a rank lacks.

        While nobody trains there are none: the job may go back to a checkpoint, which no replay may pass.
        """
        history = self._by_rank.get(rank)
        if history is None or not is_training:
            return HistoryNews()
        news = {key: record for key, record in history.records.items() if key not in question.known}
        return HistoryNews(history.step, news)
