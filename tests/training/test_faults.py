"""Each kind of fault, injected by `otptorch inject` into one long-lived job."""

import os
import signal
import time
from pathlib import Path

import pytest

from otptorch.journal import causes
from otptorch.training import Faults, Timeouts
from otptorch.training.control.faults import KINDS
from tests.support import controllers, wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job

FATAL = {
    "kill": (causes.Signalled, ""),
    "segfault": (causes.Signalled, "in train"),
    "exception": (causes.Raised, "in train"),
    "exit": (causes.Exited, ""),
    "oom": (causes.OutOfMemory, "MemoryError"),
    "hang": (causes.Hung, "in train"),
    "hang-gil": (causes.Hung, "in train"),
    "freeze": (causes.Hung, "in train"),
    "agent": (causes.LostHost, ""),
}
HARMLESS = ["abort", "slow", "lighthouse"]
# test_drift.py, test_slow_replicas.py and test_lone_replica.py have these, which need other jobs.
ELSEWHERE = ["drift", "throttle", "mid-snapshot"]


def abort_on_cue(replica):
    from otptorch.training.rank import sabotage

    if (cue := Path(f"abort-{replica.index}-{replica.rank}")).exists():
        cue.unlink()
        sabotage.ACTIONS["abort"]()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with controllers(tmp_path_factory.mktemp("faults")) as start:
        run = start(
            loop_job({"during": abort_on_cue}, replicas=2, procs_per_host=2, timeouts=Timeouts(hang=4))
        )
        run.wait_for("step_committed", replica=1)
        yield run
        assert run.command("stop").returncode == 0
        run.wait()
        probes.assert_synced_is_bit_equal(run.folder, inner=True)


def pids(run, replica):
    return [run.pid(replica, rank) for rank in (0, 1)]


def since(run, event, name):
    return [later for later in run.events(name) if later.seq > event.seq]


def test_every_kind_is_covered():
    assert sorted([*FATAL, *HARMLESS, *ELSEWHERE]) == sorted(KINDS)


@pytest.mark.parametrize("kind", FATAL)
def test_the_culprit_is_named_and_only_its_replica_restarts(run, kind):
    spared, struck = pids(run, 0), pids(run, 1)
    fault = run.inject(kind, replica=1, rank=1)
    heal = run.wait_for("heal_finished", replica=1, after=fault)
    run.wait_for("step_committed", replica=1, after=heal)

    (incident,) = since(run, fault, "incident")
    expected, in_detail = FATAL[kind]
    assert isinstance(incident.cause, expected) and in_detail in incident.cause.detail
    assert incident.culprit.replica == 1 and pids(run, 0) == spared and not set(pids(run, 1)) & set(struck)
    assert len(since(run, fault, "allocation_granted")) == (kind == "agent")
    if kind != "agent":
        assert (incident.culprit.pid, [victim.pid for victim in incident.victims]) == (struck[1], struck[:1])
    if expected is causes.Hung:
        assert incident.cause.frozen == (kind == "freeze")
        assert len(incident.stacks) == 4 and all("in train" in stack for stack in incident.stacks.values())


@pytest.mark.parametrize("kind", HARMLESS)
def test_no_trainer_restarts(run, kind):
    before = pids(run, 0) + pids(run, 1)
    fault = run.inject(kind, replica=1, rank=1)
    if kind == "lighthouse":  # A quorum stands without it. Only the next one shows that the new one works.
        run.wait_for("child_started", path="job/lighthouse", after=fault)
        (run.folder / "abort-0-0").touch()
    mark = fault if kind == "slow" else run.wait_for("quorum_changed", after=fault)
    step = run.wait_for("step_committed", replica=1, after=mark).step
    run.wait_for("step_committed", replica=1, where=lambda event: event.step > step + 20)
    assert pids(run, 0) + pids(run, 1) == before
    assert [event.culprit.path for event in since(run, fault, "incident")] == ["job/lighthouse"] * (
        kind == "lighthouse"
    )
    assert all(event.participants == [0, 1] for event in since(run, fault, "quorum_changed"))
    assert len(since(run, fault, "sync_failed")) == 1 or kind != "abort"


def test_every_abort_fails_one_sync_which_is_nobodys_own_error(run):
    for rank in (0, 1, 0, 1):
        fault = run.inject("abort", replica=1, rank=rank)
        failed = run.wait_for("sync_failed", after=fault)
        run.wait_for("step_committed", replica=1, after=run.wait_for("quorum_changed", after=failed))
        assert since(run, fault, "sync_failed") == [failed] and not failed.own


def test_a_failed_sync_is_told_before_the_next_quorum_although_the_agents_are_late(run):
    """The ranks that saw no error have no news to send ahead of their next request."""
    agents = [run.events("allocation_granted", replica=replica)[-1].agents[0] for replica in (0, 1)]
    for rank in (0, 1) * 4:
        mark, cue = run.events()[-1], run.folder / f"abort-1-{rank}"
        for agent in agents:
            os.kill(agent, signal.SIGSTOP)
        try:
            cue.touch()
            wait_for(lambda cue=cue: not cue.exists())
            time.sleep(0.1)
        finally:
            for agent in agents:
                os.kill(agent, signal.SIGCONT)
        failed = run.wait_for("sync_failed", after=mark)
        run.wait_for("step_committed", replica=1, after=run.wait_for("quorum_changed", after=failed))
        assert since(run, mark, "sync_failed") == [failed]


def test_a_stalled_lighthouse_drops_nobody(run):
    """Stopped for longer than its heartbeat timeout, it wakes up believing that everyone is dead."""
    lighthouse = run.events("child_started", path="job/lighthouse")[-1].pid
    mark = last = run.events()[-1]
    for _ in range(5):
        os.kill(lighthouse, signal.SIGSTOP)
        # This is several heartbeat timeouts. All five stalls together stay far below the silence after which
        # the controller replaces a Lighthouse.
        time.sleep(0.8)
        os.kill(lighthouse, signal.SIGCONT)
        last = run.wait_for("step_committed", replica=1, after=run.events()[-1])
    assert last.seq > mark.seq and since(run, mark, "incident") == since(run, mark, "heal_finished") == []
    assert all(event.participants == [0, 1] for event in since(run, mark, "quorum_changed"))


def test_a_wrong_target_is_refused(run):
    result = run.command("inject", "kill", "--replica", 7)
    assert result.returncode == 2 and "replicas 0 to 1" in result.stderr


@pytest.mark.thorough
def test_a_seed_fixes_the_schedule(otptorch):
    schedule = Faults(0.1, kinds=["kill", "exit", "abort", "exception"], seed=3, limit=5)
    run = otptorch(loop_job(faults=schedule))
    run.wait_for("step_committed", where=lambda _: len(run.events("fault_injected")) == 5)
    finish(run)
    assert [(event.kind, event.replica) for event in run.events("fault_injected")] == [
        ("exit", 2),
        ("abort", 2),
        ("kill", 2),
        ("exception", 1),
        ("exit", 2),
    ]
    probes.assert_synced_is_bit_equal(run.folder, inner=True)
