"""A replica dies, the others train on, and it comes back equal to them."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from otptorch.training import DiLoCo, EveryStep, LocalSGD
from tests.support import marked_processes, wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job


def die(condition):
    """A hook that has its process killed, once."""

    def hook(replica):
        if condition(replica) and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    return hook


def hold_back_replacements(replica):
    if replica.attempt > 1:
        wait_for(Path("come back").exists)


@pytest.mark.parametrize("sync", [EveryStep(), LocalSGD(5), DiLoCo(5)], ids=repr)
def test_survivors_train_on_and_the_joiner_equals_them(otptorch, sync):
    run = otptorch(loop_job({"before": hold_back_replacements}, replicas=4, sync=sync))
    run.wait_for("step_committed", replica=1, where=lambda event: event.step >= 10)
    pids = [run.pid(replica) for replica in range(4)]
    listening = [
        c.laddr.ip for p in marked_processes() for c in p.net_connections() if c.status == psutil.CONN_LISTEN
    ]
    assert set(listening) == {"127.0.0.1"}

    os.kill(pids[1], signal.SIGKILL)
    incident = run.wait_for("incident")
    assert (incident.culprit.replica, incident.culprit.pid, incident.cause.signal) == (1, pids[1], "SIGKILL")
    for survivor in (0, 2, 3):
        first = run.wait_for("step_committed", replica=survivor, after=incident)
        run.wait_for("step_committed", replica=survivor, after=first)
    assert run.events("quorum_changed")[-1].participants == [0, 2, 3]

    (run.folder / "come back").touch()
    heal = run.wait_for("heal_finished", replica=1)
    run.wait_for("step_committed", replica=1, where=lambda event: event.step >= heal.step + 20)
    finish(run)

    assert [run.pid(replica) == pids[replica] for replica in range(4)] == [True, False, True, True]
    assert heal.donor != 1 and heal.bytes > 0
    assert list(heal.phases) == ["detect", "stop", "start", "setup", "quorum", "transfer"]
    probes.assert_joiner_has_a_whole_state(run.folder, heal)
    present = probes.assert_synced_is_bit_equal(run.folder, inner=sync == EveryStep())
    assert present[heal.step // 5 * 5 + 15] == 4 and 3 in present.values()
    assert len({entry["weights"] for entry in probes.notes(run.folder, "ended")}) == 1
    assert len(run.events("incident")) == len(run.events("heal_finished", replica=1)) == 1
    assert len(run.events("allocation_granted")) == 4


@pytest.mark.parametrize("sync", [LocalSGD(5), DiLoCo(5)], ids=repr)
@pytest.mark.sampled
def test_a_death_in_the_middle_of_a_sync_costs_the_survivors_nothing(otptorch, sync):
    def before(replica):
        from otptorch.training.loop.averaging.means import Means

        mean, hook = Means.sum, die(lambda replica: replica.index == 2 and replica.steps_done == 10)
        Means.sum = lambda *args, **options: hook(replica) or mean(*args, **options)

    run = otptorch(loop_job({"before": before, "steps": 30}, replicas=4, sync=sync))
    run.wait()
    for survivor in (0, 1, 3):
        assert [event.step for event in run.events("step_committed", replica=survivor)] == [
            5,
            10,
            15,
            20,
            25,
            30,
        ]
        assert [e["step"] for e in probes.notes(run.folder, "read") if e["replica"] == survivor] == [
            *range(1, 31)
        ]
    (incident,) = run.events("incident")
    assert incident.culprit.replica == 2 and incident.steps_discarded == 5
    probes.assert_synced_is_bit_equal(run.folder, inner=False)


@pytest.mark.thorough
def test_when_the_donor_dies_mid_transfer_the_joiner_heals_from_another(otptorch):
    def before(replica):
        from otptorch.training.state.heal.channel import HealChannel

        send, hook = HealChannel.send_tensor, die(lambda replica: replica.steps_done > 0)
        HealChannel.send_tensor = lambda self, tensor: send(self, tensor) or hook(replica)
        if replica.index != 2:
            hold_back_replacements(replica)

    def during(replica):
        if (replica.index, replica.attempt, replica.steps_done) == (2, 1, 5):
            os.kill(os.getpid(), signal.SIGKILL)

    run = otptorch(loop_job({"before": before, "during": during}))
    heal = run.wait_for("heal_finished", replica=2)
    run.wait_for("step_committed", replica=2, after=heal)
    (run.folder / "come back").touch()
    finish(run)
    joiner, donor = (incident.culprit.replica for incident in run.events("incident"))
    assert joiner == 2 and heal.donor == 1 - donor
    assert heal.transport == "tcp"  # With a NIC too: these tensors are small.
    probes.assert_joiner_equals_donor(run.folder, heal)
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


@pytest.mark.thorough
def test_a_heal_that_fails_on_one_rank_counts_on_none(otptorch):
    def before(replica):
        from otptorch.training.state.heal.channel import HealChannel

        def fail_once(self, tensor):
            HealChannel.receive_tensor = receive
            raise ConnectionResetError

        if (replica.attempt, replica.rank) == (2, 1):
            receive, HealChannel.receive_tensor = HealChannel.receive_tensor, fail_once

    run = otptorch(loop_job({"before": before}, replicas=2, procs_per_host=2))
    run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1, rank=1), signal.SIGKILL)
    heal = run.wait_for("heal_finished")
    run.wait_for("step_committed", replica=1, where=lambda event: event.step > heal.step + 3)
    assert run.command("stop").returncode == 0
    run.wait()
    taken = [(e["rank"], e["step"]) for e in probes.notes(run.folder, "taken") if e["step"]]
    assert sorted(taken) == [(0, heal.step), (1, heal.step)]
    assert [victim.rank for victim in run.events("incident")[0].victims] == [0]
    probes.assert_synced_is_bit_equal(run.folder, inner=True)


@pytest.mark.thorough
def test_a_replica_killed_while_it_waits_for_the_first_quorum_is_not_in_it(otptorch):
    def before(replica):
        Path(f"set up {replica.index}").touch()
        if replica.index == 2:
            wait_for(Path("go").exists)
        hold_back_replacements(replica)

    run = otptorch(loop_job({"before": before}, min_replicas=2, replicas=3))
    wait_for((run.folder / "set up 1").exists)
    os.kill(run.pid(1), signal.SIGKILL)
    run.wait_for("incident")
    (run.folder / "go").touch()
    run.wait_for("step_committed")
    assert run.memberships() == [[0, 2]]
    finish(run)


def test_below_min_replicas_the_rest_wait(otptorch):
    run = otptorch(loop_job({"before": hold_back_replacements}, replicas=2, min_replicas=2))
    run.wait_for("step_committed", replica=1)
    os.kill(run.pid(1), signal.SIGKILL)
    waiting = run.wait_for("quorum_waiting")
    (run.folder / "come back").touch()
    commit = run.wait_for("step_committed", replica=1, after=waiting)
    assert waiting.participants == [0] and commit.attempt == 2
    assert run.memberships()[:3] == [[0, 1], [0], [0, 1]]
    assert commit.step <= run.events("step_committed", replica=1, attempt=1)[-1].step + 2
    finish(run)


@pytest.mark.thorough
@pytest.mark.parametrize("min_replicas", [1, 3])
def test_a_death_on_the_last_step_ends_well_and_nobody_waits_for_the_finished(otptorch, min_replicas):
    during = die(lambda replica: replica.index == 0 and replica.steps_done == 19)
    run = otptorch(loop_job({"during": during, "steps": 20}, min_replicas=min_replicas))
    run.wait()
    ended = probes.notes(run.folder, "ended")
    assert {1, 2} <= {entry["replica"] for entry in ended}
    assert len({(entry["step"], entry["weights"]) for entry in ended}) == 1
    assert [(event.status, event.step) for event in run.events("job_finished")] == [("finished", 20)]
