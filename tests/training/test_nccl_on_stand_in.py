"""Collectives between replicas, on a stand-in that behaves as NCCL does. Each thread here is a replica."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from otptorch.journal.causes import Hung
from otptorch.training import Script, Timeouts, TrainingJob
from otptorch.training.compat import torchft_nccl
from otptorch.training.compat.torchft_abort import make_abortable
from otptorch.training.rank import device_progress
from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.rank.vitals import Vitals
from tests.support import wait_for
from tests.training import probes
from tests.training.stand_in_nccl import StandInNCCL

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")


class Pair:
    """Two replicas' groups, which would wait for an hour if nothing aborted them."""

    def __init__(self, store, pool):
        self.pool = pool
        self.quorum = Quorum(0)
        self.groups = [StandInNCCL(timedelta(hours=1)) for _ in range(2)]
        self._store = store
        for group in self.groups:
            make_abortable(group, lambda: self.quorum)

    def configure(self, rank):
        number = self.quorum.number
        self.groups[rank].configure(f"{self._store}/{number}", "replica", rank, 2, number, 0, 1, [0, 1])

    def form(self):
        self.quorum = Quorum(self.quorum.number + 1)
        list(self.pool.map(self.configure, range(2), timeout=30))

    def issue(self, rank):
        tensor = torch.full([3], rank + 1.0)
        self.groups[rank].allreduce([tensor], dist.AllreduceOptions()).wait()
        return tensor

    def error(self, rank):
        return self.pool.submit(self.groups[rank].errored).result(30)

    def check_that_a_new_quorum_works(self):
        self.form()
        tensors = [self.issue(0), self.issue(1)]
        assert [self.error(0), self.error(1)] == [None, None]
        assert [tensor.tolist() for tensor in tensors] == [[3, 3, 3]] * 2


@pytest.fixture
def pair(store, monkeypatch):
    # Two replicas in one process would restore each other's variables.
    monkeypatch.setattr(os, "environ", dict(os.environ))
    torchft_nccl.apply()
    with ThreadPoolExecutor(4) as pool:
        pair = Pair(store, pool)
        yield pair
        pair.quorum.dissolve()
        for group in pair.groups:
            group.shutdown()


def test_dissolving_frees_a_rank_whose_peer_never_comes_to_the_collective(pair):
    pair.form()
    pair.issue(0)
    asking = pair.pool.submit(pair.groups[0].errored)
    with pytest.raises(TimeoutError):
        asking.result(0.1)
    pair.quorum.dissolve()
    assert isinstance(asking.result(30), Dissolved)
    with pytest.raises(Dissolved):
        pair.issue(0)
    pair.check_that_a_new_quorum_works()
    assert [group.backends[0].aborts for group in pair.groups] == [1, 1]


@pytest.mark.parametrize("watchdog_sees_errors", [True, False])
def test_a_network_fault_with_no_death_ends_the_collective(pair, watchdog_sees_errors):
    pair.form()
    pair.groups[0].watchdog_sees_errors = watchdog_sees_errors
    pair.groups[0].break_network()
    pair.issue(0)
    pair.issue(1)
    assert "NCCL" in str(pair.error(0))
    pair.quorum.dissolve()
    assert isinstance(pair.error(1), Dissolved)
    pair.check_that_a_new_quorum_works()


def test_a_communicator_that_is_stuck_forming_is_left_behind_and_aborted_once_it_can_be(pair):
    forming = pair.pool.submit(pair.configure, 0)
    (stuck,) = wait_for(lambda: pair.groups[0].backends)
    assert stuck.is_forming.wait(30) and not forming.done()
    pair.quorum.dissolve()
    with pytest.raises(Dissolved):
        forming.result(30)
    assert isinstance(pair.error(0), Dissolved)
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING" not in os.environ
    pair.check_that_a_new_quorum_works()
    assert not stuck.is_aborted.is_set()
    stuck._store.set("joined/1", "")
    assert stuck.is_aborted.wait(30)
    assert pair.error(0) is None


