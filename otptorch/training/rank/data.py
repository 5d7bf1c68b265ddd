"""Reading data so that a replica's replacement carries on where its last committed sync left off."""

import itertools
import pickle
from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from otptorch.journal.events import DataEnded
from otptorch.training.rank.state import Position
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


class _Share:
    """A batch sampler: every `parts`-th batch of an order that all replicas compute alike."""

    def __init__(self, size: int, batch_size: int, part: int, parts: int, seed: int | None) -> None:
        self.epoch = self.start = 0
        self._size, self._batch_size, self._part, self._parts, self._seed = (
            size,
            batch_size,
            part,
            parts,
            seed,
        )

    def __len__(self) -> int:
        return self._size // (self._batch_size * self._parts)

    def __iter__(self) -> Iterator[list[int]]:
        if self._seed is None:
            order = torch.arange(self._size, device="cpu")
        else:
            generator = torch.Generator().manual_seed(self._seed + self.epoch)
            order = torch.randperm(self._size, generator=generator, device="cpu")
        for batch in range(self.start, len(self)):
            first = (batch * self._parts + self._part) * self._batch_size
            yield order[first : first + self._batch_size].tolist()


class ShardedLoader:
    """One rank's share of a dataset, through a DataLoader. It can resume without reading what it skips."""

    def __init__(
        self, dataset: Dataset[Any], batch_size: int, part: int, parts: int, seed: int | None, **options: Any
    ):
        if not isinstance(dataset, Sized):
            raise TypeError(
                "loader() needs a dataset with a length. Shard a stream yourself, by replica.index."
            )
        self._share = _Share(len(dataset), batch_size, part, parts, seed)
        if not len(self._share):
            raise ValueError(
                f"{len(dataset)} samples are too few for a batch of {batch_size} on each of {parts} ranks. "
                "Lower batch_size."
            )
        self._loader = DataLoader(dataset, batch_sampler=self._share, **options)
        self._given = self._resume_at = 0

    def __len__(self) -> int:
        return len(self._share)

    def __iter__(self) -> Iterator[Any]:
        self._share.start = self._given = self._resume_at
        self._resume_at = 0
        for batch in self._loader:
            self._given += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        self._share.epoch = epoch

    def state_dict(self) -> dict[str, int]:
        return {"given": self._given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._given = self._resume_at = state["given"]
