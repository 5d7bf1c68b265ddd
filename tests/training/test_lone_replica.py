"""A lone replica resumes from its agents' memory. These are real processes; tests/simulation has the rest."""

import os
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from otptorch.journal import causes
from otptorch.training import Checkpoints, DiLoCo, EveryStep, Faults, LocalSGD, Timeouts, TrainingJob
from otptorch.tree.exits import SpecError
from tests.cluster.standin import StandIn
from tests.support import THEN_WAIT, wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job
from tests.training.test_state_is_kept import final_states, once
from tests.training.test_takeover import kill, last_step, train_on, without_a_controller

STEPS = 24
EXACT = EveryStep(exact=True)


def training(troubles=None, **extra):
    """Dropout, batch norm, Adam, a schedule, and a moving average that the loop updates at both of its ends.

    `troubles` maps a step and a rank to what happens there, once, while the file `trouble` exists.
    """

    def train(replica):
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(0)
        layers = [
            torch.nn.Linear(4, 7),
            torch.nn.BatchNorm1d(7),
            torch.nn.Dropout(0.2),
            torch.nn.Linear(7, 1),
        ]
        model, average = torch.nn.Sequential(*layers), torch.nn.Embedding(1, 1).requires_grad_(False)
        model.to(replica.device)
        if replica.size > 1:
            dist.init_process_group("gloo")
            fully_shard(model, mesh=dist.init_device_mesh(replica.device.type, (replica.size,)))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        replica.manage(model, optimizer, scheduler=scheduler, average=average, **extra)
        loader = replica.loader(torch.utils.data.TensorDataset(torch.randn(100, 4)), 4)
        for step in replica.steps(STEPS):
            average.weight.mul_(0.9)
            optimizer.zero_grad()
            for (batch,) in replica.microbatches(loader, per_step=2):
                model(batch.to(replica.device)).square().mean().backward()
            replica.step()
            trouble = (troubles or {}).get((step + 1, replica.rank))
            if trouble and Path("trouble").exists() and once(f"step {step}"):
                trouble()
            scheduler.step()
            average.weight.add_(step)
        state = probes.digest([model.state_dict(), optimizer.state_dict(), average.weight])
        probes.note("ended", rank=replica.rank, state=state)

    return train


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def hang():
    time.sleep(3600)


def die_in_the_next_snapshot():
    from otptorch.training.rank import sabotage

    sabotage.ACTIONS["mid-snapshot"]()


def wait_for_the_test():
    Path("waiting").touch()
    hang()


def run_clean_and_troubled(otptorch, job):
    otptorch(job).wait()
    (otptorch.folder / "trouble").touch()
    return otptorch(job)


def assert_nothing_changed(run, *, resumes, ranks):
    lost = [event.steps_discarded for event in run.events("snapshot_restored")]
    assert len(lost) == resumes and max(lost) <= 2
    assert run.events("checkpoint_restored") == run.events("snapshots_paused") == []
    assert len(probes.notes(run.folder, "ended")) == 2 * ranks and len(final_states(run.folder)) == ranks


@pytest.mark.long
def test_fsdp_on_two_hosts_ends_bit_equal_through_crashes_a_hang_and_a_lost_host(otptorch):
    troubles = {(1, 0): die, (6, 1): die_in_the_next_snapshot, (13, 0): hang, (19, 1): wait_for_the_test}
    options = {"sync": EXACT, "hosts_per_replica": 2, "timeouts": Timeouts(hang=4)}
    run = run_clean_and_troubled(otptorch, TrainingJob("job", training(troubles), **options))
    wait_for((run.folder / "waiting").exists)
    run.inject("agent", rank=1)
    run.wait()
    kinds = [causes.Signalled, causes.Signalled, causes.Hung, causes.LostHost]
    assert [type(event.cause) for event in run.events("incident")] == kinds
    assert_nothing_changed(run, resumes=4, ranks=2)
    assert run.events("snapshots_started")[-1].has_second_host
    assert "from the snapshot of step" in run.command("why").stdout


@pytest.mark.thorough
@pytest.mark.parametrize("sync", [LocalSGD(5), DiLoCo(5)], ids=str)
def test_a_resume_in_the_middle_of_a_round_changes_nothing_even_on_new_hosts(otptorch, sync):
    job = TrainingJob("job", training({(8, 0): die, (15, 0): die}), sync=sync, max_restarts=0)
    run = run_clean_and_troubled(otptorch, job)
    run.wait()
    assert_nothing_changed(run, resumes=2, ranks=1)
    assert len(run.events("allocation_granted")) == 1 + 3


def memory_of_snapshots(agent):
    """The bytes of the blocks that an agent has open."""
    files = [
        each for each in Path(f"/proc/{agent}/fd").iterdir() if "otptorch-snapshot" in os.path.realpath(each)
    ]
    return sum(each.stat().st_blocks * 512 for each in files)


