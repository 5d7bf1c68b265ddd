"""The job's place in its data: what has been trained on, as of the last sync. It is part of the state.

There are three kinds of source:

    samples   `replica.loader`. Its samples form one sequence, epoch after epoch, and any replica can read any
              of them. What is left of the sequence is cut into *blocks*, each a batch for every rank.
    stream    `replica.stream`. It is cut into *shards*, which any replica can open and read in order.
    own       Any other source. It is a shard that only its own replica can read.

Invariant: the place changes only at a sync, by what the members say that they have drawn. All of them
compute the same change, so a sample is in exactly one committed step, and what a dead replica drew is left.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from msgspec import Struct, structs

from otptorch.training.protocol.pacing import LANES_FOR_EACH, Slowness, turn_order

# Positions in the sequence of samples: the first, and the one after the last.
Span = tuple[int, int]
# For the random numbers of Python, NumPy and torch.
HostSeeds = tuple[int, int, int]


class UnfitData(Exception):
    """The loop's data cannot give each sample exactly once. The message has the cure."""


class Plan(Struct, frozen=True, array_like=True):
    """How a loop reads its source."""

    kind: Literal["samples", "stream", "own"]
    # The ranks of a replica read so many different parts of the data, and this rank reads that one.
    parts: int = 1
    part: int = 0
    # The microbatches in a step, or 0 in a loop over `batches`.
    per_step: int = 0
    # Where the data ends, if it does: after so many samples, or else so many epochs of each shard.
    end: int | None = None
    # For samples: how many the dataset has, and how many a rank's batch has.
    size: int = 0
    batch_size: int = 0
    # For the other kinds: the number of shards, counting those of a replica's ranks as one.
    shards: int = 0

    @property
    def cut(self) -> tuple[object, ...]:
        """What decides which samples go together. Replicas that disagree on it would lose or repeat some."""
        return self.kind, self.parts, self.size, self.batch_size, self.shards

    def own_shard(self, shard: int) -> int:
        """The number, among those of all ranks, of what this rank reads of that shard."""
        return shard * self.parts + self.part


class Position(Struct, frozen=True, array_like=True):
    """How far one rank has read a shard, and what it takes to open the shard there. See data/cursor.py."""

    batches: int = 0
    seeds: HostSeeds | None = None
    # Fingerprints of the last batch, and of the first ones. 0 if there is none.
    mark: int = 0
    opening: int = 0
    bookmarks: bytes = b""


class Shard(NamedTuple):
    """What all ranks of a replica know alike of one shard."""

    batches: int = 0
    # Microbatches that steps were to take from it and did not, because their replica died in a round.
    owed: int = 0
    has_ended: bool = False


class Reading(Struct, frozen=True, array_like=True):
    """What one replica has drawn since the last sync."""

    plan: Plan | None = None
    drawn: int = 0
    # How many of those pieces are of each shard, and the shards whose end it has come to.
    by_shard: dict[int, int] = {}
    ended: tuple[int, ...] = ()
    # By `Plan.own_shard`. Bookmarks that the place has already are left out.
    positions: dict[int, Position] = {}


