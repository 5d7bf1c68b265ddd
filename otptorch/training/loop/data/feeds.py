"""A feed reads the pieces that a replica is dealt, from one source of any of the three kinds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec import structs

from otptorch.training.loop.data import sources
from otptorch.training.loop.data.cursor import Cursor, ShardSpec, epoch_start, open_at
from otptorch.training.loop.data.loader import SampleLoader
from otptorch.training.loop.data.parts import DataPart
from otptorch.training.loop.data.seeds import keeping_random_state, present_seeds
from otptorch.training.protocol.dealing import Hand, Piece, PieceName
from otptorch.training.protocol.place import Place, Plan, Position


@dataclass(frozen=True, eq=False)
class StreamSource:
    """What `Replica.stream` returns. With `group`, a microbatch is a list of so many of its batches."""

    open_shard: Callable[[int, int], Any]
    epochs: int | None
    data_part: Callable[[], DataPart]
    group: int | None = None


class Feed(Protocol):
    """What the driver needs of a source. `seed` is the same on all ranks that must read alike."""

    def plan(self, place: Place, per_step: int | None) -> Plan:
        """`per_step` is 0 for a loop over batches, and None for the job's default."""

    def describe(self, piece: Piece, hand: Hand, seed: int) -> tuple[tuple[int, ...], str]:
        """The indices that this rank has of the piece, or else words that say where it is."""

    def read(self, piece: Piece, hand: Hand, seed: int, *, reads_ahead: bool) -> list[Any]:
        """A list of this rank's batch, or an empty one if its shard has ended."""

    def positions(self, hand: Hand) -> dict[int, Position]:
        """Where this rank is in each shard that the hand has drawn from."""


class SampleFeed:
    """Reads from `replica.loader`, in which any replica can find any sample."""

    def __init__(self, loader: SampleLoader, epochs: int | None) -> None:
        self._loader = loader
        self._end = None if epochs is None else epochs * loader.size

    def plan(self, place: Place, per_step: int | None) -> Plan:
        loader = self._loader
        part, parts = loader.data_part()
        if per_step is None:
            per_step = place.per_step
        return Plan("samples", parts, part, per_step, self._end, loader.size, loader.batch_size)

    def describe(self, piece: Piece, hand: Hand, seed: int) -> tuple[tuple[int, ...], str]:
        return tuple(self._loader.order_for(piece, hand, seed).indices), ""

    def read(self, piece: Piece, hand: Hand, seed: int, *, reads_ahead: bool) -> list[Any]:
        def forecast() -> Iterator[Any]:
            return (self._loader.order_for(each, hand, seed) for each in hand.forecast(piece))

        with keeping_random_state():
            wanted = self._loader.order_for(piece, hand, seed)
            return [self._loader.load(wanted, forecast if reads_ahead else None)]

    def positions(self, hand: Hand) -> dict[int, Position]:
        return {}


class _ShardFeed:
    """Keeps a cursor in each shard that this replica reads. A piece is a `group` of batches, or one."""

    def __init__(self, group: int | None = None) -> None:
        self._group = group
        self._cursors: dict[int, Cursor] = {}
        # The position after each piece that has been read since the last sync, and that sync's place.
        self._after: dict[PieceName, Position] = {}
        self._place = Place()

    def _open(self, shard: int, plan: Plan, position: Position, seed: int) -> Cursor:
        """A cursor in that shard, at that position."""
        raise NotImplementedError

    def _position_before(self, piece: Piece, hand: Hand) -> Position:
        """Where a cursor must be to read this piece: after the one before it, or as of the last sync."""
        assert hand.plan is not None
        if piece.number in hand.reading.by_shard:
            return self._after[piece.number, piece.before - 1]
        return hand.place.positions.get(hand.plan.own_shard(piece.number), Position())

    def read(self, piece: Piece, hand: Hand, seed: int, *, reads_ahead: bool) -> list[Any]:
        assert hand.plan is not None
        if hand.place is not self._place and not hand.reading.drawn:
            self._place = hand.place
            self._after.clear()
            self._close_others(hand)
        position = self._position_before(piece, hand)
        cursor = self._cursors.get(piece.number)
        if cursor is None or cursor.batches != position.batches:
            self._close(piece.number)
            cursor = self._open(piece.number, hand.plan, position, seed)
            self._cursors[piece.number] = cursor
        batches = cursor.read(self._group or 1)
        if len(batches) < (self._group or 1):
            return []
        self._after[piece.name] = cursor.position
        return [batches] if self._group else batches

    def _close_others(self, hand: Hand) -> None:
        """Close the shards that another replica has read on in."""
        assert hand.plan is not None
        for shard, cursor in list(self._cursors.items()):
            if cursor.batches < hand.place.positions.get(hand.plan.own_shard(shard), Position()).batches:
                self._close(shard)

    def _close(self, shard: int) -> None:
        if shard in self._cursors:
            self._cursors.pop(shard).close()

    def positions(self, hand: Hand) -> dict[int, Position]:
        found = {}
        for shard in hand.reading.by_shard:
            assert hand.plan is not None
            number = hand.plan.own_shard(shard)
            position = self._position_before(hand.next_of(shard), hand)
            # Bookmarks can be large, so those that the place has already are not sent again.
            if position.bookmarks == hand.place.positions.get(number, Position()).bookmarks:
                position = structs.replace(position, bookmarks=b"")
            found[number] = position
        return found


