"""The turns of `replica.batches` and `replica.microbatches`: reading each piece, and yielding it."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from otptorch.training.loop.averaging.accumulation import Accumulation, Wrappers
from otptorch.training.loop.data.feeds import Feed
from otptorch.training.loop.data.seeds import derive, seed_all
from otptorch.training.loop.driver import Driver
from otptorch.training.protocol import messages
from otptorch.training.protocol.dealing import Piece
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.vitals import vitals

# Replicas that have only an absent one's data left to wait for sync this often, to let it in.
_IDLE_SECONDS = 0.1
# No loop accumulates the gradients of more batches than this for one step.
_MOST_BATCHES = 10_000


class Microbatch:
    """What the loop says of the microbatch that it is computing."""

    def __init__(self) -> None:
        self.weight: int | None = None
        self.logged: list[dict[str, Any]] = []


class DataTurns:
    """Runs a loop over data: it reads each piece that the hand is dealt, and seeds what is computed."""

    def __init__(self, driver: Driver) -> None:
        # The one that the loop is computing, if it is inside `microbatches`.
        self.microbatch: Microbatch | None = None
        self._driver = driver
        self._hand = driver.hand
        # Each rank's seed and its part of the data, and when we last asked for them.
        self._seeds: list[tuple[int, int]] = []
        self._seeds_asked_at: object = None

    def batches(self, feed: Feed, steps: int | None, wrappers: Callable[[], Wrappers]) -> Iterator[Any]:
        """Yield a batch for each turn, until training is over. With no data, sync without a turn."""
        driver = self._driver
        driver.feed = feed
        idled_at = None
        while driver.boundary(steps):
            self._hand.follow(feed.plan(driver.state.progress.place, 0))
            piece = self._hand.next_batch(is_every_step=driver.is_every_step)
            if driver.pieces_in_step > _MOST_BATCHES:
                raise UnfitLoop(
                    f"it has read {_MOST_BATCHES:,} batches without one step. Call replica.step(loss) in the "
                    "loop over replica.batches()"
                )
            if piece is not None:
                yield from self._read(feed, piece)
                continue
            if idled_at == driver.state.progress.step:
                with vitals.waiting():
                    time.sleep(_IDLE_SECONDS)
            idled_at = driver.state.progress.step
            if driver.pieces_in_step:
                wrappers().reduce_now()
            driver.run_out()

    def seed_turn(self) -> None:
        """What a loop over microbatches draws before its inner loop must be the same on a replacement."""
        progress = self._driver.state.progress
        if progress.place.plan and progress.place.plan.per_step:
            seed_all(derive(progress.seed, "turn", progress.step))

    def microbatches(self, feed: Feed, per_step: int | None, wrappers: Wrappers | None) -> Iterator[Any]:
        """Yield our share of one step, and then more for as long as an absent replica's are dealt to us."""
        driver, hand = self._driver, self._hand
        plan = feed.plan(driver.state.progress.place, per_step)
        accumulation = Accumulation(
            driver.state, wrappers, plan.per_step, is_exact=driver.is_exact, is_in_turn=driver.steps_in_turn
        )
        driver.feed = feed
        step = driver.state.progress.step + 1
        driver.deal(plan, accumulation)
        while driver.is_computing:
            try:
                while hand.waiting:
                    # The step ends with the buffers of its first microbatch, or in a round of our own first.
                    is_first = hand.waiting[0].number == 0 if driver.is_every_step else not hand.computed
                    piece = hand.next_microbatch()
                    for batch in self._read(feed, piece):
                        microbatch = self._begin_microbatch(piece, accumulation)
                        yield batch
                        driver.after_microbatch()
                        weight = 1 if microbatch.weight is None else microbatch.weight
                        for numbers in microbatch.logged:
                            driver.numbers.add(step, numbers, weight)
                        accumulation.after_microbatch(weight, is_first=is_first)
            finally:
                self.microbatch = None
                driver.after_microbatch()
                accumulation.pause()
            driver.end_microbatches()
        # The rest of the step, which every replica does, draws the same numbers on each.
        seed_all(derive(driver.state.progress.seed, "step", step))

    def _begin_microbatch(self, piece: Piece, accumulation: Accumulation) -> Microbatch:
        """Prepare the gradients and the random numbers for a piece that has been read."""
        waiting = self._hand.waiting
        accumulation.before_microbatch(is_last=not any(map(self._is_sure, waiting)))
        if not waiting and not accumulation.has_set_aside:
            self._driver.before_last_backward()
        seed_all(derive(self._driver.state.progress.seed, "compute", piece.name))
        self.microbatch = Microbatch()
        return self.microbatch

    def _data_seed(self) -> int:
        """The seed to read under. Ranks with the same samples need one seed, as do all shards of a stream."""
        driver, plan = self._driver, self._hand.plan
        assert plan is not None
        # Every rank sees both of these change at once.
        occasion = driver.states_taken, plan.cut
        if occasion != self._seeds_asked_at:
            self._seeds_asked_at = occasion
            self._seeds = driver.ranks.gather((driver.state.progress.seed, plan.part))
        return next(seed for seed, part in self._seeds if part == plan.part or plan.kind == "stream")

    def _is_sure(self, piece: Piece) -> bool:
        """Whether that piece will be computed, and neither be skipped nor turn out to be past the end."""
        assert self._hand.plan is not None
        may_end = not piece.spans and (self._hand.plan.end is not None or not piece.before)
        return not may_end and piece.name not in self._driver.suspects.condemned

    def _read(self, feed: Feed, piece: Piece) -> list[Any]:
        """A list of the batch to compute, or an empty one if there is none."""
        driver, hand = self._driver, self._hand
        driver.watch.end()
        if hand.has_ended(piece):
            hand.end_shard(piece)
            return []
        suspects, seed = driver.suspects, self._data_seed()
        is_condemned = piece.name in suspects.condemned
        if is_condemned and not suspects.skips:
            driver.leave()  # The job is ending. This raises SystemExit, once the state is safe.
        if is_condemned and piece.spans:
            hand.draw(piece, is_skipped=True)
            return []
        if piece.name in suspects.names:
            driver.save_if_alone()

        samples, where = feed.describe(piece, hand, seed)
        step = driver.state.progress.step + 1
        work = messages.Computing(piece.name, step, samples, where, driver.watch.has_computed, is_condemned)
        driver.watch.begin(work, suspects)
        batch = feed.read(piece, hand, seed, reads_ahead=step >= suspects.reads_ahead_from)
        if not piece.spans and not driver.ranks.all(bool(batch)):
            hand.end_shard(piece)
            return []
        hand.draw(piece, is_skipped=is_condemned)
        return [] if is_condemned else batch
