"""Samples that kill their trainer, and sources that cannot give each sample once."""

import os
import signal
from dataclasses import replace

import pytest
from torch.utils.data import DataLoader

from otptorch.journal import causes
from otptorch.training import DiLoCo, EveryStep
from otptorch.training.state.checkpoint.folder import complete
from tests.training.data.loops import SAMPLES, Data, Loop, job, result

pytestmark = pytest.mark.long


def poisoned(*samples):
    def during(replica, ids):
        if set(samples) & set(ids):
            raise ValueError("cannot decode")

    return during


def test_a_sample_that_kills_is_named_and_costs_neither_the_state_nor_an_allocation(otptorch):
    run = otptorch(
        job("job", Loop(during=poisoned(37), wrap="ddp", per_step=3), replicas=2, procs_per_host=2)
    )
    assert "killed their trainer 3 times" in run.wait(1)
    (bad,) = run.events("bad_samples")
    assert 37 in bad.samples and len(bad.samples) == 4 and not bad.skipped and bad.step > 1
    assert f"samples {', '.join(map(str, bad.samples))} raised ValueError" in run.command("why").stdout
    assert max(complete(run.run_dir / "rescue")) == bad.step - 1 == run.events("job_finished")[0].step
    assert len(run.events("incident")) == 3 and len(run.events("allocation_granted")) == 2


class KillsItsWorker(Data):
    def __getitem__(self, index):
        if index == 37:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("loop", "sync", "bad"),
    [
        (Loop(during=poisoned(37, 99, 200)), EveryStep(), {37, 99, 200}),
        pytest.param(
            Loop(source=lambda replica, _: replica.loader(KillsItsWorker(True), 4, num_workers=1)),
            EveryStep(),
            {37},
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            Loop(during=poisoned(37), steps=None, per_step=None), DiLoCo(5), {37}, marks=pytest.mark.thorough
        ),
    ],
    ids=["several", "in a worker that reads ahead", "in rounds"],
)
def test_skipping_leaves_out_the_bad_batches_alone(otptorch, loop, sync, bad):
    run = otptorch(job("job", loop, replicas=2, sync=sync, bad_samples="skip", max_restarts=2))
    run.wait()
    skipped = [set(event.samples) for event in run.events("bad_samples", skipped=True)]
    assert all(each & bad for each in skipped) and bad <= set().union(*skipped)
    marks = result(run.folder, "job")["marks"]
    assert {index for index in range(SAMPLES) if marks[index] == 0} == set().union(*skipped)
    assert len(run.events("allocation_granted")) == 2


@pytest.mark.parametrize(
    ("loop", "sync", "cure"),
    [
        (Loop(source=lambda _, data: DataLoader(data, 4, shuffle=True)), EveryStep(), "the same batches"),
        pytest.param(
            Loop(source=lambda replica, data: replica.loader(data, 4 + replica.index)),
            EveryStep(),
            "the same dataset, batch size and per_step",
            marks=pytest.mark.thorough,
        ),
        pytest.param(Loop(), EveryStep(exact=True), "needs a loop over", marks=pytest.mark.thorough),
    ],
    ids=["not sharded", "other batch sizes", "exact without microbatches"],
)
def test_data_that_would_be_lost_or_repeated_is_refused_at_once(otptorch, loop, sync, cure):
    run = otptorch(job("job", replace(loop, per_step=None), replicas=2, sync=sync))
    assert cure in run.wait(1)
    assert all(isinstance(event.cause, causes.BadData) for event in run.events("incident"))
    assert not run.events("restart_decided") and len(run.events("allocation_granted")) == 2
