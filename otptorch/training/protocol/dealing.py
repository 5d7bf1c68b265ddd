"""Who computes what. Every rank works it out for itself, from the place in the data and the quorum.

EveryStep, `microbatches`   The step's microbatches are dealt among the quorum. If that ends in the middle
                            of a step, the next quorum deals those that none of its members has computed.
rounds, `microbatches`      The round's microbatches are dealt among the members of the last sync. What a
                            replica that dies had is owed, and the next round has that much more.
`batches`                   Each replica draws one batch at a turn, from its lane or from its shards.

A *piece* is what one replica computes at a time, and its *hand* is the pieces that it has been dealt.
Microbatches are dealt evenly, unless the place says that some replica is slow. See pacing.py.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from otptorch.training.protocol.pacing import SharedWork, Slowness
from otptorch.training.protocol.place import Place, Plan, Reading, Shard, Span, UnfitData

# A piece's lasting name: a shard and a count of its pieces, or -1 and the position of its first sample.
PieceName = tuple[int, int]


class Piece(NamedTuple):
    """A batch for each rank of one replica."""

    # Its shard or, for samples, the number of its block.
    number: int
    # How many pieces of that shard come before it, or else where its samples are.
    before: int = 0
    spans: tuple[Span, ...] = ()

    @property
    def name(self) -> PieceName:
        if self.spans:
            return -1, self.spans[0][0]
        return self.number, self.before


def deal(
    numbers: Sequence[int],
    members: Collection[int],
    home: Callable[[int], int],
    slowness: Slowness,
    *,
    gives_each_one: bool = False,
) -> dict[int, int]:
    """The member for each number. None gets more than it must, and a number stays at `home` if it can.

    That spares the replicas opening other shards than they have open already.
    """
    # How many more each member may be given.
    room = dict.fromkeys(members, math.ceil(len(numbers) / len(members)))
    if slowness:
        shares = SharedWork(len(numbers), members, gives_each_one=gives_each_one).shares(slowness)
        room = {member: shares[member] for member in members}
    owners = {}
    displaced = []
    for number in numbers:
        member = home(number)
        if room.get(member):
            owners[number] = member
            room[member] -= 1
        else:
            displaced.append(number)
    # A heap, whose first is the member with the most room.
    fullness = sorted([(-left, member) for member, left in room.items()])
    for number in displaced:
        least, member = fullness[0]
        owners[number] = member
        heapq.heapreplace(fullness, (least + 1, member))
    return owners


def usual_owners(
    count: int,
    present: Sequence[int],
    absent: Sequence[int],
    slowness: Slowness,
    *,
    gives_each_one: bool = False,
) -> dict[int, int]:
    """The replica for each of `count` microbatches or shards."""
    everyone = sorted([*present, *absent])

    def home(number: int) -> int:
        return everyone[number % len(everyone)]

    return deal(range(count), present, home, slowness, gives_each_one=gives_each_one)


class Hand:
    """What one replica has been dealt and has drawn since the last sync."""

    def __init__(self, replica: int) -> None:
        self.plan: Plan | None = None
        # How many pieces this attempt has computed, over all of its syncs.
        self.pieces_computed = 0
        self._replica = replica
        # The place as of the last sync, and the same in the terms of our plan, once `place` has made that.
        self._start = Place()
        self._fitted: Place | None = None
        # Since that sync: the pieces that we have read, how many of each shard, and the shards that ended.
        self._drawn: list[Piece] = []
        self._by_shard: dict[int, int] = {}
        self._ended: set[int] = set()
        # In a loop over `microbatches`: what is still to be computed in this step, and what has been.
        self.waiting: deque[Piece] = deque()
        self.computed: list[int] = []
        # Our blocks in the steps to come, as far as can be foreseen: these, and the same in each period.
        self._pattern: tuple[Sequence[int], int] = (), 1
        # No block up to this one is still to be dealt to us.
        self._dealt_up_to = -1

    def reset(self, place: Place) -> None:
        """All that was drawn has been committed, or thrown away."""
        self.redeal(place)
        self.put_back(0)
        self._ended = set()

    def redeal(self, place: Place) -> None:
        """Deal by this place from now on. What has been drawn still counts."""
        self._start = place
        self._fitted = None

    def put_back(self, kept: int) -> None:
        """The step under way will not be taken. Only the first `kept` pieces still count as drawn."""
        del self._drawn[kept:]
        self._by_shard = {}
        for piece in self._drawn:
            self._count(piece)
        self.waiting.clear()
        self.computed = []

    def follow(self, plan: Plan) -> None:
        """The loop reads by this plan. Raises UnfitData if it cuts the data anew between two syncs."""
        if plan == self.plan:
            return
        if self.plan and self._drawn and plan.cut != self.plan.cut:
            raise UnfitData("the loop changed its source or its batch size between two syncs. Keep to one")
        self.plan = plan
        self._fitted = None

    @property
    def place(self) -> Place:
        """The job's place as of the last sync, in the terms of our plan."""
        if self._fitted is None:
            self._fitted = self._start.fitted(self.plan) if self.plan else self._start
        return self._fitted

    @property
    def pieces_drawn(self) -> int:
        """How many pieces we have read since the last sync."""
        return len(self._drawn)

    @property
    def reading(self) -> Reading:
        """What we have drawn since the last sync, as a header tells it."""
        return Reading(self.plan, len(self._drawn), dict(self._by_shard), tuple(sorted(self._ended)))

    @property
    def is_exhausted(self) -> bool:
        """Whether the job has trained on all of its data."""
        return self.plan is not None and self.place.is_exhausted(self.plan)

    def next_microbatch(self) -> Piece:
        """Take the first of the `waiting` microbatches, which counts as computed from now on."""
        piece = self.waiting.popleft()
        self.computed.append(piece.number)
        return piece

    def draw(self, piece: Piece, *, is_skipped: bool = False) -> None:
        """We have read this piece. It is part of our work, unless it has been found to be bad."""
        self.pieces_computed += not is_skipped
        self._drawn.append(piece)
        self._count(piece)

    def _count(self, piece: Piece) -> None:
        if not piece.spans:
            self._by_shard[piece.number] = self._by_shard.get(piece.number, 0) + 1

    def end_shard(self, piece: Piece) -> None:
        """We have tried to read this piece, and found that its shard ends before it."""
        self._ended.add(piece.number)

    def has_ended(self, piece: Piece) -> bool:
        """Whether this piece is known to lie past the end of its shard."""
        shard = piece.number
        return not piece.spans and (shard in self._ended or self._shard(shard).has_ended)

    def _shard(self, number: int) -> Shard:
        return self.place.shards.get(number, Shard())

    def _block(self, number: int) -> Piece | None:
        """The piece of samples with that number, or None if the data ends before it."""
        assert self.plan is not None
        offsets = self.place.block(number, self.plan)
        if not offsets:
            return None
        return Piece(number, spans=self.place.spans([offsets]))

    def next_of(self, shard: int, ahead: int = 0) -> Piece:
        """The next piece of that shard, or the one so many further `ahead`."""
        return Piece(shard, self._shard(shard).batches + self._by_shard.get(shard, 0) + ahead)

    def _our_shards(self) -> list[int]:
        """The shards that we read until the next sync, in a round or in a loop over `batches`."""
        assert self.plan is not None
        if self.plan.kind == "own":
            return [self._replica]
        if self._replica not in self.place.present:
            return []
        place = self.place
        owners = usual_owners(
            self.plan.shards, place.present, place.absent, place.slowness, gives_each_one=True
        )
        return [shard for shard, owner in sorted(owners.items()) if owner == self._replica]

    # A loop over `batches`.

    def next_batch(self, *, is_every_step: bool) -> Piece | None:
        """The piece for this turn, or None if there is nothing more for us until after the next sync."""
        assert self.plan is not None
        if self.plan.kind != "samples":
            pieces = [self.next_of(shard) for shard in self._our_shards()]
            left = [piece for piece in pieces if not self.has_ended(piece)]
            return min(left, key=lambda piece: piece.before, default=None)
        lanes = self.place.lanes(self.plan)
        if self._replica not in lanes:
            return None
        number = len(self._drawn) * len(lanes) + lanes.index(self._replica)
        # If a step is one turn, the lanes of the absent leave no gaps.
        is_one_turn = is_every_step and not self._drawn
        self._pattern = [number], len(self.place.present if is_one_turn else lanes)
        return self._block(number)

    # A loop over `microbatches`.

    def deal_step(self, members: Sequence[int], absent: Sequence[int], computed: Collection[int]) -> None:
        """Under EveryStep: take our share of the microbatches that have not been `computed` yet."""
        assert self.plan is not None
        per_step, slowness = self.plan.per_step, self.place.slowness
        usual = owners = usual_owners(per_step, members, absent, slowness)
        if computed:
            owners = deal(sorted(usual.keys() - computed), members, usual.__getitem__, slowness)
        self._pattern = sorted(number for number in usual if usual[number] == self._replica), per_step
        self._dealt_up_to = per_step - 1
        for number in sorted(number for number in owners if owners[number] == self._replica):
            piece = self._block(number) if self.plan.kind == "samples" else self.next_of(number)
            assert piece is not None  # The samples of a loop over microbatches have no end.
            self.waiting.append(piece)

    def deal_inner_step(self, step: int, round_end: int) -> None:
        """Under LocalSGD and DiLoCo: spread what is left of our share over the rest of the round."""
        plan, place = self.plan, self.place
        assert plan is not None
        self.computed = []
        steps = round_end - place.step
        steps_left = round_end - step
        if plan.kind != "samples":
            for shard in self._our_shards():
                # A shard that is far behind catches up over several rounds.
                left = steps + min(self._shard(shard).owed, steps) - self._by_shard.get(shard, 0)
                self.waiting += [self.next_of(shard, ahead) for ahead in range(math.ceil(left / steps_left))]
        elif self._replica in place.present:
            # The round's blocks lie in rows, with a column for each lane. We take our columns row by row.
            blocks = steps * plan.per_step + math.ceil(place.owed / (plan.batch_size * plan.parts))
            lanes = place.lanes(plan)
            own = [number for number, replica in enumerate(lanes) if replica == self._replica]

            def our_block(turn: int) -> int:
                row, column = divmod(turn, len(own))
                return row * len(lanes) + own[column]

            our_share = sum(len(range(lane, blocks, len(lanes))) for lane in own)
            turns_left = range(len(self._drawn), our_share)
            self._pattern = [our_block(turns_left.start + ahead) for ahead in range(len(own))], len(lanes)
            for turn in turns_left[: math.ceil(len(turns_left) / steps_left)]:
                piece = self._block(our_block(turn))
                if piece:
                    self.waiting.append(piece)

    def forecast(self, piece: Piece) -> Iterator[Piece]:
        """This piece of samples and those that will follow it, if no replica comes or goes."""
        assert self.plan is not None
        # The pieces are made later, as workers ask for them, so take now what they depend on.
        plan, place = self.plan, self.place
        numbers, period = self._pattern
        certain = [piece, *self.waiting]
        after = max(certain[-1].number, self._dealt_up_to)

        def pieces() -> Iterator[Piece]:
            yield from certain
            if not numbers:
                return
            for shift in itertools.count(0, period):
                for number in (shift + each for each in numbers if shift + each > after):
                    offsets = place.block(number, plan)
                    if not offsets:
                        return
                    yield Piece(number, spans=place.spans([offsets]))

        return pieces()
