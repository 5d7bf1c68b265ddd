"""Reading data so that a replica's replacement carries on where its last committed sync left off."""

import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from otptorch.journal.events import DataEnded
from otptorch.training.protocol.progress import Position
from otptorch.training.rank.vitals import vitals

# A loader's own state is shared with the peers this often. Batches since then are read again and dropped.
_SNAPSHOT_BATCHES = 100


def _is_stateful(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def can_read_ahead(source: object) -> bool:
    """On a guess at the position. An iterator could not go back, and a snapshot saves the reading."""
    return not (_is_stateful(source) or isinstance(source, Iterator))


class Cursor:
    """Iterates over `source` for `epochs` epochs, or for ever, from a position."""

    def __init__(self, source: Any, epochs: int | None, start: Position) -> None:
        self._source = source
        self._epochs = epochs
        self._is_stateful = _is_stateful(source)
        self._epoch = self._count = self._snapshot_count = self._offered_count = 0
        self._may_be_empty = False
        if start.snapshot:
            self._epoch, self._count, state = pickle.loads(start.snapshot)
            self._snapshot_count, self._may_be_empty = self._count, True
            self._source.load_state_dict(state)
        elif size := self._epoch_size():
            self._epoch = start.batches // size
            self._count = self._epoch * size
        self._batches = self._read()
        self.skip_to(start.batches)

    def skip_to(self, batches: int) -> bool:
        """False if it is past that already."""
        if batches < self._count:
            return False
        with vitals.slow(None):
            for _ in itertools.islice(self._batches, batches - self._count):
                pass
        return True

    def _epoch_size(self) -> int | None:
        try:
            return len(self._source)
        except TypeError:  # A DataLoader has __len__ even if its dataset has none.
            return None

    def _read(self) -> Iterator[Any]:
        while self._epochs is None or self._epoch < self._epochs:
            for each in (self._source, getattr(self._source, "sampler", None)):
                if each is not None and hasattr(each, "set_epoch"):
                    each.set_epoch(self._epoch)
            before = self._count
            for batch in self._source:
                self._count += 1
                yield batch
            if self._count == before and not self._may_be_empty:
                return  # A generator has only one epoch in it.
            self._epoch, self._may_be_empty = self._epoch + 1, False

    def __iter__(self) -> Iterator[Any]:
        return self._batches

    @property
    def batches(self) -> int:
        """How many batches have been read, over all epochs."""
        return self._count

    def position(self) -> tuple[int, bytes]:
        """The batches read, and a snapshot if one is due."""
        if not self._is_stateful or self._count - self._snapshot_count < _SNAPSHOT_BATCHES:
            return self._count, b""
        self._offered_count = self._count
        return self._count, pickle.dumps((self._epoch, self._count, self._source.state_dict()))

    def published(self) -> None:
        self._snapshot_count = self._offered_count

    def report(self, committed: Position) -> DataEnded:
        size = self._epoch_size()
        return DataEnded(
            committed.batches, size * self._epochs - committed.batches if size and self._epochs else None
        )
