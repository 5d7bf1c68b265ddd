"""A standby has run the user's set-up, holds up nobody, and becomes its replica's next attempt."""

import os
import signal
from pathlib import Path

import pytest

from otptorch.training import Script, Timeouts, TrainingJob
from tests.support import is_gone
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).parent.parent / "cli/scripts/large.py"


def parked(run, job, replica, after=None):
    """The pid of the first rank of that replica's next standby, once it has set up."""
    run.wait_for("standby_ready", replica=replica, after=after)
    return run.events("child_started", path=f"{job}/replica-{replica}/standby/0")[-1].pid


def training(run, job, replica):
    return run.events("child_started", path=f"{job}/replica-{replica}/trainers/0")[-1].pid


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sampled
def test_a_standby_takes_over_and_neither_its_wait_nor_its_death_costs_anything(otptorch, ranks):
    def before(replica):
        probes.note("set up", attempt=replica.attempt, restarts=os.environ["TORCHELASTIC_RESTART_COUNT"])

    run = otptorch(loop_job({"before": before}, replicas=2, procs_per_host=ranks, standby=True))
    os.kill(parked(run, "job", 1), signal.SIGKILL)
    death = run.wait_for("incident")
    standby = parked(run, "job", 1, after=death)
    os.kill(parked(run, "job", 0), signal.SIGSTOP)  # A quorum that waited for it would never form.
    assert run.memberships() == [[0, 1]]

    os.kill(training(run, "job", 1), signal.SIGKILL)
    heal = run.wait_for("heal_finished", replica=1, attempt=2)
    run.wait_for("step_committed", replica=1, after=heal)
    assert training(run, "job", 1) == standby != parked(run, "job", 1, after=heal)
    run.command("stop")
    run.wait()

    assert [each for each in probes.notes(run.folder, "set up") if each["pid"] == standby] == [
        {"pid": standby, "attempt": 2, "restarts": "1"}
    ]
    assert [(event.child, event.counts) for event in run.events("restart_decided")] == [
        ("standby", False),
        ("trainers", True),
    ]
    assert "job/replica-1/standby rank 0" in run.console and run.console.count("replica-1 in place") == 1
    probes.assert_joiner_equals_donor(run.folder, heal, ranks)
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


@pytest.mark.thorough
def test_a_scripts_standby_is_used_only_while_a_peer_has_the_state(otptorch):
    run = otptorch("launch", "--replicas", 2, "--standby", SCRIPT)
    standby = parked(run, "large", 1)
    os.kill(training(run, "large", 1), signal.SIGKILL)
    commit = run.wait_for("step_committed", replica=1, attempt=2)
    assert training(run, "large", 1) == standby

    # These two set up before there was a checkpoint, and so know nothing of it.
    stale = [parked(run, "large", 0), parked(run, "large", 1, after=commit)]
    (run.folder / "saved").touch()
    pids = [training(run, "large", replica) for replica in range(2)]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signum)
    restored = run.wait_for("checkpoint_restored", step=3)
    for replica in range(2):
        run.wait_for("step_committed", replica=replica, after=restored)
    finish(run)
    assert all(map(is_gone, stale))


@pytest.mark.thorough
def test_a_scripts_standby_is_renewed_so_that_its_checkpoint_is_never_old(otptorch):
    job = TrainingJob("job", Script(str(SCRIPT)), replicas=2, standby=True, timeouts=Timeouts(standby=1))
    run = otptorch(job)
    first = run.wait_for("standby_ready", replica=1)
    run.wait_for("standby_ready", replica=1, after=first)
    old, new, *_ = (event.pid for event in run.events("child_started", path="job/replica-1/standby/0"))
    assert old != new and is_gone(old)
    finish(run)
    assert run.events("incident") == run.events("restart_decided") == []


@pytest.mark.thorough
def test_a_standby_that_cannot_set_up_is_given_up_and_training_goes_on(otptorch):
    def before(replica):
        if replica.attempt > 1:
            raise MemoryError("no room for two")

    run = otptorch(loop_job({"before": before}, replicas=1, standby=True, max_restarts=0))
    last = run.wait_for("child_exited", path="job/replica-0/standby", attempt=3)
    run.wait_for("step_committed", after=last)
    finish(run)
    assert len(run.events("incident")) == 3 and run.events("step_committed", attempt=2) == []