def test_a_timeout_of_torchft_is_an_error_too(pair):
    pair.form()
    pair.issue(0)
    pair.groups[0].abort()  # As its timers do.
    assert isinstance(pair.error(0), ConnectionError)
    pair.check_that_a_new_quorum_works()


def test_stale_data_shows_only_in_a_later_collective(pair):
    pair.form()
    pair.groups[0].leave_stale_data()
    stale = pair.issue(0)
    pair.issue(1)
    assert pair.error(0) is None and stale.tolist() == [1, 1, 1]
    assert pair.error(1) is not None
    pair.issue(0)
    asking = pair.pool.submit(pair.groups[0].errored)
    with pytest.raises(TimeoutError):
        asking.result(0.1)
    pair.quorum.dissolve()
    assert isinstance(asking.result(30), Dissolved)


def test_only_the_group_between_replicas_is_made_without_the_watchdog(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    before = dict(os.environ)
    with torchft_nccl.without_watchdog():
        assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert dict(os.environ) == before


@pytest.fixture
def vitals(pair, monkeypatch):
    """Those of the pair's first replica, whose collectives are issued on the main thread."""

    def record_event():
        if threading.current_thread() is threading.main_thread():
            return pair.groups[0].device.record_event()
        return None

    vitals = Vitals()
    monkeypatch.setattr(torchft_nccl, "vitals", vitals)
    monkeypatch.setattr(device_progress, "_record_event", record_event)
    pair.form()
    return vitals


def test_a_rank_waits_for_others_only_once_its_device_has_reached_the_collective(pair, vitals):
    release = pair.groups[0].device.hang()
    pair.issue(0)
    with vitals.waiting():
        wait_for(lambda: not vitals._pulse(0).waiting)
    release.set()
    wait_for(lambda: vitals._pulse(0).waiting)  # Though the host is not.
    pair.pool.submit(pair.issue, 1).result(30)
    wait_for(lambda: not vitals._pulse(0).waiting)


def test_a_device_that_hangs_after_the_last_collective_is_not_excused_by_a_waiting_host(pair, vitals):
    pair.issue(0)
    pair.pool.submit(pair.issue, 1).result(30)
    assert pair.error(0) is None
    release = pair.groups[0].device.hang()
    with vitals.waiting():
        wait_for(lambda: not vitals._pulse(0).waiting)
        release.set()
        wait_for(lambda: vitals._pulse(0).waiting)


SCRIPT = """
import os, pathlib, torch, torchft
from tests.training import probes, stand_in_nccl

stand_in_nccl.install()
replica = os.environ["REPLICA_GROUP_ID"]
state = {"total": torch.zeros(1)}
group = torchft.ProcessGroupNCCL()
manager = torchft.Manager(
    pg=group, min_replica_size=2, load_state_dict=state.update, state_dict=lambda: state,
    use_async_quorum=False,
)
troubles = {}
if replica == "1" and not pathlib.Path("troubled").exists():
    pathlib.Path("troubled").touch()
    troubles = {2: group.break_network, 4: group.device.hang}
while manager.current_step() < 6:
    manager.start_quorum()
    troubles.pop(manager.current_step(), lambda: None)()
    mean = torch.tensor([2.0 * int(replica)])
    manager.allreduce(mean).wait()
    if manager.should_commit():
        state["total"] += mean
    else:
        probes.note("failed", step=manager.current_step(), error=str(group.errored()))
probes.note("end", total=state["total"].item())
"""


@pytest.mark.long
def test_a_torchft_script_trains_through_a_network_fault_and_a_device_that_hangs(otptorch, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = Script(str(tmp_path / "script.py"))
    run = otptorch(TrainingJob("job", script, replicas=2, min_replicas=2, timeouts=Timeouts(hang=3)))
    run.wait()
    (hang,) = run.events("incident")
    assert isinstance(hang.cause, Hung) and hang.culprit.replica == 1
    failures = probes.notes(run.folder, "failed")
    assert [note["step"] for note in failures if "COMM_ERROR" in note["error"]] == [2]
    assert [note["total"] for note in probes.notes(run.folder, "end")] == [6, 6]
