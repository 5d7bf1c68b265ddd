"""`otptorch launch --replicas` with unchanged TorchFT scripts."""

import os
import signal
from collections import defaultdict
from pathlib import Path

import pytest

from tests.training.loops import finish

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("scripts") / "replicated.py"


def commits(run):
    """(replica, round, steps taken by that process) of each commit, checking that the weights agree."""
    lines = [line.split() for line in (run.folder / "commits").read_text().splitlines()]
    weights = defaultdict(set)
    for _, round, _, checksum in lines:
        weights[round].add(checksum)
    assert all(len(each) == 1 and "nan" not in each for each in weights.values())
    return [tuple(map(int, line[:3])) for line in lines]


def stop(run):
    run.command("stop")
    run.wait()


def test_the_ddp_wrappers_survivors_live_through_a_death_a_hang_and_a_new_lighthouse(otptorch):
    run = otptorch("launch", "--replicas", 4, "--hang-timeout", 3, SCRIPT, "ddp", "die in a sync")
    last = run.wait_for("step_committed", replica=1, attempt=2)
    pids = [run.pid(replica) for replica in range(4)]
    for kind in ("lighthouse", "hang", "lighthouse"):
        replaced = run.wait_for("child_started", after=run.inject(kind, replica=1))
        quorum = run.wait_for("quorum_changed", after=replaced, participants=[0, 1, 2, 3])
        last = run.wait_for("step_committed", replica=1, after=quorum)
    stop(run)
    assert [run.pid(replica) == pids[replica] for replica in range(4)] == [True, False, True, True]
    incidents = run.events("incident")
    assert [event.culprit.replica for event in incidents] == [1, None, 1, None]
    assert incidents[0].steps_discarded == len(incidents[0].victims) <= 3
    assert max(round for _, round, _ in commits(run)) >= last.step - 1 and "Traceback" not in run.console


@pytest.mark.parametrize(
    ("when", "repeated"),
    [
        ("", 0),
        pytest.param(" after a question", 1, marks=pytest.mark.thorough),
        pytest.param(" after a collective", 1, marks=pytest.mark.thorough),
    ],
)
def test_survivors_keep_the_step_in_flight_unless_it_has_used_its_quorum(otptorch, when, repeated):
    run = otptorch("launch", "--replicas", 3, SCRIPT, "ddp", f"die in a step{when}")
    run.wait_for("step_committed", replica=1, after=run.wait_for("step_committed", replica=1, attempt=2))
    stop(run)
    steps = {(replica, round): steps for replica, round, steps in commits(run)}
    assert [steps[replica, 4] - steps[replica, 3] for replica in (0, 2)] == [1 + repeated] * 2
    assert [event.culprit.replica for event in run.events("incident")] == [1]


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["diloco", "localsgd"])
def test_a_death_in_a_sync_does_not_cost_the_survivors_their_round(otptorch, mode):
    run = otptorch("launch", "--replicas", 3, SCRIPT, mode, "die in a sync")
    run.wait_for("step_committed", replica=1, after=run.wait_for("step_committed", replica=1, attempt=2))
    stop(run)
    assert all(steps == 4 * round for replica, round, steps in commits(run) if replica != 1)
    assert [steps for replica, _, steps in commits(run) if replica == 1][3] == 1  # No round to throw away.
    assert all(event.step == 4 * event.round for event in run.events("step_committed"))


@pytest.mark.thorough
def test_gradients_that_are_not_finite_are_not_committed_and_their_replica_is_restarted(otptorch):
    run = otptorch("launch", "--replicas", 2, "--no-preload", SCRIPT, "ddp", "nan")
    run.wait_for("step_committed", replica=1, attempt=2)
    finish(run)
    assert [(event.culprit.replica, event.cause.type) for event in run.events("incident")] == [
        (1, "NonFinite")
    ]
    assert commits(run) and len(run.events("cold_start")) == 3


@pytest.mark.thorough
def test_losing_every_replica_is_a_loud_failure_and_not_a_silent_step_0(otptorch):
    run = otptorch("launch", "--replicas", 2, SCRIPT, "ddp")
    run.wait_for("step_committed", replica=1, step=5)
    pids = [run.pid(0), run.pid(1)]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signum)
    assert "training state is lost" in run.wait(1)
    assert run.events("step_committed", attempt=2) == []


@pytest.mark.thorough
def test_a_skipped_batch_and_a_kill_on_the_last_step_still_let_the_final_save_happen(otptorch):
    run = otptorch("launch", "--replicas", 2, "--hang-timeout", 2, SCRIPT, "ddp", "endgame")
    run.wait()
    assert (run.folder / "final model").exists()
    assert [(event.culprit.replica, event.cause.signal) for event in run.events("incident")] == [
        (1, "SIGKILL")
    ]


@pytest.mark.thorough
def test_an_error_in_one_replicas_final_save_fails_the_job(otptorch):
    console = otptorch("launch", "--replicas", 2, SCRIPT, "ddp", "bad save").wait(1)
    assert "the code after the training loop failed" in console and console.rstrip().endswith("folder/model'")


@pytest.mark.thorough
def test_a_replica_that_returns_early_does_not_end_the_others_restarts(otptorch):
    run = otptorch("launch", "--replicas", 3, SCRIPT, "ddp", "early")
    left = run.wait_for("child_exited", path="replicated/replica-1")
    step = run.wait_for("step_committed", after=left).step
    run.wait_for("step_committed", step=step + 3)
    os.kill(run.pid(2), signal.SIGKILL)
    assert run.wait_for("heal_finished", replica=2).donor == 0
    stop(run)


TWO_PHASES = """
import torch, torchft
for phase in range(2):
    manager = torchft.Manager(torchft.ProcessGroupGloo(), lambda state: None, dict, min_replica_size=2)
    while manager.current_step() < 3:
        manager.start_quorum()
        manager.allreduce(torch.ones(1)).wait()
        manager.should_commit()
    manager.shutdown()
"""


@pytest.mark.thorough
def test_a_second_manager_may_count_from_0_again(otptorch):
    (otptorch.folder / "s.py").write_text(TWO_PHASES)
    run = otptorch("launch", "--replicas", 2, "s.py")
    run.wait()
    assert [event.step for event in run.events("step_committed", replica=0)] == [1, 2, 3, 1, 2, 3]
