"""The batches of a framework's loader, by their numbers in an epoch, so that any replica can read any.

The loader is the one that the framework has made for this rank of one replica, and it is the same in every
replica. With R replicas, R batches in a row make a *row*: what R times as many ranks would have read at once.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from otptorch.integrations.common import randomness
from otptorch.training.loop.data import sources
from otptorch.training.loop.data.loader import SampleLoader, _BatchOrder
from otptorch.training.loop.data.parts import DataPart
from otptorch.training.loop.data.seeds import derive, keeping_random_state
from otptorch.training.rank.vitals import vitals

# The settings of the script's DataLoader that our own reader of its dataset takes over.
_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
# An epoch's *mark* is a hash by which replicas check that they have shuffled alike. It covers so many of the
# first batches.
_MARKED_BATCHES = 16


def rows_of(loader: Any, replicas: int) -> int | None:
    """The length that the loader would have had with `replicas` times as many ranks, if it has one."""
    try:
        return whole_rows(len(loader), loader, replicas)
    except (TypeError, NotImplementedError):
        return None


def whole_rows(batches: int, loader: Any, replicas: int) -> int:
    """How many rows so many batches make. A short last row counts, unless the loader has `drop_last`."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    if getattr(loader, "drop_last", False) or getattr(batch_sampler, "drop_last", False):
        return batches // replicas
    return math.ceil(batches / replicas)


class InRows:
    """Stands for a loader where a framework only measures it. Its length is that in rows."""

    def __init__(self, loader: Any, replicas: int) -> None:
        self.loader = loader
        self._replicas = replicas

    def __len__(self) -> int:
        return whole_rows(len(self.loader), self.loader, self._replicas)

    def __iter__(self) -> Iterator[Any]:
        # Of a loader without a length, Lightning reads a batch ahead, which would then be lost.
        if rows_of(self.loader, self._replicas) is not None:
            yield from self.loader

    def __getattr__(self, name: str) -> Any:
        # The place in the data is the job's to save, and not the loader's.
        if name in ("loader", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.loader, name)


def _draw_workers_seed(loader: Any) -> None:
    """Draws the number with which a DataLoader begins each pass, since the next shuffle depends on it."""
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def _tell_epoch(loader: object, epoch: int) -> None:
    """Calls `set_epoch` on each of the loader's parts that has it, such as a DistributedSampler."""
    for part in sources.components(loader):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)


class IndexedEpoch:
    """An epoch of a DataLoader with a batch sampler. A replica loads only the batches that it computes."""

    def __init__(self, reader: SampleLoader, order: list[list[int]]) -> None:
        first_batches = [[str(index) for index in batch] for batch in order[:_MARKED_BATCHES]]
        self.mark = derive(len(order), first_batches)
        self._reader = reader
        self._order = order

    def count(self, first: int, stop: int) -> int:
        """How many of the epoch's batches have a number below `stop`.

        The caller promises to ask for no batch before `first` again, which lets a stream forget those.
        """
        return min(stop, len(self._order))

    def samples_in(self, number: int) -> int:
        return len(self._order[number])

    def indices(self, number: int) -> tuple[int, ...]:
        """That batch's samples, by which a `bad_samples` event names them."""
        return tuple(index for index in self._order[number] if isinstance(index, int))

    def read(self, number: int, seed: int, forecast: Iterable[int] | None) -> Any:
        """Loads that batch. Its random numbers depend only on `seed` and the batch, and not on who loads it.

        `forecast` begins with `number`, and has the numbers that will likely follow, for workers to load.
        """

        def order_for(number: int) -> _BatchOrder:
            indices = self._order[number]
            return _BatchOrder(indices, derive(seed, number, str(indices[0])))

        def orders() -> Iterator[_BatchOrder]:
            in_this_epoch = itertools.takewhile(lambda each: each < len(self._order), forecast or ())
            return map(order_for, in_this_epoch)

        with keeping_random_state():
            return self._reader.load(order_for(number), None if forecast is None else orders)

    def close(self) -> None:
        pass