@dataclass(frozen=True)
class Place:
    """A dataset uses the fields on samples, and the other two kinds of source those on shards."""

    # The step as of which all this holds, and how the data was being read then.
    step: int = 0
    plan: Plan | None = None
    # The default for `microbatches`: at first the number of replicas, and then what was last used.
    per_step: int = 1
    # The replicas among which data is dealt until the next sync, and the job's other replicas.
    present: tuple[int, ...] = ()
    absent: tuple[int, ...] = ()
    # How many batches each replica has trained on.
    batches: Mapping[int, int] = field(default_factory=dict)

    # All samples before the frontier have been trained on, apart from the gaps: `samples` in all.
    frontier: int = 0
    gaps: tuple[Span, ...] = ()
    samples: int = 0
    # As `Shard.owed`, but in samples.
    owed: int = 0

    # By the number of the shard, and this rank's own positions by `Plan.own_shard`.
    shards: Mapping[int, Shard] = field(default_factory=dict)
    positions: Mapping[int, Position] = field(default_factory=dict)

    # Format 1 knew only each replica's own position, whatever the source, and shuffled in another way.
    is_format_1: bool = False
    format_1_epochs: int = 0

    # Until the next sync, microbatches are dealt as if these replicas took so many times as long.
    slowness: Slowness = field(default_factory=dict)

    # The samples that are left. An *offset* counts only those, from 0.

    def left(self, end: int | None) -> int | None:
        """How many samples before `end` have yet to be trained on."""
        if end is None:
            return None
        if self.frontier <= end:
            return end - self.samples
        return sum(min(stop, end) - start for start, stop in self.gaps if start < end)

    def block(self, number: int, plan: Plan) -> range:
        """The offsets of a block. It is empty if the data ends before it."""
        size = plan.batch_size * plan.parts
        start, stop = number * size, (number + 1) * size
        left = self.left(plan.end)
        if left is None:
            return range(start, stop)
        # A remainder with fewer samples than ranks goes with the block before it.
        if number and left - start < plan.parts:
            return range(0)
        if left - stop < plan.parts:
            return range(start, left)
        return range(start, stop)

    def spans(self, wanted: Iterable[range]) -> tuple[Span, ...]:
        """Where in the sequence these offsets are. They must be in order."""
        found = []
        # The gap that we have come to, and the offset of its first sample.
        gap = gap_offset = 0
        for offsets in wanted:
            offset = offsets.start
            while offset < offsets.stop and gap < len(self.gaps):
                start, stop = self.gaps[gap]
                next_offset = gap_offset + stop - start
                if offset < next_offset:
                    upto = min(offsets.stop, next_offset)
                    found.append((start + offset - gap_offset, start + upto - gap_offset))
                    offset = upto
                else:
                    gap += 1
                    gap_offset = next_offset
            if offset < offsets.stop:
                found.append((self.samples + offset, self.samples + offsets.stop))
        return tuple(found)

    def lanes(self, plan: Plan) -> tuple[int, ...]:
        """The replicas that take turns at the blocks, if they draw without asking each other.

        In a loop over `batches` an absent replica has its turns too, so that it can begin whenever it comes.
        Those that it misses are left as gaps, which come first after the next sync.

        In a round of microbatches, a replica has more turns the faster it is, and so comes more than once.
        """
        if plan.per_step and self.slowness:
            count = LANES_FOR_EACH * len(self.present)
            return tuple(turn_order(count, self.present, self.slowness, gives_each_one=True))
        if plan.per_step:
            return self.present
        return self.present + self.absent

    def is_exhausted(self, plan: Plan) -> bool:
        """Whether all the data of that plan has been trained on."""
        if plan.kind == "samples":
            return self.left(plan.end) == 0
        shards = self.lanes(plan) if plan.kind == "own" else range(plan.shards)
        return all(self.shards.get(shard, Shard()).has_ended for shard in shards)

    def batches_left(self) -> int | None:
        """How many batches the job leaves untrained if it ends here. None if none, or if it cannot tell."""
        plan = self.plan
        if plan is None:
            return None
        if plan.kind != "samples":
            return sum(shard.owed for shard in self.shards.values() if not shard.has_ended) or None
        left = self.owed if plan.end is None else self.left(plan.end)
        if not left:
            return None
        return math.ceil(left / (plan.batch_size * plan.parts))

    # A sync.

    def after(self, readings: Mapping[int, Reading], step: int, *, is_every_step: bool) -> "Place":
        """The place once these replicas' work is committed as `step`."""
        plan = next((each.plan for each in readings.values() if each.plan), None)
        if plan is None:
            return replace(self, step=step)
        place = self.fitted(plan)
        if plan.kind != "samples":
            place = place._after_shards(plan, readings, step)
        elif plan.per_step and is_every_step:
            place = place._without(plan, [range(plan.per_step)], step)
        else:
            lanes = place.lanes(plan)
            drawn = {lane: readings[lane].drawn if lane in readings else 0 for lane in lanes}
            place = place._without(plan, _blocks_taken(_turns_of(lanes, drawn)), step)
        batches = dict(self.batches)
        for replica, reading in readings.items():
            batches[replica] = batches.get(replica, 0) + reading.drawn
        return replace(place, step=step, batches=batches, per_step=plan.per_step or self.per_step)

    def _without(self, plan: Plan, taken: Iterable[range], step: int) -> "Place":
        """The place once the blocks of these numbers, in order, are trained on. Those between become gaps."""
        kept = []
        top = trained = 0
        for blocks in filter(None, taken):
            start = self.block(blocks[0], plan).start
            kept.append(range(top, start))
            top = self.block(blocks[-1], plan).stop
            trained += top - start
        in_gaps = self.frontier - self.samples
        due = (step - self.step) * plan.per_step * plan.batch_size * plan.parts
        return replace(
            self,
            frontier=self.frontier + max(0, top - in_gaps),
            gaps=self.spans([*kept, range(top, in_gaps)]),
            samples=self.samples + trained,
            owed=max(0, self.owed + due - trained),
        )

    def _after_shards(self, plan: Plan, readings: Mapping[int, Reading], step: int) -> "Place":
        """As `after`, for a stream or for the replicas' own sources."""
        drawn: dict[int, int] = {}
        ended: set[int] = set()
        positions = dict(self.positions)
        for reading in readings.values():
            drawn |= reading.by_shard
            ended.update(reading.ended)
            for number, position in reading.positions.items():
                bookmarks = position.bookmarks or positions.get(number, Position()).bookmarks
                positions[number] = structs.replace(position, bookmarks=bookmarks)
        due = step - self.step if plan.per_step else 0
        shards = {}
        for number in range(plan.shards):
            before, batches = self.shards.get(number, Shard()), drawn.get(number, 0)
            owed = max(0, before.owed + due - batches)
            shards[number] = Shard(before.batches + batches, owed, before.has_ended or number in ended)
        return replace(self, shards=shards, positions=positions)

    # Resuming in another way than the data was read before.

    def fitted(self, plan: Plan) -> "Place":
        """The same place, in the terms of `plan`. Raises UnfitData if it cannot be put in those."""
        before = self.plan
        if plan == before and not self.is_format_1:
            return self
        place = replace(self, plan=plan, is_format_1=False)
        if before is None:
            return place
        if self.is_format_1:
            return place._from_format_1(before, plan)
        if plan.kind != before.kind:  # It is other data, or at least in another order.
            return replace(place, shards={}, positions={}, owed=0)
        if plan.kind == "samples":
            return place
        _check_shards(before, plan)
        positions = {key: each for key, each in self.positions.items() if key % plan.parts == plan.part}
        return replace(place, positions=positions, shards=self.shards if plan.parts == before.parts else {})

    def _from_format_1(self, before: Plan, plan: Plan) -> "Place":
        """Turn the count of batches that a checkpoint of format 1 has for each replica into a place."""
        replicas = before.shards
        if plan.kind != "samples":
            _check_shards(structs.replace(before, parts=plan.parts), plan)
            positions = {plan.own_shard(replica): each for replica, each in self.positions.items()}
            return replace(self, positions=positions)

        # The replicas took turns at the blocks of an epoch, and its remainder was left out.
        block = plan.batch_size * before.parts
        turns = plan.size // (block * replicas)
        if not turns:
            raise UnfitData("the checkpoint is of format 1. Resume it once with the batch size that it had")

        def span(turn: int, replica: int) -> Span:
            epoch, turn = divmod(turn, turns)
            start = epoch * plan.size + (turn * replicas + replica) * block
            return start, start + block

        done = [self.batches.get(replica, 0) for replica in range(replicas)]
        most = max(done)
        missed = [(turn, replica) for replica in range(replicas) for turn in range(done[replica], most)]
        frontier = span(most - 1, replicas - 1)[1] if most else 0
        return replace(
            self,
            frontier=frontier,
            gaps=tuple(span(*each) for each in sorted(missed)),
            samples=frontier - block * len(missed),
            format_1_epochs=-(-most // turns),
            shards={},
            positions={},
        )


def _turns_of(lanes: Sequence[int], drawn: Mapping[int, int]) -> list[int]:
    """How many turns each lane has had. A replica that has several lanes draws from each in turn."""
    widths = dict.fromkeys(lanes, 0)
    for replica in lanes:
        widths[replica] += 1
    passed = dict.fromkeys(lanes, 0)
    turns = []
    for replica in lanes:
        turns.append(len(range(passed[replica], drawn[replica], widths[replica])))
        passed[replica] += 1
    return turns


def _blocks_taken(turns: list[int]) -> list[range]:
    """The numbers of the blocks that have gone, if each lane has had so many turns."""
    width, whole_rows = len(turns), min(turns, default=0)
    taken = [range(whole_rows * width)]
    for row in range(whole_rows, max(turns, default=0)):
        numbers = (row * width + lane for lane in range(width) if turns[lane] > row)
        taken += [range(number, number + 1) for number in numbers]
    return taken


def _check_shards(before: Plan, plan: Plan) -> None:
    """Raise UnfitData unless the shards that were read by one plan can be read on by the other."""
    was, now = before.shards * before.parts, plan.shards * plan.parts
    if plan.kind == "own" and (plan.shards, plan.parts) != (before.shards, before.parts):
        raise UnfitData(
            f"your own source was read by {before.shards} x {before.parts} ranks, and each has its place in "
            f"its own share. Resume with those numbers, not {plan.shards} x {plan.parts}. A job that reads "
            "through replica.loader or replica.stream can change its size"
        )
    if was != now:
        raise UnfitData(
            f"the stream was cut into {was} shards, and cannot be cut again into {now}. Leave per_step out, "
            f"and give each replica a number of data-parallel ranks that divides {was}"
        )
