"""The last holder saves before it is ended, and status 0 means that all was done. These are real processes.

tests/simulation tries the same rules at every moment. Here the shells must do what the machines decide.
"""

import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import pytest

from otptorch.journal import causes
from otptorch.training import Checkpoints, DiLoCo, EveryStep, Timeouts, TrainingJob
from tests.support import controllers, marked_processes, wait_for
from tests.training import probes

STEPS = 12


def deterministic(*, trouble=lambda replica, place: None, set_up=lambda: None):
    """A loop that ends with the same model on any number of replicas, whatever it resumes from.

    It has momentum, a schedule and batch norm. `trouble` is called at the places named in it.
    """

    def train(replica):
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        set_up()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.Linear(6, 1))
        if replica.size > 1:
            dist.init_process_group("gloo")
            fully_shard(model, mesh=dist.init_device_mesh("cpu", (replica.size,)))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        replica.manage(model, optimizer, scheduler=scheduler)
        for step in replica.steps(STEPS):
            batch = torch.randn(8, 4, generator=torch.Generator().manual_seed(10 * step + replica.rank))
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            trouble(replica, "forward")
            loss.backward()
            replica.step(loss)
            trouble(replica, "update")
            scheduler.step()
        trouble(replica, "epilogue")
        state = probes.digest([model.state_dict(), optimizer.state_dict()])
        probes.note("ended", replica=replica.index, rank=replica.rank, state=state)

    return train


