"""What happens when restarting in place is not enough."""

import os
import signal
import time
from pathlib import Path

import pytest

from otptorch.journal import causes
from otptorch.training import Checkpoints, EveryStep, LocalSGD, TrainingJob
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long


@pytest.mark.thorough
def test_a_replica_that_keeps_failing_gets_new_allocations_until_the_job_gives_up_with_the_first_cause(
    otptorch,
):
    def before(replica):
        if replica.index == 1:
            raise RuntimeError(f"bad hardware, attempt {replica.attempt}")

    run = otptorch(loop_job({"before": before}, replicas=2, max_restarts=1, max_reallocations=2))
    console = run.wait(1)
    assert [len(run.events("allocation_granted", replica=replica)) for replica in (0, 1)] == [1, 3]
    assert len(run.events("allocation_released")) == 4 and len(run.events("incident")) == 6
    assert [event.path for event in run.events("supervisor_gave_up")] == ["job/replica-1"] * 3 + ["job"]
    assert run.events("job_finished")[0].status == "gave_up"
    story = console.partition("The first failure")[2]
    assert story.index("RuntimeError: bad hardware, attempt 1") < story.index("bad hardware, attempt 6")


@pytest.mark.thorough
def test_preemptions_spend_no_budget_and_a_bug_ends_the_job_without_working_through_allocations(otptorch):
    def before(replica):
        if Path("bug").exists():
            raise ValueError("a bug in the config")

    job = loop_job({"before": before}, replicas=2, max_restarts=0, max_reallocations=50)
    run = otptorch(job)
    for number in range(1, 6):
        run.wait_for("step_committed", replica=1, attempt=number)
        if number == 5:
            assert run.events("incident") == []
            (run.folder / "bug").touch()
        os.kill(run.events("allocation_granted", replica=1)[-1].agents[0], signal.SIGTERM)
    console = run.wait(1)
    assert [event.restarts for event in run.events("restart_decided", path="job")] == [0] * 5 + [1]
    assert len(run.events("allocation_granted", replica=1)) == 7
    assert "is a bug" in console and console.rstrip().endswith("ValueError: a bug in the config")


@pytest.mark.thorough
def test_crashing_at_the_same_step_too_slowly_for_the_intensity_still_escalates(otptorch):
    def after_step(replica):  # In the middle of a step, its samples would get the blame.
        if replica.steps_done == 7:
            time.sleep(0.05)
            os._exit(9)

    checkpoints = Checkpoints(otptorch.folder / "ckpt", every=1)
    options = {"replicas": 1, "max_restarts": 2, "within": 0.01, "max_reallocations": 0}
    console = otptorch(loop_job({"has_enough": after_step}, checkpoints=checkpoints, **options)).wait(1)
    assert "replica-0 gave up: 3 attempts in a row got no further than step 7" in console


@pytest.mark.thorough
def test_a_replica_that_fails_every_commit_is_named_and_restarted(otptorch):
    def before(replica):
        from otptorch.training.loop.averaging.means import Means

        def refuse(_):
            if replica.steps_done >= 5:
                raise OSError("a flaky link")

        if (replica.index, replica.attempt) == (2, 1):
            probes.after(Means, "sum", refuse)

    run = otptorch(loop_job({"before": before}))
    incident = run.wait_for("incident")
    run.wait_for("step_committed", replica=2, attempt=2)
    finish(run)
    assert incident.culprit.replica == 2 and isinstance(incident.cause, causes.NoProgress)
    assert "a flaky link" in incident.cause.message and len(run.events("incident")) == 1
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


@pytest.mark.parametrize("sync", [EveryStep(), LocalSGD(4)], ids=repr)
@pytest.mark.sampled
def test_what_is_not_finite_is_not_committed_and_escalates_if_it_persists(otptorch, sync):
    def during(replica):
        is_bad = (replica.index, replica.attempt) == (1, 1) and (
            replica.steps_done == 3 or replica.steps_done >= 10
        )
        return float("nan") if is_bad else None

    run = otptorch(loop_job({"during": during}, replicas=2, sync=sync))
    heal = run.wait_for("heal_finished")
    run.wait_for("step_committed", replica=1, after=heal, where=lambda event: event.loss is not None)
    finish(run)
    assert [(event.replica, event.step) for event in run.events("step_skipped")] == [
        (1, n) for n in (4, 11, 12, 13, 14, 15)
    ]
    assert [(event.culprit.replica, event.cause.type) for event in run.events("incident")] == [
        (1, "NonFinite")
    ]
    assert all(0 < event.loss < 10 for event in run.events("step_committed", replica=0))
    probes.assert_synced_is_bit_equal(run.folder, inner=False)


def test_a_failure_after_the_loop_fails_the_job(otptorch):
    def train(replica):
        import torch

        model = torch.nn.Linear(2, 1)
        replica.manage(model, torch.optim.SGD(model.parameters()))
        for _ in replica.steps(3):
            model(torch.ones(2)).backward()
            replica.step()
        if replica.index == 0:
            raise OSError("could not upload the model")

    run = otptorch(TrainingJob("job", train, replicas=2))
    assert "the code after the training loop failed" in run.wait(1) and len(run.events("incident")) == 1


@pytest.mark.thorough
def test_late_unfreezing_and_a_bad_batch_leave_the_replicas_equal_and_finite(otptorch):
    def train(replica):
        import torch

        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
        model[0].requires_grad_(False)
        outside = torch.nn.Parameter(torch.ones(1))
        with pytest.raises(ValueError, match="ModuleDict"):
            replica.manage(model, torch.optim.SGD([*model.parameters(), outside]))
        replica.manage(model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1))
        for step in replica.steps(8):
            model[0].requires_grad_(step >= 4)
            batch = torch.randn(8, 4) * (float("nan") if (replica.index, step) == (0, 2) else 1)
            optimizer.zero_grad()
            (loss := (model(batch) - batch).square().mean()).backward()
            replica.step(loss)
        assert all(tensor.isfinite().all() for tensor in model.state_dict().values())
        probes.note("ended", state=probes.digest(model.state_dict()))

    run = otptorch(TrainingJob("job", train, replicas=2, sync=LocalSGD(4)))
    run.wait()
    first, second = probes.notes(run.folder, "ended")
    assert first["state"] == second["state"] and [event.step for event in run.events("step_skipped")] == [3]
