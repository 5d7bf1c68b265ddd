"""Detached runs of plain processes: the guardian, the takeover, the fence, and the commands round them."""

import logging
import os
import signal
import stat
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.cluster import Local
from otptorch.controller.guardian import Heartbeat
from otptorch.runtime.takeover.ledger import Ledger
from tests.actors.support import puppets
from tests.cluster.standin import StandIn
from tests.runtime.cuts import cut_before, with_cuts
from tests.runtime.test_lost_controller import LONG_GRACE, child, save_and_exit
from tests.support import OTPTORCH, ROOT, THEN_WAIT, controllers, is_gone, marked_processes, wait_for

pytestmark = pytest.mark.long


@pytest.fixture
def start(tmp_path):
    with controllers(tmp_path) as start:
        yield start


def idle():
    threading.Event().wait()


def talk_on_request():
    wait_for(Path("speak").exists)
    print("said to nobody")
    Path("spoken").touch()
    idle()


def log_and_kill_the_controller():
    """The controller dies with these in its journal, most often before it has acknowledged them."""
    wait_for(Path("speak").exists)
    for _ in range(3):
        logging.getLogger("test").warning("before")
    wait_for(lambda: Path("run/events.jsonl").read_text().count('"before"') == 3)
    os.kill(int(Path("run/controller.pid").read_text()), signal.SIGKILL)
    logging.getLogger("test").warning("after")
    idle()


def count_runs():
    with Path("runs").open("a") as file:
        file.write("x")


def guardian_of(run):
    return wait_for(lambda: Ledger(run.run_dir).read(Heartbeat)).pid


def lose_both(run):
    """As if their host were lost. They are frozen first, since each would replace the other."""
    pids = [guardian_of(run), run.controller_pid]
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, signum)
    wait_for(lambda: all(map(is_gone, pids)))


def same_command(run, *flags):
    argv = [OTPTORCH, "run", "--run-dir", "run", "spec.py", *flags]
    return subprocess.run(
        argv, cwd=run.folder, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True
    )


def pid_of(run, path, **fields):
    return run.wait_for("child_started", path=path, where=lambda event: event.pid, **fields).pid


def test_a_new_controller_adopts_what_lives_and_deals_with_what_failed_within_the_old_budget(start):
    local = [
        otp.Process("talker", talk_on_request),
        otp.Command("program", ["sleep", "600"]),
        otp.Process("victim", idle),
        otp.Process("once", count_runs, restart="transient"),
    ]
    children = [
        otp.Process("own", idle),
        otp.Supervisor("local", local, on=Local(), max_restarts=2, within=3600, restart="temporary"),
        otp.Supervisor("remote", [otp.Process("far", idle)], on=StandIn()),
        otp.Supervisor("doomed", [otp.Process("far", idle)], on=StandIn()),
    ]
    run = start(otp.Supervisor("root", children), "--detach", prefix=THEN_WAIT)
    kept = ["root/own", "root/local/talker", "root/local/program", "root/remote/far"]
    pids = [pid_of(run, path) for path in kept]
    run.wait_for("child_started", path="root")
    run.wait_for("child_exited", path="root/local/once")
    os.kill(pid_of(run, "root/local/victim"), signal.SIGKILL)
    victim = pid_of(run, "root/local/victim", attempt=2)
    assert stat.S_IMODE((run.run_dir / "takeover").stat().st_mode) == 0o700
    assert same_command(run, "--detach").returncode == 2

    # The guardian is held up, so that all this happens while there is no controller.
    guardian, first = guardian_of(run), run.controller_pid
    os.kill(guardian, signal.SIGSTOP)
    os.kill(first, signal.SIGKILL)
    os.kill(victim, signal.SIGSEGV)
    doomed = run.wait_for("allocation_granted", path="root/doomed")
    os.kill(doomed.agents[0], signal.SIGKILL)
    (run.folder / "speak").touch()
    (run.folder / "spec.py").write_text("raise RuntimeError('an edit must not reach the next controller')")
    wait_for(lambda: (run.folder / "spoken").exists() and is_gone(victim) and is_gone(doomed.agents[0]))
    os.kill(guardian, signal.SIGCONT)

    takeover = run.wait_for("controller_replaced")
    assert (takeover.reason, takeover.lost_hosts) == ("was killed by SIGKILL", doomed.hosts)
    assert takeover.pid == run.controller_pid != first
    assert run.wait_for("incident", path="root/local/victim", attempt=2).cause.signal == "SIGSEGV"
    assert run.wait_for("restart_decided", path="root/local", after=takeover).restarts == 2
    run.wait_for("allocation_granted", path="root/doomed", attempt=2)
    pid_of(run, "root/doomed/far", after=takeover)
    assert [len(run.events("child_started", path=path)) for path in kept] == [1] * len(kept)
    assert not any(map(is_gone, pids)) and (run.folder / "runs").read_text() == "x"
    wait_for(lambda: any("said to nobody" in log.read_text() for log in run.run_dir.rglob("talker.1.log")))

    # A guardian that dies is replaced too, and the new one does its job.
    os.kill(guardian, signal.SIGKILL)
    wait_for(lambda: guardian_of(run) != guardian)
    third_victim = pid_of(run, "root/local/victim", attempt=3)
    fault = run.inject("controller")
    second = run.wait_for("controller_replaced", after=fault)
    assert second.lost_hosts == [] and not any(map(is_gone, pids))
    os.kill(third_victim, signal.SIGKILL)
    assert "3 failures" in run.wait_for("supervisor_gave_up", path="root/local").reason

    story = run.command("why").stdout
    assert "The controller was replaced 2 times" in story and "[injected: controller]" in story
    assert f"found no agent on {doomed.hosts[0]}" in story
    assert run.command("stop").returncode == 0
    run.wait()
    numbers = [event.seq for event in run.events()]
    assert numbers == sorted(set(numbers)) and len({event.run_id for event in run.events()}) == 1
    assert len(list(run.run_dir.glob("takeover/*.entry"))) <= 2, "keys are left in the run folder"
    assert not (run.run_dir / "controller.pid").exists()


