"""`Replica.loader`: a dataset whose samples any replica can read, through a DataLoader."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from otptorch.training.loop.data import order
from otptorch.training.loop.data.parts import DataPart
from otptorch.training.loop.data.seeds import derive, seed_host
from otptorch.training.protocol.dealing import Hand, Piece


class _BatchOrder(NamedTuple):
    """What a DataLoader's worker is asked for."""

    indices: list[int]
    seed: int | None = None


class _SeededDataset:
    """Seeds the random numbers before each batch, in whichever process loads it."""

    _dataset: Any

    def __init__(self, dataset: Dataset[Any]) -> None:
        vars(self)["_dataset"] = dataset

    def __getitems__(self, batch: _BatchOrder) -> Any:
        if batch.seed is not None:
            seed_host(batch.seed)
        if getattr(self._dataset, "__getitems__", None):
            return self._dataset.__getitems__(batch.indices)
        return [self._dataset[index] for index in batch.indices]

    # A `worker_init_fn` finds this object as its worker's dataset, and means the user's.

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_dataset"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dataset, name, value)


class _OrderSampler:
    """A batch sampler whose batches can be replaced, since a DataLoader's own cannot."""

    def __init__(self) -> None:
        self.orders: Iterable[_BatchOrder] = ()

    def __iter__(self) -> Iterator[_BatchOrder]:
        return iter(self.orders)


class SampleLoader:
    """Give it to `microbatches` or `batches`. Iterating over it gives this rank's share of one epoch.

    `data_part` tells which part of its replica's batches this rank reads. `replicas` are this replica's
    number and the job's number of replicas, as its spec has it.
    """

    def __init__(
        self,
        dataset: Dataset[Any],
        batch_size: int,
        seed: int | None,
        data_part: Callable[[], DataPart],
        replicas: DataPart,
        options: dict[str, Any],
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError(
                "loader() needs a dataset with indices and a length. For a stream, use "
                "replica.stream(lambda shard, shards: ...)."
            )
        if not len(dataset):
            raise ValueError("loader(): the dataset is empty.")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"loader(): batch_size is {batch_size!r}. Use a whole number, 1 or more.")
        if not options.get("in_order", True):
            raise ValueError(
                "loader(): batches that come out of order would be mixed up. Leave out in_order."
            )
        self.size = len(dataset)
        self.batch_size = batch_size
        self.data_part = data_part
        self._seed = seed
        self._replicas = replicas
        self._sampler = _OrderSampler()
        # Workers stay when the dealing changes. With a generator of its own, that draws no random number.
        usual = {"persistent_workers": options.get("num_workers", 0) > 0, "generator": torch.Generator()}
        # A DataLoader hands its sampler's batches to `__getitems__` whatever their type.
        sources: dict[str, Any] = {"dataset": _SeededDataset(dataset), "batch_sampler": self._sampler}
        self._loader = DataLoader(**sources, **usual | options)
        # What the DataLoader has been asked for and has yet to give.
        self._expected: Iterator[_BatchOrder] = iter(())
        self._batches: Iterator[Any] = iter(())
        self._epoch = 0
        # For `state_dict`: the batches that this pass has given, and how many the next pass is to skip.
        self._given = 0
        self._resume_at = 0

    def order_for(self, piece: Piece, hand: Hand, seed: int) -> _BatchOrder:
        """This rank's indices of a piece, with the seed to load them under. `seed` is the rank's own."""
        assert hand.plan is not None
        positions = order.share(piece.spans, hand.plan.part, hand.plan.parts)
        indices = order.indices(positions, self.size, self._seed, hand.place.format_1_epochs)
        return _BatchOrder(indices, derive(seed, "load", piece.name))

    def load(self, wanted: _BatchOrder, forecast: Callable[[], Iterator[_BatchOrder]] | None) -> Any:
        """Load one batch. The DataLoader starts anew unless that is the batch which it was to give next.

        `forecast` gives this batch and those that will likely follow, which workers then load ahead.
        """
        if forecast is None or next(self._expected, None) != wanted:
            self._batches = iter(())  # Workers that are not persistent end before the next ones start.
            orders = forecast() if forecast else [wanted]
            self._expected, self._sampler.orders = itertools.tee(orders)
            self._batches = iter(self._loader)
            next(self._expected)
        return next(self._batches)

    def read(self, batches: Iterable[list[int]]) -> Iterator[Any]:
        """The batches of these indices. Their random numbers depend on nothing else."""
        self._expected = iter(())
        self._sampler.orders = [_BatchOrder(indices, derive("read", indices[0])) for indices in batches]
        return iter(self._loader)

    # As a DataLoader, for a loop that reads by itself.

    def _share_of_job(self) -> DataPart:
        """This rank's part among the ranks of all replicas."""
        part = self.data_part()
        replica = self._replicas
        return DataPart(replica.number * part.total + part.number, replica.total * part.total)

    def __len__(self) -> int:
        """The turns of `batches` in one epoch, while all replicas are there."""
        return math.ceil(self.size / (self.batch_size * self._share_of_job().total))

    def __iter__(self) -> Iterator[Any]:
        part, parts = self._share_of_job()
        self._given = self._resume_at
        self._resume_at = 0
        # A block is one batch for each of the job's ranks that read different data.
        block = self.batch_size * parts
        first = self._epoch * self.size + self._given * block
        end = (self._epoch + 1) * self.size
        spans = ((start, min(end, start + block)) for start in range(first, end, block))
        shares = (order.share([span], part % parts, parts) for span in spans)
        self._expected = iter(())
        self._sampler.orders = (_BatchOrder(order.indices(each, self.size, self._seed)) for each in shares)
        for batch in self._loader:
            self._given += 1
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that iterating gives, as with a `DistributedSampler`."""
        self._epoch = epoch

    def state_dict(self) -> dict[str, int]:
        return {"given": self._given}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._given = state["given"]
        self._resume_at = state["given"]