class StreamedEpoch:
    """An epoch of a loader that can be read only in order. It has the methods of `IndexedEpoch`.

    Each replica reads all of it, and keeps the batches of the present step, since it may be dealt any of
    them.
    """

    def __init__(self, loader: Any) -> None:
        self._iterator = iter(loader)
        self._kept: dict[int, Any] = {}
        self._read = 0
        # The stream has its own random state, since what runs between two reads differs between replicas.
        self._random_state = randomness.capture()
        self.mark = 0
        if self.count(0, 1):
            self.mark = sources.fingerprint(self._kept[0], reads_gpu=True)

    def count(self, first: int, stop: int) -> int:
        self._kept = {number: batch for number, batch in self._kept.items() if number >= first}
        if self._read < stop:
            with keeping_random_state():
                randomness.restore(self._random_state)
                for batch in itertools.islice(self._iterator, stop - self._read):
                    if self._read >= first:
                        self._kept[self._read] = batch
                    self._read += 1
                    vitals.progress += 1
                self._random_state = randomness.capture()
        return min(stop, self._read)

    def samples_in(self, number: int) -> int:
        return _samples_in(self._kept[number]) or 1

    def indices(self, number: int) -> tuple[int, ...]:
        return ()

    def read(self, number: int, seed: int, forecast: Iterable[int] | None) -> Any:
        return self._kept[number]

    def close(self) -> None:
        """The next epoch goes on from the random numbers that this one has left, as it would without us."""
        randomness.restore(self._random_state)
        if hasattr(self._iterator, "close"):
            self._iterator.close()


def _samples_in(batch: object) -> int | None:
    """The length of the first tensor in the batch, or None if it has none with a length."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.dim() else None
    if isinstance(batch, Mapping):
        batch = list(batch.values())
    if isinstance(batch, list | tuple):
        return next(filter(None, map(_samples_in, batch)), None)
    return None


EpochBatches = IndexedEpoch | StreamedEpoch


class FrameworkLoader:
    """A framework's loader, whose epochs can be opened and then read by the numbers of their batches.

    `indexed` is the torch DataLoader that does the loading, if `loader` is a thin wrapper round one.
    `before_shuffle` is what that wrapper does as an epoch begins. With `keeps_workers`, the worker processes
    last as long as this object does, for a pass that is read in many parts.
    """

    def __init__(
        self,
        loader: Any,
        indexed: Any = None,
        before_shuffle: Callable[[], None] = lambda: None,
        *,
        keeps_workers: bool = False,
    ) -> None:
        self.loader = loader
        # What to add to the run's count of epochs, for the number that the samplers are told.
        self.epoch_shift = 0
        self._indexed = loader if indexed is None else indexed
        self._before_shuffle = before_shuffle
        self._reader: SampleLoader | None = None
        if _is_indexed(self._indexed):
            options = {name: getattr(self._indexed, name) for name in _LOADER_OPTIONS}
            options["persistent_workers"] |= keeps_workers and options["num_workers"] > 0
            whole = DataPart(0, 1)
            self._reader = SampleLoader(self._indexed.dataset, 1, None, lambda: whole, whole, options)

    @property
    def is_stream(self) -> bool:
        return self._reader is None

    def open(self, epoch: int) -> EpochBatches:
        """Begins an epoch. It draws the same random numbers as a pass over the loader would."""
        _tell_epoch(self.loader, epoch + self.epoch_shift)
        if self._reader is None:
            sources.end_workers(sources.components(self.loader))
            return StreamedEpoch(self.loader)
        self._before_shuffle()
        # Persistent workers are seeded only in the first pass.
        if not (epoch and self._indexed.persistent_workers):
            _draw_workers_seed(self._indexed)
        with vitals.slow(None):
            return IndexedEpoch(self._reader, [list(batch) for batch in self._indexed.batch_sampler])


def _is_indexed(loader: Any) -> bool:
    """A subclass with an `__iter__` of its own may do anything to its batches, so it is read in order."""
    if not issubclass(type(loader), DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    is_torchs = type(loader).__iter__.__module__.startswith(("torch.", "torchdata."))
    return is_torchs and loader.batch_sampler is not None and hasattr(loader.dataset, "__len__")
