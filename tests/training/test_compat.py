"""Work-arounds that no test of a whole job is sure to reach."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torchft

from otptorch.training.compat import torchft_abort
from otptorch.training.compat.torch_storage import sharers
from otptorch.training.compat.torchft_abort import make_abortable
from otptorch.training.rank.quorum import Dissolved, Quorum


def configure(group, address, rank):
    group.configure(address, "replica", rank, 3, 1, 0, 1, [0, 1, 2])


def test_a_collective_that_is_cut_at_any_moment_ends_long_before_its_timeout(store):
    epochs = []
    groups = [torchft.ProcessGroupGloo(timeout=timedelta(hours=1)) for _ in range(3)]
    for group in groups:
        make_abortable(group, lambda: epochs[-1])

    def reduce_until_it_fails(group):
        tensor = torch.zeros(4 << 20)
        with pytest.raises((RuntimeError, Dissolved)):
            while True:
                group.allreduce([tensor], dist.AllreduceOptions()).wait()

    with ThreadPoolExecutor(3) as pool:
        for number in range(12):
            epochs.append(Quorum(number))
            list(pool.map(configure, groups, [f"{store}/{number}"] * 3, range(3)))
            waits = [pool.submit(reduce_until_it_fails, group) for group in groups]
            time.sleep(0.02 + 0.003 * number)  # Not a wait: it moves the cut through the transfer.
            epochs[-1].dissolve()
            for wait in waits:
                wait.result(60)


def test_forming_a_group_reads_the_store_twice_whatever_its_size(store, monkeypatch):
    connect, calls = torchft_abort.create_store_client, []

    def connect_and_count(*args):
        calls.append(Mock(wraps=connect(*args)))
        return calls[-1]

    def form_and_sum(rank):
        group = torchft.ProcessGroupGloo()
        make_abortable(group, lambda: Quorum(1))
        group.configure(f"{store}/counted", "replica", rank, 6, 1, 0, 1, [*range(6)])
        tensor = torch.tensor([rank])
        group.allreduce([tensor], dist.AllreduceOptions()).wait()
        return group, tensor.item()

    monkeypatch.setattr(torchft_abort, "create_store_client", connect_and_count)
    with ThreadPoolExecutor(6) as pool:
        assert [total for _, total in list(pool.map(form_and_sum, range(6)))] == [15] * 6
    assert [[call[0] for call in each.method_calls] for each in calls] == [["set", "multi_get"] * 2] * 6


def test_a_group_connects_to_its_store_again_only_after_a_forming_was_given_up(store, monkeypatch):
    connect = Mock(wraps=torchft_abort.create_store_client)
    monkeypatch.setattr(torchft_abort, "create_store_client", connect)
    group, quorums = torchft.ProcessGroupGloo(timeout=timedelta(hours=1)), [Quorum(1)]
    make_abortable(group, lambda: quorums[-1])
    for number in (1, 2):
        group.configure(f"{store}/{number}", "replica", 0, 1, number, 0, 1, [0])
    assert connect.call_count == 1
    quorums[-1].dissolve()
    with pytest.raises(Dissolved):
        configure(group, f"{store}/3", 0)
    quorums.append(Quorum(4))
    group.configure(f"{store}/4", "replica", 0, 1, 4, 0, 1, [0])
    assert connect.call_count == 2


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_forming_a_group_with_a_peer_that_never_comes_can_be_given_up(store, is_wrapped):
    group, epoch = torchft.ProcessGroupGloo(timeout=timedelta(hours=1)), Quorum(1)
    group = torchft.process_group.ErrorSwallowingProcessGroupWrapper(group) if is_wrapped else group
    make_abortable(group, lambda: epoch)
    with ThreadPoolExecutor(1) as pool:
        forming = pool.submit(configure, group, f"{store}/alone", 0)
        with pytest.raises(TimeoutError):
            forming.result(0.2)
        epoch.dissolve()
        with pytest.raises(Dissolved):
            forming.result(60)


def test_the_lighthouse_loads_without_torch():
    code = (
        "import sys; from otptorch.training.compat.torchft_import import load_extension;"
        "print(load_extension().LighthouseServer.__name__, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "LighthouseServer False\n"


_TENSORBOARD = """
import os, sys
from otptorch.training.compat import titan_tensorboard
from otptorch.training.titan.trainer import release

metrics = release.metrics
titan_tensorboard.apply(metrics)
for minute, steps in [("0100", [1, 2, 3, 4]), ("0107", [3, 4, 5])]:
    if (pid := os.fork()) == 0:
        logger = metrics.TensorBoardLogger(f"tb/20260301-{minute}")
        for step in steps:
            logger.log({"loss": int(minute)}, step)
        os.kill(os.getpid(), 9)
    os.waitpid(pid, 0)
"""


@pytest.mark.thorough
def test_tensorboard_shows_one_unbroken_run_across_kills(tmp_path):
    pytest.importorskip("torchtitan")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    subprocess.run([sys.executable, "-c", _TENSORBOARD], cwd=tmp_path, check=True)
    points = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [
        (1, 100),
        (2, 100),
        (3, 107),
        (4, 107),
        (5, 107),
    ]


def test_the_sharers_of_a_tensors_memory_are_counted():
    tensor = torch.ones(4)
    assert sharers(tensor) == 0
    alias = tensor.data
    assert sharers(alias) == 1
    del tensor
    assert sharers(alias) == 0