def test_a_failure_is_journalled_and_counted_once_wherever_the_controller_dies_in_it(start):
    victim = "root/local/victim"
    local = otp.Supervisor("local", [otp.Process("victim", idle)], on=Local(), max_restarts=9, within=3600)
    run = start(with_cuts(local), "--detach", prefix=THEN_WAIT)
    run.wait_for("child_started", path="root")
    killed = []
    for cut in [("incident", victim), ("child_exited", victim), ("restart_decided", "root/local")]:
        killed.append(pid_of(run, victim, attempt=len(killed) + 1))
        cut_before(run, *cut)
        os.kill(killed[-1], signal.SIGKILL)
        wait_for(lambda: len(run.events("controller_replaced")) == len(killed))
        pid_of(run, victim, attempt=len(killed) + 1)
    assert [event.culprit.pid for event in run.events("incident")] == killed
    assert [event.pid for event in run.events("child_exited", path=victim)] == killed
    assert [event.restarts for event in run.events("restart_decided")] == [1, 2, 3]
    assert run.command("stop").returncode == 0
    run.wait()


@pytest.mark.thorough
def test_log_records_from_round_a_controllers_death_are_journalled_once(start):
    spec = otp.Supervisor("root", [otp.Process("talker", log_and_kill_the_controller)], on=Local())
    run = start(spec, "--detach", prefix=THEN_WAIT)
    run.wait_for("child_started", path="root")
    (run.folder / "speak").touch()
    run.wait_for("controller_replaced")
    run.wait_for("logged", message="after")
    assert [event.message for event in run.events("logged")] == ["before"] * 3 + ["after"]
    assert run.command("stop").returncode == 0
    run.wait()


@pytest.mark.thorough
def test_a_frozen_controller_is_replaced_and_the_status_is_that_of_the_foreground(start):
    spec = otp.Supervisor("root", [otp.Process("kept", idle)], on=Local(), max_restarts=0)
    run = start(spec, "--detach", "--controller-timeout", 3, prefix=THEN_WAIT)
    kept = pid_of(run, "root/kept")
    run.wait_for("child_started", path="root")
    fault = run.inject("controller-freeze")
    assert "was silent" in run.wait_for("controller_replaced").reason
    assert is_gone(fault.pid) and not is_gone(kept)
    assert run.command("wait", "--timeout", 0.1).returncode == 124
    os.kill(kept, signal.SIGKILL)
    run.wait(1)
    again = run.command("wait", "--follow")
    assert again.returncode == 1 and "root gave up" in again.stdout


