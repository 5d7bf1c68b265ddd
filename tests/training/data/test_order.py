"""The sequence of samples, its place, and who is dealt what."""

import itertools
from collections import Counter

import pytest
import torch

from otptorch.training.loop.data import order
from otptorch.training.protocol.dealing import Hand, usual_owners
from otptorch.training.protocol.place import Place, Plan, UnfitData


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_each_epoch_has_each_sample_once(size):
    sequence = order.indices(range(3 * size), size, seed=5)
    epochs = [sequence[start : start + size] for start in range(0, 3 * size, size)]
    assert all(sorted(epoch) == [*range(size)] for epoch in epochs)
    assert size < 16 or len({tuple(epoch) for epoch in epochs}) == 3


def test_the_order_is_the_one_that_checkpoints_refer_to():
    assert order.indices(range(10**15, 10**15 + 3), 10**12, seed=0) == [
        474752481272,
        656262057371,
        90134199544,
    ]


def test_a_shuffle_favours_no_place_and_no_neighbour():
    epochs = [order.indices(range(10), 10, seed) for seed in range(3000)]
    places = Counter((place, index) for epoch in epochs for place, index in enumerate(epoch))
    pairs = Counter(pair for epoch in epochs for pair in itertools.pairwise(epoch))
    # Each is expected 300 times, give or take 17.
    assert len(places) == 100 and len(pairs) == 90
    assert all(230 < count < 370 for count in [*places.values(), *pairs.values()])


def test_no_rank_gets_an_empty_share():
    assert [order.share([(0, 2), (7, 10)], part, 2) for part in range(2)] == [[0, 1], [7, 8, 9]]
    assert [order.share([(4, 5)], part, 2) for part in range(2)] == [[4], [4]]


def test_a_survivor_keeps_its_shards_and_nobody_gets_more_than_it_must():
    before, after = usual_owners(12, [0, 1, 2, 3], [], {}), usual_owners(12, [0, 1, 3], [2], {})
    assert all(after[shard] == owner for shard, owner in before.items() if owner != 2)
    assert Counter(after.values()) == {0: 4, 1: 4, 3: 4}
    assert set(usual_owners(2, [0, 1, 2], [], {}).values()) == {0, 1}


def draw_all(place, plan, turns):
    """One round of a loop over batches. Returns the place after it, and the positions that were drawn."""
    readings, drawn = {}, []
    for replica, count in turns.items():
        hand = Hand(replica)
        hand.reset(place)
        hand.follow(plan)
        for piece in filter(None, (hand.next_batch(is_every_step=False) for _ in range(count))):
            hand.draw(piece)
            drawn += [position for span in piece.spans for position in range(*span)]
        readings[replica] = hand.reading
    return place.after(readings, place.step + 1, is_every_step=False), drawn


def test_what_an_absent_replica_leaves_stays_small_however_long_it_is_away():
    place, plan = Place(present=(0, 2), absent=(1,)), Plan("samples", size=10**8, batch_size=4)
    for _ in range(500):
        place, _ = draw_all(place, plan, {0: 20, 2: 20})
        assert len(place.gaps) <= 20 and place.frontier - place.gaps[0][0] < 1000
    assert place.samples == 500 * 40 * 4


def test_a_remainder_that_is_too_small_for_the_ranks_goes_with_the_batch_before():
    plan = Plan("samples", parts=4, end=17, size=17, batch_size=2)
    assert [len(Place().block(number, plan)) for number in range(3)] == [8, 9, 0]


@pytest.mark.parametrize("done", [(3, 3), (7, 2), (12, 5), (0, 0)])
def test_a_place_of_format_1_leaves_exactly_what_its_replicas_had_not_read(done):
    size, batch, turns = 43, 2, 5  # Two replicas of two ranks, which left out 3 samples of each epoch.
    old = Place(0, Plan("own", 2, shards=2), 2, (0, 1), batches=dict(enumerate(done)), is_format_1=True)
    plan = Plan("samples", 2, end=3 * size, size=size, batch_size=batch)
    place, drawn = draw_all(old, plan, {0: 100, 1: 100})
    shuffles = [
        torch.randperm(size, generator=torch.Generator().manual_seed(9 + n)).tolist() for n in range(3)
    ]
    read = Counter()
    for replica, count in enumerate(done):
        for epoch, turn in (divmod(each, turns) for each in range(count)):
            read.update(shuffles[epoch][(2 * turn + replica) * 4 :][:4])
    for epoch in range(max(0, place.format_1_epochs - 1)):
        read.update(shuffles[epoch][40:])
    read.update(order.indices(drawn, size, 9, place.format_1_epochs))
    assert read == dict.fromkeys(range(size), 3) and place.is_exhausted(plan)


def test_shards_can_be_regrouped_but_not_cut_again():
    place = Place(plan=Plan("stream", parts=2, per_step=3, shards=3))
    assert place.fitted(Plan("stream", parts=3, per_step=2, shards=2)).plan.parts == 3
    with pytest.raises(UnfitData, match="cut into 6 shards"):
        place.fitted(Plan("stream", parts=2, per_step=4, shards=4))
    with pytest.raises(UnfitData, match=r"read by 2 x 1 ranks.*replica\.loader"):
        Place(plan=Plan("own", shards=2)).fitted(Plan("own", shards=3))
