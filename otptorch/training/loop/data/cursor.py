"""Reading a shard in order, so that another process can open it where the last committed batch left off.

A cursor leaves *bookmarks*: one at the start of each epoch, and one with the source's `state_dict` about
every hundred batches. Another process goes to a bookmark, and reads on to the position. It must then have
read the very batch that was last committed, which the position's *mark* tells. If it has not, as when a
shuffle buffer is no part of the state, it tries an earlier bookmark, and in the end refuses the source.

All reading is done with seeded random numbers, so that a source which shuffles without a seed repeats too.
"""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from otptorch.training.loop.data import sources
from otptorch.training.loop.data.seeds import derive, keeping_random_state, seed_each
from otptorch.training.protocol.place import HostSeeds, Position, UnfitData
from otptorch.training.rank.vitals import vitals

# The batches between two bookmarks that hold the source's state. A replacement reads as many again.
_STATE_EVERY = 100


class Bookmark(NamedTuple):
    """A place to begin reading at. It is stored as a plain tuple, since checkpoints outlive this class."""

    epoch: int = 0
    batches: int = 0
    # The states of the samplers' generators at the start of that epoch.
    generators: tuple[bytes, ...] = ()
    # A pickle of the source's state, unless this is the start of the epoch.
    state: bytes = b""


class ShardSpec(NamedTuple):
    """`open` gives the shard's source. It is called again for each epoch if that is an iterator."""

    open: Callable[[], Any]
    epochs: int | None
    # The shard's number among all of a stream's, or None for a replica's own source.
    number: int | None


class Cursor:
    """An open shard, from `start` on. `batches` counts what has been read of it, over all epochs."""

    def __init__(self, shard: ShardSpec, seeds: HostSeeds, start: Bookmark) -> None:
        self.batches = start.batches
        # The fingerprint of the last batch, as in a `Position`.
        self.mark = 0
        self._shard = shard
        self._seeds = seeds
        # The fingerprint of one of the first batches, by which two shards with the same data are found out.
        self._opening = 0
        # The two bookmarks below, pickled for a `Position`.
        self._bookmarks = b""
        self._epoch_start = start
        self._last_state = start
        self._source: Any = None
        # What stands for all batches of this epoch, if the order of the source's samples is known to repeat.
        self._order_mark = 0
        self._is_replaying = False
        self._reader = self._read_epochs(start)

    @property
    def position(self) -> Position:
        opening = 0
        if self.batches >= self._opening_batches:
            opening = self._opening
        return Position(self.batches, self._seeds, self.mark, opening, self._bookmarks)

    @property
    def _opening_batches(self) -> int:
        """After how many batches the opening is taken."""
        if self._shard.number is None:
            return 1
        # A stream's first batch draws the same random numbers in all shards, so it may be the same by chance.
        return 2

    def read(self, count: int) -> list[Any]:
        """The next batches. They are fewer than `count` at the end of the data."""
        batches = []
        with keeping_random_state():
            for _, batch in zip(range(count), self._reader, strict=False):
                batches.append(batch)
                self._look_at(batch)
        return batches

    def reaches(self, position: Position) -> bool:
        """Read on to that position, and take it as ours. False if it is not where we have come to."""
        self._is_replaying = True
        with keeping_random_state(), vitals.slow(None):
            for _, batch in zip(range(position.batches - self.batches), self._reader, strict=False):
                if self.batches == position.batches:
                    self._look_at(batch)
        self._is_replaying = False
        if position.mark and (self.batches, self.mark) != (position.batches, position.mark):
            return False
        self._opening = position.opening or self._opening
        self._seeds = position.seeds or self._seeds
        return self.batches <= position.batches

    def close(self) -> None:
        """Let go of a stream's workers and files. A replica's own source stays as it is."""
        self._reader.close()
        if self._shard.number is not None and hasattr(self._source, "close"):
            self._source.close()

    def _look_at(self, batch: object) -> None:
        """Take the mark of the batch that has just been read, and the shard's opening if it is due."""
        self.mark = self._order_mark or sources.fingerprint(batch, reads_gpu=False)
        if self.batches == self._opening_batches:
            self._opening = sources.fingerprint(batch, reads_gpu=True)

    def _read_epochs(self, start: Bookmark) -> Any:
        """Yield the batches from that bookmark on, epoch after epoch, each under seeds of its own."""
        epochs = self._shard.epochs
        while epochs is None or start.epoch < epochs or self._is_replaying:
            # All shards get the same numbers here, so that each can shuffle the files and take its share.
            seed_each(self._seeds, "epoch", start.epoch)
            self._begin_epoch(start)
            batches = iter(self._source)
            if start.state:
                self._seed_next_batch()
            for batch in batches:
                self.batches += 1
                yield batch
                self._leave_state()
                self._seed_next_batch()
            if self.batches == start.batches and not start.state:
                return  # The source is empty, or it is an iterator, which has only one epoch in it.
            start = Bookmark(start.epoch + 1, self.batches, self._next_generators())

    def _next_generators(self) -> tuple[bytes, ...]:
        """The generators' states for the next epoch of a source that has a state of its own.

        Loading that state leaves them elsewhere than reading does, so they follow from this epoch's start.
        """
        if not sources.is_stateful(self._source):
            return ()
        fresh = (torch.Generator().manual_seed(derive(state)) for state in self._epoch_start.generators)
        return tuple(generator.get_state().numpy().tobytes() for generator in fresh)

    def _seed_next_batch(self) -> None:
        seed_each(self._seeds, "load", self._shard.number, self.batches)

    def _begin_epoch(self, start: Bookmark) -> None:
        """Bring the source, its samplers and their generators to that bookmark."""
        if self._source is None or isinstance(self._source, Iterator):
            self._source = self._shard.open()
        parts = sources.components(self._source)
        sources.end_workers(parts)
        *_, torch_seed = self._seeds
        if not start.batches:
            sources.seed_unseeded_samplers(parts, torch_seed)
        generators = sources.generators(parts)
        for generator, state in zip(generators, start.generators, strict=False):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        for part in parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(start.epoch)
        states = tuple(generator.get_state().numpy().tobytes() for generator in generators)
        if start.state:
            self._source.load_state_dict(pickle.loads(start.state))
        self._order_mark = 0
        if self._shard.number is None:
            sampling = sources.sampling(parts, torch_seed)
            if sampling:
                self._order_mark = derive(sampling, states)
        self._epoch_start = start._replace(generators=states)
        self._pack_bookmarks()

    def _leave_state(self) -> None:
        """Bookmark the source's state, if that is due.

        It comes just before a read, so whoever opens the bookmark has a batch whose mark proves it right.
        """
        is_due = self.batches - self._last_state.batches >= _STATE_EVERY
        if is_due and sources.is_stateful(self._source):
            state = pickle.dumps(self._source.state_dict())
            self._last_state = self._epoch_start._replace(batches=self.batches, state=state)
            self._pack_bookmarks()

    def _pack_bookmarks(self) -> None:
        self._bookmarks = pickle.dumps([tuple(self._last_state), tuple(self._epoch_start)])


