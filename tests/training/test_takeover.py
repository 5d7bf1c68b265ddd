"""A detached training job goes on through the death of its controller, and no trainer restarts."""

import os
import signal
from pathlib import Path

import pytest

from otptorch.controller.guardian import StopWanted
from otptorch.journal.causes import Hung, Raised
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.training import Checkpoints, DiLoCo, EveryStep, Script, Timeouts, TrainingJob
from tests.cli.test_launch_replicas import SCRIPT, commits
from tests.runtime.cuts import cut_before, with_cuts
from tests.runtime.test_takeover import guardian_of, lose_both, same_command
from tests.support import THEN_WAIT, is_gone, marked_processes, wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long


def without_a_controller(run, meanwhile):
    """Kills the controller, and lets its guardian go on once `meanwhile` has returned. Gives the takeover."""
    last, guardian, controller = run.events()[-1], guardian_of(run), run.controller_pid
    os.kill(guardian, signal.SIGSTOP)
    os.kill(controller, signal.SIGKILL)
    wait_for(lambda: is_gone(controller))
    meanwhile()
    os.kill(guardian, signal.SIGCONT)
    return run.wait_for("controller_replaced", after=last)


def last_step(run):
    """As the ranks themselves have noted it."""
    return max(note["step"] for note in probes.notes(run.folder, "read"))


def train_on(run, steps=5):
    before = last_step(run)
    wait_for(lambda: last_step(run) > before + steps)


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: is_gone(pid))


def test_steps_go_on_without_a_controller_and_the_next_heals_what_died_meanwhile(otptorch):
    job = loop_job({"per_step": 3}, replicas=3, sync=EveryStep(exact=True))
    run = otptorch(job, "--detach", prefix=THEN_WAIT)
    run.wait_for("step_committed", after=run.wait_for("quorum_changed", participants=[0, 1, 2]))
    pids = [run.pid(replica) for replica in range(3)]

    first = without_a_controller(run, lambda: train_on(run))
    step = last_step(run)
    run.wait_for("step_committed", step=step + 3)
    # Nobody has noticed: the same quorum stands, and the journal has each step once.
    # What a rank said in the last second before the death may come again, as the start of its loop may here.
    later = {event.event for event in run.events() if event.seq > first.seq}
    assert later - {"loop_started"} == {"step_committed", "numbers_logged"}
    steps = [event.step for event in run.events("step_committed", replica=0)]
    assert steps == list(range(1, len(steps) + 1))
    assert [event.step for event in run.events("numbers_logged")][:step] == list(range(1, step + 1))

    second = without_a_controller(run, lambda: kill(pids[1]))
    heal = run.wait_for("heal_finished", replica=1, after=second)
    run.wait_for("step_committed", replica=1, after=heal)
    finish(run)
    assert [event.culprit.pid for event in run.events("incident")] == [pids[1]]
    assert [run.pid(0), run.pid(2)] == [pids[0], pids[2]] and not run.events("checkpoint_restored")
    probes.assert_synced_is_bit_equal(run.folder, inner=True)
    assert "When the controller was replaced" in run.command("why").stdout


@pytest.mark.thorough
def test_a_scaled_job_with_standbys_and_several_ranks_is_taken_over_and_so_is_its_stop(otptorch):
    saves = Checkpoints(otptorch.folder / "saves", every=10**6)
    job = loop_job(replicas=1, procs_per_host=2, sync=DiLoCo(5), standby=True, checkpoints=saves)
    run = otptorch(job, "--detach", prefix=THEN_WAIT)
    run.wait_for("standby_ready")
    assert run.command("scale", 2).returncode == 0
    run.wait_for("step_committed", replica=1)
    assert run.command("scale", 3).returncode == 0
    run.wait_for("child_started", path="job/replica-2")
    assert run.command("scale", 2).returncode == 0
    run.wait_for("child_exited", path="job/replica-2")
    run.inject("kill", replica=0)
    run.wait_for("step_committed", replica=0, attempt=2)
    paths = [f"job/replica-{replica}/trainers/{rank}" for replica in (0, 1) for rank in (0, 1)]
    pids = [run.events("child_started", path=path)[-1].pid for path in paths]

    takeover = without_a_controller(run, lambda: train_on(run, 10))
    run.wait_for("standby_ready", after=takeover)
    assert not any(map(is_gone, pids))
    assert run.command("scale", 3).returncode == 0
    run.wait_for("step_committed", replica=2, after=takeover)
    second = without_a_controller(run, lambda: Ledger(run.run_dir).write(StopWanted()))
    run.wait()
    assert len(run.events("incident")) == 1
    (end,) = run.events("job_finished")
    assert end.status == "stopped" and run.wait_for("checkpoint_saved", after=second).step == end.step
    probes.assert_synced_is_bit_equal(run.folder, inner=False)


@pytest.mark.thorough
def test_a_job_whose_agents_gave_up_resumes_from_their_save(otptorch):
    flags = ["--detach", "--controller-timeout", "8", "--orphan-timeout", "9"]
    run = otptorch(loop_job(replicas=2), *flags)
    run.wait()
    wait_for(lambda: run.events("step_committed", replica=1))
    lose_both(run)
    wait_for(lambda: not marked_processes())
    step = last_step(run)
    assert same_command(run, *flags).returncode == 0
    (restored,) = wait_for(lambda: run.events("checkpoint_restored"))
    assert restored.step >= step - 1
    (run.folder / "enough").touch()
    assert run.command("wait").returncode == 0 and not run.events("incident")


