"""Reading a framework's loader by the numbers of its batches, and choosing the main process."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from otptorch.integrations.common import randomness
from otptorch.integrations.common.batches import FrameworkLoader, rows_of
from otptorch.integrations.common.writer import MainProcess
from otptorch.training.loop.framework import FrameworkReplica


class Noise(IterableDataset):
    def __iter__(self):
        return (torch.randn(()) for _ in range(10))


class Doubling(DataLoader):
    def __iter__(self):
        return (2 * batch for batch in super().__iter__())


LOADERS = {
    "shuffled": lambda: DataLoader(torch.arange(10.0), 3, shuffle=True),
    "with a generator": lambda: DataLoader(torch.arange(10.0), 3, shuffle=True, generator=torch.Generator()),
    "a random stream": lambda: DataLoader(Noise(), 3),
    "a subclass": lambda: Doubling(torch.arange(10.0), 3, shuffle=True),
}


def read_all(epoch):
    batches = []
    while epoch.count(len(batches), len(batches) + 1) > len(batches):
        batches.append(epoch.read(len(batches), 0, None).tolist())
    epoch.close()
    return batches


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_each_epoch_has_the_batches_of_a_plain_pass_and_another_process_can_open_it(make):
    torch.manual_seed(0)
    loader = make()
    expected = [[batch.tolist() for batch in loader] for _ in range(3)]
    assert expected[1] != expected[2]

    torch.manual_seed(0)
    source = FrameworkLoader(make())
    assert [read_all(source.open(epoch)) for epoch in range(2)] == expected[:2]
    state = randomness.capture(source.loader)

    torch.manual_seed(1)
    replacement = FrameworkLoader(make())
    randomness.restore(state, replacement.loader)
    assert read_all(replacement.open(2)) == expected[2]


def test_a_loaders_length_is_what_more_ranks_would_have_had():
    assert rows_of(DataLoader(range(22), 3), 3) == 3
    assert rows_of(DataLoader(range(22), 3, drop_last=True), 3) == 2
    assert rows_of(DataLoader(Noise(), 3), 3) is None


@pytest.mark.parametrize("asks_in_set_up", [False, True])
def test_while_replica_0_sits_a_step_out_there_is_still_one_main_process(asks_in_set_up):
    replicas = [FrameworkReplica.__new__(FrameworkReplica) for _ in range(3)]  # Stand-ins, with no job.
    for index, replica in enumerate(replicas):
        vars(replica).update(index=index, _managed=None, _first_needed_until=0)
    mains = [MainProcess(replica, is_replayed=False) for replica in replicas]
    if asks_in_set_up:
        assert [each.answer(is_set_up=True) for each in mains] == [True, False, False]
    for replica in replicas:
        agreement = SimpleNamespace(contributors=[1, 2])
        replica._managed = SimpleNamespace(is_over=False, states_taken=1, agreement=agreement)
    assert [each.answer(is_set_up=False) for each in mains] == [asks_in_set_up, not asks_in_set_up, False]