class StreamFeed(_ShardFeed):
    """Reads from `replica.stream`, whose shards any replica can take up."""

    def __init__(self, stream: StreamSource, epochs: int | None) -> None:
        super().__init__(stream.group)
        self._stream = stream
        self._epochs = epochs

    def plan(self, place: Place, per_step: int | None) -> Plan:
        part, parts = self._stream.data_part()
        shards = place.per_step
        if place.plan and place.plan.kind == "stream":  # With more ranks, the same shards make fewer pieces.
            shards = max(1, place.plan.shards * place.plan.parts // parts)
        if per_step is None:
            per_step = shards
        return Plan("stream", parts, part, per_step, self._epochs, shards=per_step or shards)

    def describe(self, piece: Piece, hand: Hand, seed: int) -> tuple[tuple[int, ...], str]:
        assert hand.plan is not None
        batch = self._position_before(piece, hand).batches
        return (), f"batch {batch} of shard {hand.plan.own_shard(piece.number)}"

    def _open(self, shard: int, plan: Plan, position: Position, seed: int) -> Cursor:
        number = plan.own_shard(shard)
        count = plan.shards * plan.parts
        spec = ShardSpec(lambda: self._stream.open_shard(number, count), plan.end, number)
        return open_at(spec, position, (seed, seed, seed))


class OwnFeed(_ShardFeed):
    """Reads from a source that the user has built for this replica alone. It counts as one shard."""

    def __init__(self, source: Any, epochs: int | None, replicas: int, part: DataPart) -> None:
        super().__init__()
        self._source = source
        self._shard = ShardSpec(lambda: source, epochs, None)
        self._plan = Plan("own", part.total, part.number, end=epochs, shards=replicas)
        # The user may have seeded some generators alike on all replicas, and others apart.
        self._own_seeds = present_seeds()
        # The cursor that `read_ahead` has opened, until the real position is known.
        self._early: Cursor | None = None

    def plan(self, place: Place, per_step: int | None) -> Plan:
        return self._plan

    def describe(self, piece: Piece, hand: Hand, seed: int) -> tuple[tuple[int, ...], str]:
        return (), f"batch {piece.before} of replica-{piece.number}'s own source"

    def read_ahead(self, batches: int) -> None:
        """Before joining, while nobody waits for us: read up to a guess at our position.

        An iterator could not go back if the guess is wrong, and a source with a state is spared the reading.
        """
        if batches and not (sources.is_stateful(self._source) or isinstance(self._source, Iterator)):
            self._early = Cursor(self._shard, self._own_seeds, epoch_start(self._source, batches))
            self._early.reaches(Position(batches))

    def _open(self, shard: int, plan: Plan, position: Position, seed: int) -> Cursor:
        early = self._early
        self._early = None
        if early and early.reaches(position):
            return early
        if early:
            early.close()
        # Replicas that each read one whole dataset repeat samples, which we refuse. We can notice that only
        # if they shuffle and augment it alike, so such a source gets the seed that they share.
        is_indexed = sources.passes_over_dataset(sources.components(self._source))
        return open_at(self._shard, position, (seed, seed, seed) if is_indexed else self._own_seeds)