def wait_before_the_end(replica):
    if replica.steps_done == 5:
        Path("near the end").touch()
        wait_for(Path("go on").exists)


@pytest.mark.thorough
def test_a_job_that_reaches_its_end_without_a_controller_finishes_under_the_next(otptorch):
    job = loop_job({"steps": 8, "during": wait_before_the_end}, replicas=2)
    run = otptorch(job, "--detach", prefix=THEN_WAIT)
    run.wait_for("step_committed", step=5)

    def reach_the_end():
        (run.folder / "go on").touch()
        wait_for(lambda: last_step(run) == 8)

    without_a_controller(run, reach_the_end)
    run.wait()
    assert [(event.status, event.step) for event in run.events("job_finished")] == [("finished", 8)]
    assert len(probes.notes(run.folder, "ended")) == 2 and not run.events("incident")


@pytest.mark.thorough
def test_an_unchanged_torchft_script_trains_on_without_a_controller(otptorch):
    run = otptorch("launch", "--detach", "--replicas", 2, SCRIPT, "ddp", prefix=THEN_WAIT)
    run.wait_for("step_committed", after=run.wait_for("quorum_changed", participants=[0, 1]))
    pids = [run.pid(0), run.pid(1)]

    def commit_some():
        before = len(commits(run))
        wait_for(lambda: len(commits(run)) > before + 10)

    without_a_controller(run, commit_some)
    commit_some()
    second = without_a_controller(run, lambda: kill(pids[1]))
    run.wait_for("step_committed", replica=1, attempt=2, after=second)
    assert run.command("stop").returncode == 0
    run.wait()
    assert [event.culprit.pid for event in run.events("incident")] == [pids[1]] and run.pid(0) == pids[0]


@pytest.mark.thorough
def test_the_rank_that_failed_is_blamed_and_not_the_one_that_a_lost_controller_had_stopped(otptorch):
    job = loop_job(replicas=2, procs_per_host=2, max_restarts=9, timeouts=Timeouts(hang=5))
    run = otptorch(with_cuts(job), "--detach", prefix=THEN_WAIT)
    trainers = "root/job/replica-1/trainers"
    culprits = []
    for kind, cut in [("exception", ("child_exited", f"{trainers}/0")), ("hang", ("incident", trainers))]:
        run.wait_for("step_committed", replica=1, attempt=len(culprits) + 1)
        cut_before(run, *cut)
        culprits.append(run.inject(kind, replica=1, rank=1).pid)
        wait_for(lambda: len(run.events("controller_replaced")) == len(culprits))
    run.wait_for("step_committed", replica=1, attempt=3)
    assert [event.culprit.pid for event in run.events("incident")] == culprits
    assert [event.pid for event in run.events("child_exited", path=f"{trainers}/1")] == culprits
    assert [type(event.cause) for event in run.events("incident")] == [Raised, Hung]
    assert run.command("stop").returncode == 0
    run.wait()


@pytest.mark.thorough
def test_a_scripts_incident_that_was_held_back_for_the_survivors_outlives_the_controller(otptorch):
    job = TrainingJob("job", Script(SCRIPT, "ddp"), replicas=2)
    run = otptorch(with_cuts(job), "--detach", prefix=THEN_WAIT)
    run.wait_for("step_committed", after=run.wait_for("quorum_changed", participants=[0, 1]))
    trainers, survivor, victim = "root/job/replica-1/trainers", run.pid(0), run.pid(1)
    os.kill(survivor, signal.SIGSTOP)  # The incident waits for its news, and so comes after the restart.
    cut_before(run, "incident", trainers)
    kill(victim)
    takeover = run.wait_for("controller_replaced")
    os.kill(survivor, signal.SIGCONT)
    assert run.events("restart_decided")[0].seq < takeover.seq
    run.wait_for("step_committed", replica=1, after=takeover, where=lambda event: event.attempt > 1)
    without_a_controller(run, lambda: None)
    assert run.command("stop").returncode == 0
    run.wait()
    (incident,) = run.events("incident")
    assert (incident.path, incident.attempt, incident.replica) == (trainers, 1, 1)
    assert (incident.culprit.pid, incident.culprit.rank, incident.cause.signal) == (victim, 0, "SIGKILL")


@pytest.mark.thorough
def test_a_launched_program_that_ends_without_a_controller_is_not_run_again(otptorch):
    script = "echo ran >> runs; until [ -e go ]; do sleep 0.05; done"
    words = ["--detach", "--nproc-per-node", 2, "--no-python", "sh", "-c", script]
    run = otptorch("launch", *words, prefix=THEN_WAIT)
    pids = [run.pid(0, 0), run.pid(0, 1)]

    def end():
        (run.folder / "go").touch()
        wait_for(lambda: all(map(is_gone, pids)))

    without_a_controller(run, end)
    run.wait()
    assert (run.folder / "runs").read_text() == "ran\n" * 2