@pytest.mark.thorough
def test_an_old_controller_that_wakes_up_gives_no_more_orders(start):
    spec = otp.Supervisor("root", [otp.Process("kept", idle)], on=StandIn(lease=2))
    run = start(spec, "--detach", prefix=THEN_WAIT)
    kept = pid_of(run, "root/kept")
    run.wait_for("child_started", path="root")
    guardian, old = guardian_of(run), run.controller_pid
    for pid in (guardian, old):
        os.kill(pid, signal.SIGSTOP)
    assert same_command(run, "--detach").returncode == 0
    takeover = run.wait_for("controller_replaced")

    # It wakes with an order to stop waiting for it, and with its guardian still frozen.
    os.kill(old, signal.SIGTERM)
    os.kill(old, signal.SIGCONT)
    wait_for(lambda: is_gone(old))
    os.kill(guardian, signal.SIGCONT)
    wait_for(lambda: is_gone(guardian))
    assert run.controller_pid == takeover.pid and not is_gone(kept)
    assert run.events()[-1] == takeover
    os.kill(takeover.pid, signal.SIGTERM)
    run.wait(143)


@pytest.mark.thorough
def test_actors_and_workers_start_anew_and_spend_no_budget(start):
    children = [puppets({"procs": 2}), otp.Worker("task", trio.sleep_forever)]
    run = start(otp.Supervisor("root", children, max_restarts=0), "--detach", prefix=THEN_WAIT)
    actor = pid_of(run, "root/m/1")
    run.wait_for("child_started", path="root")
    takeover = run.wait_for("controller_replaced", after=run.inject("controller"))
    assert pid_of(run, "root/m/1", after=takeover) != actor and is_gone(actor)
    run.wait_for("child_started", path="root/task", attempt=2)
    assert run.command("stop").returncode == 0
    run.wait()
    assert not run.events("incident") and not run.events("restart_decided")


@pytest.mark.thorough
def test_the_same_command_takes_over_and_no_other_does(start):
    run = start(otp.Supervisor("root", [child("saver", save_and_exit, LONG_GRACE)], on=Local()), "--detach")
    assert "otptorch wait" in run.wait()
    saver = wait_for(lambda: run.events("child_started", path="root/saver"))[0].pid
    lose_both(run)
    for flags in ([], ["--detach", "--orphan-timeout", "99"]):
        refusal = same_command(run, *flags)
        assert refusal.returncode == 2 and "has lost its controller" in refusal.stderr
    assert same_command(run, "--detach").returncode == 0
    assert wait_for(lambda: run.events("controller_replaced"))[0].processes == 1 and not is_gone(saver)

    lose_both(run)
    assert run.command("stop").returncode == 0
    wait_for(lambda: not marked_processes())
    assert (run.folder / "saved").exists() and run.command("wait").returncode == 1


@pytest.mark.thorough
@pytest.mark.parametrize("on", [Local(), StandIn()], ids=["local", "remote"])
def test_agents_that_hear_no_controller_save_and_end(start, on):
    spec = otp.Supervisor("root", [child("saver", save_and_exit, LONG_GRACE)], on=on)
    flags = ["--detach", "--controller-timeout", "3", "--orphan-timeout", "4"]
    run = start(spec, *flags)
    run.wait()
    wait_for((run.folder / "saver.ready").exists)
    lose_both(run)
    wait_for(lambda: not marked_processes())
    assert (run.folder / "saved").exists()

    # With nothing left to adopt, the run goes on from a new start, which is nobody's failure.
    assert same_command(run, *flags).returncode == 0
    (again,) = wait_for(lambda: run.events("child_started", path="root/saver", attempt=2))
    assert not run.events("incident") and run.command("stop", "--wait", 0).returncode == 0
    wait_for(lambda: (run.folder / "saver.stopping").exists() or is_gone(again.pid))
    with suppress(ProcessLookupError):
        os.kill(again.pid, signal.SIGKILL)  # It would sit out its long grace.
    assert run.command("wait").returncode == 0


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["run", "--detach", "missing.py"], "Cannot read missing.py"),
        (["run", "--orphan-timeout", "60", "spec.py"], "Add --detach"),
        (["run", "--detach", "--controller-timeout", "nan", "spec.py"], "Use a finite time"),
        (["run", "--detach", "--orphan-timeout", "10", "spec.py"], "Raise --orphan-timeout"),
    ],
)
@pytest.mark.sampled
def test_a_run_that_cannot_start_says_why_and_leaves_nothing(start, words, error):
    assert error in start(*words).wait(2)


@pytest.mark.thorough
def test_a_foreground_run_is_waited_for_and_has_no_guardian(start):
    run = start(otp.Supervisor("root", [otp.Process("kept", idle)]))
    run.wait_for("child_started", path="root")
    refusal = run.command("inject", "controller")
    assert refusal.returncode == 2 and "--detach" in refusal.stderr
    assert not (run.run_dir / "takeover").exists()
    with psutil.Popen([OTPTORCH, "wait", run.run_dir]) as waiting:
        run.command("stop")
        assert waiting.wait(60) == 0
