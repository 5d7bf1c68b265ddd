"""A wrong job is refused when it is made, with the cure."""

import threading
from functools import partial

import pytest

from otptorch import SpecError
from otptorch.cluster import Local
from otptorch.training import Checkpoints, DiLoCo, Faults, LocalSGD, Script, Timeouts, Titan, TrainingJob


def train(replica, lock=None):
    pass


async def train_async(replica):
    pass


job = partial(TrainingJob, "job", train)


@pytest.mark.parametrize(
    ("make", "cure"),
    [
        (lambda: job(replicas=2, min_replicas=3), "Lower min_replicas"),
        (lambda: job(replicas=0), "1 or more"),
        (lambda: job(replicas=None), "Use replicas=1"),
        (lambda: job(sync="diloco"), r"DiLoCo\(every=20\)"),
        (lambda: job(on=Local), r"such as Local\(\)"),
        (lambda: job(checkpoints="ckpt"), r"Checkpoints\('ckpt'"),
        (lambda: job(replicas=2, master_port=29500), "Leave it out"),
        (lambda: TrainingJob("job", "train.py"), r"Script\('train.py'\)"),
        (lambda: TrainingJob("job", train_async), "plain function"),
        (lambda: TrainingJob("job", lambda: None), "cannot be called"),
        (lambda: TrainingJob("job", partial(train, lock=threading.Lock())), "make locks"),
        (lambda: TrainingJob("job", Script(__file__), sync=LocalSGD()), "its own syncing"),
        (
            lambda: TrainingJob(
                "job", Script(__file__), replicas=None, faults=Faults(1, kinds=["lighthouse"])
            ),
            "Leave it",
        ),
        (lambda: TrainingJob("job", Script(__file__), standby=True), "2 or more replicas"),
        (lambda: job(standby=True, master_port=29500), "Leave out master_port"),
        (lambda: job(compile_cache=True), "all hosts mount"),
        (lambda: Titan("llama3_8b"), "config_registry:llama3_8b"),
        (lambda: Titan("my_configs:llama", files="data.txt"), "Use a list"),
        (lambda: Script("train", kind="modul"), "'module'"),
        (lambda: DiLoCo(every=0), "1 or more"),
        (lambda: Checkpoints("s3://bucket/x"), "all hosts mount"),
        (lambda: Faults(5, kinds=["segv"]), "'segfault'"),
        (lambda: Timeouts(collective=60), "survivors wait there while a joiner heals. Raise collective"),
        (lambda: Timeouts(hang=100, heal=10, collective=60), "longer than hang"),
        (lambda: Timeouts(quorum=60), "Raise quorum"),
    ],
)
def test_is_refused(make, cure):
    with pytest.raises(SpecError, match=cure):
        make()


@pytest.mark.parametrize("given", [{}, {"hang": 2}, {"hang": 90_000}, {"heal": 5}, {"collective": 100_000}])
def test_derived_timeouts_are_in_an_order_that_works(given):
    timeouts = Timeouts(**given)
    assert max(timeouts.heal, timeouts.hang or 0) < timeouts.for_collective < timeouts.for_quorum


@pytest.mark.parametrize(("ours", "given", "theirs"), [("", "", "1"), ("4", "", "4"), ("4", "2", "2")])
def test_ranks_that_share_a_host_are_told_how_many_threads_to_use(monkeypatch, ours, given, theirs):
    monkeypatch.setenv("OMP_NUM_THREADS", ours)
    spec = job(procs_per_host=2, env={"OMP_NUM_THREADS": given} if given else {})
    assert spec.program.env["OMP_NUM_THREADS"] == theirs