def epoch_start(source: Any, batches: int) -> Bookmark:
    """The start of the epoch that holds the last of so many batches, if the source tells its length."""
    try:
        size = len(source)
    except TypeError:  # A DataLoader has __len__ even if its dataset has none.
        return Bookmark()
    epoch = max(0, batches - 1) // max(1, size)
    return Bookmark(epoch, epoch * size)


def open_at(shard: ShardSpec, position: Position, seeds: HostSeeds) -> Cursor:
    """A cursor at `position`, reached from the latest bookmark that leads there.

    `seeds` are for a shard that has none yet. Raises UnfitData if the source does not repeat itself.
    """
    bookmarks = set()
    if position.bookmarks:
        bookmarks = {Bookmark(*each) for each in pickle.loads(position.bookmarks)}
    if shard.number is None and not bookmarks:
        bookmarks.add(epoch_start(shard.open(), position.batches))
    if not any(each.batches == 0 for each in bookmarks):
        bookmarks.add(Bookmark())

    for start in sorted(bookmarks, key=lambda each: (-each.batches, -len(each.generators))):
        # A replica's own source cannot be made anew, so it must be able to forget a state that fails.
        pristine = None
        if start.state and shard.number is None:
            pristine = pickle.dumps(shard.open().state_dict())
        cursor = Cursor(shard, position.seeds or seeds, start)
        if cursor.reaches(position):
            return cursor
        cursor.close()
        if pristine:
            shard.open().load_state_dict(pickle.loads(pristine))
    raise UnfitData(
        f"read again, its source does not give the {position.batches} batches that were trained on. Seed any "
        "random generator of its own, and resume with the same data and batch size. Or use replica.loader, "
        "or make data that cannot repeat inside a loop over replica.steps"
    )
