"""`Replica.loader`: one rank's share of a dataset."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset


class _ShareSampler:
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
        self._share = _ShareSampler(len(dataset), batch_size, part, parts, seed)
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
