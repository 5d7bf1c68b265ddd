"""A source that is opened again, as by another process, goes on with the batch after the last."""

import random

import numpy
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from otptorch.training.loop.data.cursor import ShardSpec, open_at
from otptorch.training.protocol.place import Position, UnfitData

SIZE = 260
SEEDS = 1, 2, 3
pytestmark = pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")


def stateful(*args, **options):
    return pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader(*args, **options)


def hugging_face():
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": range(SIZE)}).to_iterable_dataset(num_shards=4)


def ids(rows):
    return torch.tensor([row["id"] for row in rows])


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(SIZE), SIZE))


class CountsItsEpochs:
    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(torch.arange(SIZE).roll(self.passes).split(2))


def generator():
    yield from torch.from_numpy(numpy.random.permutation(SIZE)).split(2)


def nested_sampler():
    sampler = DistributedSampler(range(SIZE), num_replicas=1, rank=0)
    return DataLoader(range(SIZE), batch_sampler=BatchSampler(sampler, 2, drop_last=False))


WORKERS = {"num_workers": 1, "persistent_workers": True}
SOURCES = {
    "shuffle without a seed": lambda: DataLoader(range(SIZE), 2, shuffle=True),
    "a generator of its own": lambda: DataLoader(
        range(SIZE), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "persistent workers": lambda: DataLoader(range(SIZE), 2, shuffle=True, **WORKERS),
    "a stream in persistent workers": lambda: DataLoader(Shuffled(), 2, **WORKERS),
    "stateful, with a generator": lambda: stateful(
        range(SIZE), 2, shuffle=True, generator=torch.Generator().manual_seed(1)
    ),
    "a nested sampler": nested_sampler,
    "stateful": lambda: stateful(range(SIZE), 2, shuffle=True),
    "stateful over a stream": lambda: stateful(Shuffled(), 2),
    "a stream": lambda: DataLoader(Shuffled(), 2),
    "a shuffle buffer": lambda: stateful(hugging_face().shuffle(seed=1, buffer_size=20), 2, collate_fn=ids),
}


def read(make, number, stops):
    """Two epochs, with the source made and opened anew at each stop. Returns the batches."""
    position, batches = Position(), []
    for count in [*stops, 1000]:
        torch.seed()
        source = make()
        cursor = open_at(ShardSpec(make if number == 0 else lambda s=source: s, 2, number), position, SEEDS)
        batches += [batch.tolist() for batch in cursor.read(count)]
        position = cursor.position
        cursor.close()
    return batches


@pytest.mark.parametrize("number", [None, 0], ids=["own", "a stream's shard"])
@pytest.mark.parametrize("name", SOURCES)
def test_each_sample_comes_once_in_each_epoch_wherever_the_reading_is_taken_up(name, number):
    batches = read(SOURCES[name], number, stops=[1, 99, 7, 24, 110])
    samples = [sample for batch in batches for sample in batch]
    first, second = samples[:SIZE], samples[SIZE:]
    assert sorted(first) == sorted(second) == [*range(SIZE)] and first != second
    assert batches == read(SOURCES[name], number, stops=[])


def mapped_table():
    """With datasets 4.7, loading its state skips the rest of a shard."""
    return stateful(hugging_face().map(dict), 2, collate_fn=ids)


@pytest.mark.parametrize("make", [generator, CountsItsEpochs, mapped_table])
def test_a_shard_is_read_from_further_back_if_its_latest_bookmark_gives_other_batches(make):
    assert read(make, 0, stops=[5, 105, 35]) == read(make, 0, stops=[])


def test_a_state_spares_the_reading():
    pulled = []

    def make():
        return stateful(hugging_face(), 1, collate_fn=lambda rows: pulled.append(rows) or rows[0])

    cursor = open_at(ShardSpec(make, 1, 0), Position(), SEEDS)
    cursor.read(250)
    pulled.clear()
    assert open_at(ShardSpec(make, 1, 0), cursor.position, SEEDS).read(1) == [{"id": 250}]
    assert len(pulled) == 51


class Augmented:
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return index, numpy.random.default_rng().random()


def test_a_random_augmentation_is_no_reason_to_refuse_a_loader_whose_order_repeats():
    def opened(position):
        loader = DataLoader(Augmented(), 2, shuffle=True)
        return open_at(ShardSpec(lambda: loader, 1, None), position, SEEDS)

    first = opened(Position())
    first.read(10)
    assert opened(first.position).read(1)[0][0].tolist() == first.read(1)[0][0].tolist()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda: numpy.random.default_rng().permutation(SIZE).reshape(-1, 2),) * 2,
        (lambda: DataLoader(range(SIZE), 2), lambda: DataLoader(range(SIZE), 4)),
        (lambda: range(100), lambda: range(5)),
    ],
    ids=["a generator that nobody has seeded", "another batch size", "less data"],
)
def test_a_source_that_does_not_repeat_itself_is_refused(before, after):
    cursor = open_at(ShardSpec(before, 1, None), Position(), SEEDS)
    cursor.read(10)
    source = after()
    with pytest.raises(UnfitData, match=r"does not give the 10 batches.*Seed"):
        open_at(ShardSpec(lambda: source, 1, None), cursor.position, SEEDS)


def test_reading_leaves_the_loops_own_random_numbers_alone():
    def draws():
        return random.random(), numpy.random.rand(), torch.rand(1).item()

    def after(work):
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
        work()
        return draws()

    assert after(lambda: open_at(ShardSpec(generator, 1, 0), Position(), SEEDS).read(3)) == after(
        lambda: None
    )


def test_a_source_may_resize_a_buffer_that_it_has_given_as_a_batch():
    def growing():
        buffer = torch.zeros(1)
        for size in (2, 4, 8):
            yield buffer.resize_(size).zero_()

    assert len(open_at(ShardSpec(growing, 1, 0), Position(), SEEDS).read(3)[-1]) == 8
