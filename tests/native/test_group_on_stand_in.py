"""The native process group's reconfiguration and abort, with CPU tensors on the stand-in."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from otptorch import SpecError
from otptorch.training import Script, Timeouts, TrainingJob
from otptorch.training.rank.native_group import NativeGroup, group_for
from otptorch.training.rank.quorum import Quorum
from otptorch.training.settings import EveryStep, RankSettings
from tests.support import wait_for
from tests.training import loops, probes

SUM = dist.ReduceOp.SUM


class GroupOnStandIn(NativeGroup):
    def _stream(self):
        return 0


class Replicas:
    def __init__(self, port, count, timeout):
        self.port, self.epoch = port, Quorum(0)
        self.groups = [GroupOnStandIn(torch.device("cpu"), timeout, lambda: self.epoch) for _ in range(count)]
        self.pool = ThreadPoolExecutor()

    def begin(self, members, size=None):
        self.epoch = Quorum(self.epoch.number + 1)
        address = f"127.0.0.1:{self.port}/{self.epoch.number}"
        return [
            self.pool.submit(self.groups[member].configure, address, "replica", rank, size or len(members))
            for rank, member in enumerate(members)
            if member is not None
        ]

    def form(self, members):
        for forming in self.begin(members):
            forming.result(60)
        return [self.groups[member] for member in members]


@pytest.fixture
def replicas(stand_in):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    made = Replicas(store.port, 3, 60)
    yield made
    made.epoch.dissolve()
    made.pool.shutdown()
    for group in made.groups:
        group.shutdown()


def summed(groups):
    tensors = [torch.ones(3) for _ in groups]
    works = [group.allreduce([tensor], SUM) for group, tensor in zip(groups, tensors, strict=True)]
    return {work.get_future().wait()[0][0].item() for work in works}


def test_a_dissolved_epoch_frees_the_survivors_and_the_next_one_works(replicas):
    first, _, last = groups = replicas.form([0, 1, 2])
    assert summed(groups) == {3}
    works = [group.allreduce([torch.ones(3)], SUM) for group in (first, last)]
    waiting = replicas.pool.submit(works[0].wait)
    assert not works[1].is_completed()
    replicas.epoch.dissolve()
    assert isinstance(waiting.exception(30), ConnectionError)
    assert isinstance(last.errored(), ConnectionError)  # Though nobody waited for its work.
    with pytest.raises(ConnectionError):
        first.barrier()
    assert summed(replicas.form([0, 2])) == {2}
    assert (first.errored(), first.size()) == (None, 2)


def test_an_abort_after_the_last_collective_spoils_nothing(replicas):
    groups = replicas.form([0, 1])
    assert summed(groups) == {2}
    replicas.epoch.dissolve()
    assert [group.errored() for group in groups] == [None, None]


@pytest.mark.parametrize("members", [[0, None], [None, 1]], ids=["no peer", "no unique id"])
def test_forming_ends_with_its_epoch(replicas, stand_in, members):
    [forming] = replicas.begin(members)
    wait_for(lambda: stand_in.count("joined") if members[1] is None else forming.running())
    replicas.epoch.dissolve()
    assert isinstance(forming.exception(30), ConnectionError)


def test_forming_that_is_abandoned_is_aborted_and_leaves_no_listener(replicas, stand_in):
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    stand_in.turn_on("listens")
    before = listeners()
    [forming] = replicas.begin([0, None])
    wait_for(lambda: stand_in.count("joined"))
    assert len(listeners() - before) == 1
    replicas.epoch.dissolve()
    assert isinstance(forming.exception(30), ConnectionError)
    assert listeners() == before
    assert wait_for(lambda: stand_in.count("aborted")) == 1


@pytest.mark.parametrize("fault", ["remote error", "system error"])
def test_a_fault_with_no_death_ends_the_wait_for_a_collective(replicas, stand_in, fault):
    group, _ = replicas.form([0, 1])
    waiting = replicas.pool.submit(group.allreduce([torch.ones(1)], SUM).wait)
    stand_in.turn_on(fault)
    error = waiting.exception(30)  # The collective's own timeout is 60 s.
    assert "the stand-in's error" in str(error)
    assert isinstance(error, ConnectionError) == (fault == "remote error")
    assert wait_for(lambda: stand_in.count("aborted")) == 1


def test_a_collective_past_its_deadline_is_aborted(replicas, stand_in):
    group, _ = replicas.form([0, 1])
    with pytest.raises(ConnectionError, match="did not finish in"):
        group.allreduce([torch.ones(1)], SUM).wait(timedelta(milliseconds=20))
    assert wait_for(lambda: stand_in.count("aborted")) == 1 and group.errored()


def test_an_abort_runs_on_the_ranks_own_device(replicas, stand_in):
    [group] = replicas.form([0])
    group.shutdown()
    assert [each.read_text() for each in stand_in.folder.glob("*.aborted")] == ["on its device"]


def test_the_other_collectives(replicas):
    works, outputs, options = [], [], dist.BroadcastOptions()
    options.rootRank = 1
    for rank, group in enumerate(replicas.form([0, 1])):
        mine = torch.tensor([1.0, 2.0]) + 10 * rank
        outputs.append(made := [mine.clone(), torch.zeros(4), torch.zeros(1), torch.zeros(2)])
        works += [
            group.broadcast(made[:1], options),
            group.allgather_into_tensor_coalesced(made[1:2], [mine], None),
            group.reduce_scatter_tensor_coalesced(made[2:3], [mine], dist.ReduceScatterOptions()),
            group.send([mine], 1 - rank, 0),
            group.recv(made[3:], 1 - rank, 0),
            group.barrier(),
        ]
    assert all(work.wait() for work in works)
    assert [tensor.tolist() for tensor in outputs[1]] == [[11, 12], [1, 2, 11, 12], [14], [1, 2]]


def test_the_setting_is_checked():
    with pytest.raises(SpecError, match="Use 'torchft' or 'native'"):
        loops.loop_job(collectives="nccl")
    with pytest.raises(SpecError, match="makes its own process group"):
        TrainingJob("job", Script(__file__), collectives="native")
    settings = RankSettings(0, 1, EveryStep(), Timeouts(), None, b"", collectives="native")
    with pytest.raises(ValueError, match="the model is on cpu"):
        group_for(torch.device("cpu"), settings, lambda: Quorum(0))


def train_on_stand_in(replica):
    from otptorch.training.rank import native_group, peers

    def pretend_it_is_a_gpu(device, settings, epoch):
        return group_for(torch.device("cuda"), settings, epoch)

    native_group.NativeGroup = lambda device, *rest: GroupOnStandIn(torch.device("cpu"), *rest)
    peers.group_for = pretend_it_is_a_gpu
    loops.train(replica)


@pytest.mark.thorough
def test_a_job_trains_through_a_kill_on_it(stand_in, otptorch):
    """The stand-in never notices a dead peer, so only the tree's abort can free the survivor."""
    run = otptorch(
        TrainingJob("job", train_on_stand_in, replicas=2, collectives="native", timeouts=Timeouts(hang=100))
    )
    for replica in (0, 1):
        run.wait_for("step_committed", replica=replica, where=lambda event: event.step >= 3)
    survivor = run.pid(0)
    os.kill(run.pid(1), signal.SIGKILL)
    heal = run.wait_for("heal_finished", replica=1, after=run.wait_for("incident"))
    run.wait_for("step_committed", replica=1, where=lambda event: event.step >= heal.step + 3)
    loops.finish(run)
    assert run.pid(0) == survivor and len(run.events("incident")) == 1 and stand_in.count("aborted") > 0
    assert probes.assert_synced_is_bit_equal(run.folder, inner=True)[heal.step + 2] == 2