def once(name):
    """True the first time that any process asks."""
    try:
        Path(name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def final_states(folder):
    return {(entry["rank"], entry["state"]) for entry in probes.notes(folder, "ended")}


@pytest.mark.long
def test_a_lone_replica_of_three_ranks_that_hangs_is_saved_first_and_ends_as_if_it_had_not(otptorch):
    # Each rank's batch norm has statistics of its own, which the forward pass of the hung step has changed.
    hangs = {("forward", 4): 1, ("update", 8): 2}

    def trouble(replica, place):
        is_due = hangs.get((place, replica.steps_done)) == replica.rank
        if is_due and Path("hang").exists() and once(place):
            time.sleep(3600)

    options = {"procs_per_host": 3, "timeouts": Timeouts(hang=4), "snapshots": False}
    job = TrainingJob("job", deterministic(trouble=trouble), **options)
    otptorch(job).wait()
    (otptorch.folder / "hang").touch()
    run = otptorch(job)
    run.wait()
    assert [(event.culprit.rank, type(event.cause)) for event in run.events("incident")] == [
        (1, causes.Hung),
        (2, causes.Hung),
    ]
    assert [(event.step, event.steps_discarded) for event in run.events("checkpoint_restored")] == [
        (4, 0),
        (8, 0),
    ]
    assert len(probes.notes(run.folder, "ended")) == 6 and len(final_states(run.folder)) == 3
    assert not (run.run_dir / "rescue").exists()


@pytest.mark.thorough
@pytest.mark.parametrize(("replicas", "sync"), [(2, EveryStep()), (1, DiLoCo(4))], ids=str)
def test_ranks_whose_controller_is_killed_save_and_the_job_resumes_from_that(otptorch, replicas, sync):
    def trouble(replica, place):
        if (place, replica.steps_done) == ("forward", 6) and once(f"stuck {replica.index}"):
            time.sleep(3600)

    train = deterministic(trouble=trouble)
    run = otptorch(TrainingJob("job", train, replicas=replicas, sync=sync))
    wait_for(lambda: len(list(run.folder.glob("stuck *"))) == replicas)
    run.process.kill()
    wait_for(lambda: not marked_processes())
    rescue = run.run_dir / "rescue"
    assert [path.name for path in rescue.glob("[!.]*")] == ["step-00000006"]

    otptorch(TrainingJob("job", train, replicas=replicas, sync=sync, checkpoints=Checkpoints(rescue))).wait()
    assert [event.step for event in run.events("checkpoint_restored")] == [6]
    otptorch(TrainingJob("job", train, replicas=replicas, sync=sync)).wait()  # It must not resume unasked.
    assert len(run.events("checkpoint_restored")) == 1 and (rescue / f"step-{STEPS:08}").exists()
    assert len(probes.notes(run.folder, "ended")) == 2 * replicas and len(final_states(run.folder)) == 1


@pytest.mark.long
def test_a_job_that_gives_up_below_min_replicas_saves_and_says_how_to_resume(otptorch):
    def trouble(replica, place):
        if (replica.index, place, replica.steps_done) == (1, "forward", 5):
            raise ValueError("a bad shard")

    options = {"replicas": 2, "min_replicas": 2, "max_restarts": 0}
    run = otptorch(TrainingJob("job", deterministic(trouble=trouble), **options))
    console = run.wait(1)
    assert [event.step for event in run.events("state_rescued")] == [5] and not run.events("stop_overdue")
    assert f"checkpoints=Checkpoints('{run.run_dir / 'rescue'}')" in console


def hide_the_run_folder():
    """Make this rank's host one that lacks the run folder: it finds no journal, and may touch no rescue."""
    from otptorch.training.state.checkpoint import disks

    disks.EVENTS_FILE = "not mounted"
    disks._PART_BYTES = 4096  # So that a small model's files have many parts.

    def refuse(event, args):
        if event.startswith(("open", "os.", "shutil.")) and any("/run/rescue" in str(each) for each in args):
            raise PermissionError(f"{event} on a folder that this host does not mount")

    sys.addaudithook(refuse)


@pytest.mark.thorough
def test_hosts_that_do_not_mount_the_run_folder_save_and_resume_through_the_controller(otptorch):
    def trouble(replica, place):
        if (place, replica.steps_done) == ("forward", 5) and Path("fail").exists():
            raise ValueError("a bug")
        if (place, replica.attempt) == ("epilogue", 1) and not Path("fail").exists():
            os.kill(os.getpid(), signal.SIGKILL)

    # The finished state is saved and read back, for the code after the loop.
    train = deterministic(trouble=trouble, set_up=hide_the_run_folder)
    run = otptorch(TrainingJob("job", train, procs_per_host=2))
    run.wait()
    assert [event.step for event in run.events("checkpoint_restored")] == [STEPS]
    assert not (run.run_dir / "rescue").exists()

    # The job gives up, with its state only in snapshots. A later run ends as the first did.
    (run.folder / "fail").touch()
    otptorch(TrainingJob("job", train, procs_per_host=2)).wait(1)
    (rescued,) = run.events("state_rescued")
    assert 3 <= rescued.step <= 5 and not run.events("checkpoint_failed")
    otptorch(
        TrainingJob("job", deterministic(), procs_per_host=2, checkpoints=Checkpoints(rescued.folder))
    ).wait()
    assert run.events("checkpoint_restored")[-1].step == rescued.step
    assert len(probes.notes(run.folder, "ended")) == 4 and len(final_states(run.folder)) == 2


@pytest.mark.long
def test_replica_0_runs_the_code_after_the_loop_again_if_it_is_killed_there(otptorch):
    def trouble(replica, place):
        if (place, replica.index, replica.attempt) == ("epilogue", 0, 1):
            os.kill(os.getpid(), signal.SIGKILL)

    run = otptorch(TrainingJob("job", deterministic(trouble=trouble), replicas=2))
    run.wait()
    assert [type(event.cause) for event in run.events("incident")] == [causes.Signalled]
    assert sorted(entry["replica"] for entry in probes.notes(run.folder, "ended")) == [0, 1]
    assert len(final_states(run.folder)) == 1 and len(run.events("step_committed")) == 2 * STEPS


@pytest.mark.thorough
def test_a_folder_has_one_live_job_and_a_drain_that_cannot_save_fails(otptorch, tmp_path_factory):
    def trouble(replica, place):
        if place == "update":
            wait_for(Path("stopping").exists)

    saves = otptorch.folder / "saves"
    job = TrainingJob("job", deterministic(trouble=trouble), replicas=2, checkpoints=Checkpoints(saves))
    run = otptorch(job)
    run.wait_for("step_committed")
    with controllers(tmp_path_factory.mktemp("second")) as second:
        assert "another running job saves to" in second(job).wait(1)

    shutil.rmtree(saves)
    saves.touch()
    run.process.terminate()
    run.wait_for("drain_started")
    (run.folder / "stopping").touch()
    assert "was not saved" in run.wait(1)
    assert [event.replica for event in run.events("checkpoint_failed")] == [0, 1]
    assert [event.status for event in (*run.events("job_finished"), *run.events("run_finished"))] == [
        "gave_up"
    ] * 2


@pytest.mark.long
def test_a_program_that_exits_in_its_loop_saves_first(otptorch):
    def trouble(replica, place):
        if (place, replica.steps_done) == ("forward", 5):
            raise SystemExit

    run = otptorch(TrainingJob("job", deterministic(trouble=trouble), replicas=2))
    run.wait()
    assert [event.step for event in run.events("state_rescued")] == [5]


@pytest.mark.thorough
def test_steps_need_no_lighthouse_and_a_frozen_one_is_replaced_for_the_next_quorum(otptorch):
    def trouble(replica, place):
        if (place, replica.steps_done) == ("forward", 2):
            wait_for(Path("frozen").exists)
        if (place, replica.steps_done, replica.index) == ("forward", 8, 1) and once("died"):
            os.kill(os.getpid(), signal.SIGKILL)

    # Survivors need no Lighthouse either, so the job must be made to wait for the replacement.
    run = otptorch(TrainingJob("job", deterministic(trouble=trouble), replicas=2, min_replicas=2))
    run.wait_for("step_committed")
    os.kill(run.wait_for("child_started", path="job/lighthouse").pid, signal.SIGSTOP)
    (run.folder / "frozen").touch()
    run.wait()
    killed, frozen = run.events("incident")
    assert (killed.culprit.replica, frozen.culprit.path) == (1, "job/lighthouse")
    assert run.events("job_finished")[0].step == STEPS and len(final_states(run.folder)) == 1


@pytest.mark.long
def test_stale_numbers_from_an_aborted_collective_are_never_committed(otptorch):
    def set_up():
        from tests.training import stand_in_nccl

        stand_in_nccl.install()

    def trouble(replica, place):
        from tests.training import stand_in_nccl

        # The header comes first and the confirmation last. Only the gradients have over 40 numbers.
        least = {3: 1, 6: 40}.get(replica.steps_done) if place == "forward" else None
        if least and replica.index == 0 and Path("stale").exists():
            stand_in_nccl.StandInNCCL.latest.leave_stale_data(least_elements=least)

    job = TrainingJob("job", deterministic(trouble=trouble, set_up=set_up), replicas=2)
    otptorch(job).wait()
    (otptorch.folder / "stale").touch()
    run = otptorch(job)
    run.wait()
    assert len(run.events("sync_failed")) == 2 and run.events("incident") == []
    assert len(probes.notes(run.folder, "ended")) == 4 and len(final_states(run.folder)) == 1


@pytest.mark.thorough
def test_a_state_that_cannot_be_pickled_still_reaches_the_code_after_the_loop(otptorch):
    def train(replica):
        import torch

        model = torch.nn.Linear(2, 1)
        counts = SimpleNamespace(state_dict=lambda: defaultdict(lambda: 0), load_state_dict=print)
        replica.manage(model, torch.optim.SGD(model.parameters()), counts=counts)
        for _ in replica.steps(3):
            model(torch.ones(2)).backward()
            replica.step()
        Path("exported").touch()

    run = otptorch(TrainingJob("job", train))
    run.wait()
    assert (run.folder / "exported").exists() and run.events("incident") == []