@pytest.mark.thorough
def test_a_replica_keeps_snapshots_only_while_it_is_alone_and_why_tells_of_a_resume(otptorch):
    run = otptorch(loop_job({"ballast": 1_000_000}, replicas=2))
    run.wait_for("step_committed", replica=1)
    assert "trains alone" in run.command("inject", "mid-snapshot", "--replica", 0).stderr
    assert run.command("scale", 1).returncode == 0
    run.wait_for("snapshots_started")
    agent = run.wait_for("allocation_granted", replica=0).agents[0]
    assert 8_000_000 < memory_of_snapshots(agent) < 9_000_000

    run.inject("mid-snapshot")
    restored = run.wait_for("snapshot_restored")
    run.wait_for("step_committed", after=restored)
    assert run.command("scale", 2).returncode == 0
    run.wait_for("step_committed", replica=1, after=restored)
    wait_for(lambda: not memory_of_snapshots(agent))
    assert f"resumed from the snapshot of step {restored.step} in memory" in finish(run)
    story = run.command("why").stdout
    assert "[injected: mid-snapshot]" in story and f"from the snapshot of step {restored.step}" in story


@pytest.mark.thorough
def test_a_survivor_keeps_its_second_copy_on_the_hosts_of_a_replica_that_is_away(otptorch):
    def before(replica):
        if replica.index == 1:
            wait_for(Path("come").exists)

    run = otptorch(loop_job({"before": before}, replicas=2))
    run.wait_for("snapshots_started", has_second_host=True)
    run.inject("agent")
    (run.folder / "come").touch()
    assert run.wait_for("snapshot_restored").steps_discarded <= 2
    finish(run)


@pytest.mark.thorough
def test_on_a_cluster_the_controllers_machine_is_the_second_host_of_a_small_state(otptorch):
    run = otptorch(loop_job(replicas=1, on=StandIn()))
    run.wait_for("snapshots_started", has_second_host=True)
    run.wait_for("step_committed", step=10)
    run.inject("agent")
    assert run.wait_for("snapshot_restored").step > 0
    finish(run)


@pytest.mark.thorough
def test_snapshots_go_on_without_a_controller_and_the_next_one_finds_them(otptorch):
    job = loop_job({"per_step": 2}, replicas=1, hosts_per_replica=2, sync=EXACT)
    run = otptorch(job, "--detach", prefix=THEN_WAIT)
    run.wait_for("snapshots_started", has_second_host=True)
    pid, reached = run.pid(0, rank=1), []

    def train_and_die():
        train_on(run, 10)
        reached.append(last_step(run) - 1)
        kill(pid)

    without_a_controller(run, train_and_die)
    first = run.wait_for("snapshot_restored")
    assert first.step >= reached[0] - 2
    run.wait_for("snapshots_started", has_second_host=True, after=first)

    without_a_controller(run, lambda: train_on(run))
    train_on(run)
    run.inject("agent", rank=1)
    second = run.wait_for("snapshot_restored", after=first)
    assert second.step > first.step + 5
    run.wait_for("step_committed", after=second)
    run.command("stop")
    run.wait()
    assert not run.events("checkpoint_restored")
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


@pytest.mark.thorough
def test_a_job_that_gets_no_further_saves_its_snapshot_before_it_gives_up(otptorch):
    def train(replica):
        import torch

        model = torch.nn.Linear(2, 1)
        replica.manage(model, torch.optim.SGD(model.parameters()))
        for step in replica.steps(10):
            assert step < 6
            model(torch.ones(2)).backward()
            replica.step()

    run = otptorch(TrainingJob("job", train, max_reallocations=0))
    run.wait(1)
    assert [event.step for event in run.events("state_rescued")] in ([5], [6])


@pytest.mark.thorough
def test_a_replica_that_can_take_no_snapshots_says_so_and_resumes_from_a_checkpoint(otptorch):
    def refuse_the_first(calls=[]):  # noqa: B006
        calls.append(None)
        return {"lock": threading.Lock()} if len(calls) == 1 else {}

    def train(replica):
        awkward = SimpleNamespace(state_dict=refuse_the_first, load_state_dict=lambda _: None)
        training({(15, 0): die}, awkward=awkward)(replica)

    (otptorch.folder / "trouble").touch()
    run = otptorch(TrainingJob("job", train, checkpoints=Checkpoints(otptorch.folder / "saves", every=2)))
    assert "could keep no snapshots in memory" in run.wait()
    assert "cannot pickle" in run.events("snapshots_paused")[0].reason
    assert run.events("checkpoint_restored") and not run.events("snapshot_restored")
    assert "could keep no snapshots" in run.command("why").stdout


@pytest.mark.parametrize("options", [{"replicas": 2}, {"snapshots": False}], ids=str)
def test_a_fault_in_a_snapshot_is_refused_where_none_is_taken(options):
    with pytest.raises(SpecError, match="one replica that takes snapshots"):
        TrainingJob("job", training(), faults=Faults(1, kinds=["mid-snapshot"]), **options)
