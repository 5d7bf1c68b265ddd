"""With DiLoCo and LocalSGD, a replacement copies its state while the others are in their inner steps."""

import os
import signal
import time
from pathlib import Path

import pytest

from otptorch.training import DiLoCo, LocalSGD
from tests.support import wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job

pytestmark = pytest.mark.long


def reads(run, replica):
    pid = run.pid(replica)
    return [entry["step"] for entry in probes.notes(run.folder, "read") if entry["pid"] == pid]


def in_the_copy(action):
    """A hook that has a replacement call `action(n)` before it receives the first tensor of its nth copy."""

    def before(replica):
        from otptorch.training.state.heal.channel import HealChannel

        receive, seen = HealChannel.receive_tensor, []

        def hooked(self, tensor):
            if self not in seen:
                seen.append(self)
                action(len(seen))
            receive(self, tensor)

        if replica.attempt > 1:
            HealChannel.receive_tensor = hooked

    return before


def last_read(replica):
    return [entry["step"] for entry in probes.notes(Path(), "read") if entry["replica"] == replica][-1]


@pytest.mark.parametrize(("sync", "ranks"), [(DiLoCo(200), 1), (LocalSGD(200), 2)], ids=str)
@pytest.mark.sampled
def test_the_donor_steps_on_during_the_copy_and_the_joiner_works_in_that_round(otptorch, sync, ranks):
    def see_the_donor_take_steps(_):
        start = last_read(0)
        wait_for(lambda: last_read(0) >= start + 3)

    def during(replica):
        if replica.attempt > 1:
            Path("trains").touch()
        elif replica.steps_done >= 200 and not Path("trains").exists():
            time.sleep(0.2)  # So that the round cannot end first on a busy machine.

    loop = {"before": in_the_copy(see_the_donor_take_steps), "during": during, "steps": 400, "pause": 0}
    run = otptorch(loop_job(loop, replicas=2, procs_per_host=ranks, sync=sync))
    run.wait_for("step_committed", replica=1, step=200)
    os.kill(run.pid(1), signal.SIGKILL)
    run.wait()
    (heal,) = run.events("heal_finished")
    assert 203 <= heal.step < 400 and reads(run, 1) == [*range(heal.step + 1, 401)]
    (commit,) = run.events("step_committed", replica=1, attempt=2)
    assert (commit.step, commit.batches) == (400, 200 + 400 - heal.step) and commit.loss is not None
    probes.assert_joiner_resumes_the_round(run.folder, heal, ranks)
    ended = probes.notes(run.folder, "ended")
    assert len(ended) == 2 * ranks and len({entry["weights"] for entry in ended}) == 1


@pytest.mark.thorough
def test_a_copy_that_outlasts_a_round_is_cut_once_and_then_waited_for(otptorch):
    def outlast(copy):
        Path(f"copy {copy}").touch()
        end = (last_read(0) // 100 + 1) * 100
        wait_for(lambda: last_read(0) > end if copy == 1 else last_read(0) == end)

    loop = {"before": in_the_copy(outlast), "frozen": 4 << 20}
    run = otptorch(loop_job(loop, replicas=2, sync=DiLoCo(100)))
    run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1), signal.SIGKILL)
    heal = run.wait_for("heal_finished")
    assert heal.step % 100 == 99, "its donor waits in the round's last turn, so the joiner runs that turn too"
    run.wait_for("step_committed", replica=1, step=heal.step + 101)
    finish(run)
    assert sorted(path.name for path in run.folder.glob("copy *")) == ["copy 1", "copy 2"]
    assert heal.transport == "local" and reads(run, 1)[0] == heal.step + 1
    probes.assert_joiner_resumes_the_round(run.folder, heal)
    assert probes.assert_synced_is_bit_equal(run.folder, inner=False)[heal.step + 1] == 2


@pytest.mark.thorough
def test_a_joiner_whose_only_donor_dies_in_the_copy_does_not_train_on_half_a_state(otptorch):
    def kill_the_donor(_):
        if not Path("killed").exists():
            Path("killed").touch()
            wait_for(lambda: list(Path("run/rescue").glob("step-*")))
            (pid,) = {entry["pid"] for entry in probes.notes(Path(), "read") if entry["replica"] == 0}
            os.kill(pid, signal.SIGKILL)

    loop = {"before": in_the_copy(kill_the_donor), "frozen": 4 << 20}
    run = otptorch(loop_job(loop, replicas=2, sync=DiLoCo(100), snapshots=False))
    last = run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1), signal.SIGKILL)
    restored = run.wait_for("checkpoint_restored")
    assert restored.step == run.events("checkpoint_saved")[0].step
    restarts = run.events("restart_decided", path="job/replica-1")
    assert [event.counts for event in restarts] == [True, False], "its donor's death is not its own fault"
    assert not [event for event in run.events("heal_finished") if last.seq < event.seq < restored.seq]
    finish(run)
    probes.assert_synced_is_bit_equal(run.folder, inner=False)


@pytest.mark.thorough
def test_a_joiner_that_the_others_wait_for_in_a_sync_heals_there(otptorch):
    def before(replica):
        if replica.attempt > 1:
            wait_for(Path("come back").exists)

    run = otptorch(loop_job({"before": before}, replicas=2, min_replicas=2, sync=LocalSGD(5)))
    run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1), signal.SIGKILL)
    run.wait_for("quorum_waiting")
    (run.folder / "come back").touch()
    heal = run.wait_for("heal_finished")
    assert heal.step % 5 == 4, "its donor waits in the round's last turn, so the joiner runs that turn too"
    run.wait_for("step_committed", replica=1, step=heal.step + 6)
    finish(run)
    probes.assert_joiner_resumes_the_round(run.folder, heal)
    probes.assert_synced_is_bit_equal(run.folder, inner=False)
