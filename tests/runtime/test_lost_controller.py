"""What processes may still do when their controller dies, is paused, or lets them go."""

import os
import signal
import socket
import sys
import threading
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import trio

import otptorch as otp
from otptorch.cluster import Local
from otptorch.runtime import link
from tests.cluster.standin import StandIn
from tests.support import controllers, is_gone, marked_processes, until, wait_for

# Longer than any test waits, so a process that ends did not end because its grace was over.
LONG_GRACE = 600


@pytest.fixture
def start(tmp_path):
    with controllers(tmp_path) as start:
        yield start


def save_and_exit():
    # More than the pipes, the socket and the agent's queues could hold if nobody drained them.
    for _ in range(24):
        print("x" * (1 << 20))
        print("x" * (1 << 20), file=sys.stderr)
        link.current_link().send(link.Aside("x" * (1 << 20)))
    Path("saved").touch()
    os._exit(0)


def never_exit():
    Path("lingering").touch()


def hold(name, handler):
    if handler:
        link.current_link().on_lost(handler)
    signal.signal(signal.SIGTERM, lambda *_: Path(f"{name}.stopping").touch())
    Path(f"{name}.ready").touch()
    threading.Event().wait()


def child(name, handler, grace):
    spec = otp.Process(name, hold, name, handler, shutdown=LONG_GRACE)
    spec._set(program=replace(spec.program, orphan_grace=grace))
    return spec


def start_ready(start, children, on):
    """Returns the controller, and the pid of each child."""
    run = start(otp.Supervisor("root", children, on=on))
    pids = {each.name: run.wait_for("child_started", path=f"root/{each.name}").pid for each in children}
    wait_for(lambda: all((run.folder / f"{name}.ready").exists() for name in pids))
    return run, pids


@pytest.mark.parametrize("on", [None, Local(), StandIn()], ids=["machine", "local", "remote"])
def test_a_killed_controller_leaves_each_process_its_grace_and_then_nothing(start, on):
    children = [
        child("saver", save_and_exit, LONG_GRACE),
        child("slow", never_exit, 1),
        child("no-handler", None, LONG_GRACE),
        child("no-grace", threading.main_thread, 0),
    ]
    run, pids = start_ready(start, children, on)
    os.kill(pids["saver"], signal.SIGSTOP)
    run.process.kill()
    wait_for(lambda: not marked_processes())
    assert (run.folder / "saved").exists() and (run.folder / "lingering").exists()


def test_an_agent_that_is_frozen_when_the_controller_dies_leaves_nothing(start):
    run, _ = start_ready(start, [child("plain", None, 0)], Local())
    os.kill(run.wait_for("allocation_granted").agents[0], signal.SIGSTOP)
    run.process.kill()
    wait_for(lambda: not marked_processes())


def test_a_remote_process_gets_its_grace_when_the_lease_runs_out(start):
    run, pids = start_ready(start, [child("saver", save_and_exit, LONG_GRACE)], StandIn(lease=1))
    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: is_gone(pids["saver"]))
    assert (run.folder / "saved").exists()


@pytest.mark.parametrize("on", [Local(), StandIn()], ids=["local", "remote"])
def test_a_second_ctrl_c_grants_no_grace(start, on):
    run, _ = start_ready(start, [child("slow", never_exit, LONG_GRACE)], on)
    run.process.send_signal(signal.SIGINT)
    wait_for((run.folder / "slow.stopping").exists)
    run.process.send_signal(signal.SIGINT)
    run.wait(130)
    wait_for(lambda: not marked_processes())


@pytest.mark.usefixtures("no_leftovers")
async def test_a_frozen_agent_is_given_up_and_its_processes_get_no_grace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    agents = []

    def note(event):
        if event.event == "allocation_granted":
            agents.extend(event.agents)

    held = otp.Supervisor(
        "held", [child("slow", never_exit, LONG_GRACE)], on=Local(lease=2), restart="temporary"
    )
    async with otp.open_tree(otp.Supervisor("root", [held]), on_event=note) as tree:
        await until(lambda: agents and Path("slow.ready").exists())
        pid, supervisor = tree["root/held/slow"].pid, tree["root/held"]
        os.kill(agents[0], signal.SIGSTOP)
        with trio.fail_after(20):  # Sooner than the controller would kill an agent that lingers.
            await until(lambda: is_gone(pid) and is_gone(agents[0]))
        await until(lambda: not supervisor.running)  # A failure during the stop would fail the tree.


def test_a_paused_controller_costs_nothing_on_its_own_machine(start):
    # The remote host's longer lease is the clock: when it has run out, so would the local one have.
    local = otp.Supervisor("local", [child("kept", None, 0)], on=Local(lease=1))
    remote = otp.Supervisor("remote", [child("clock", None, 0)], on=StandIn(lease=2), restart="temporary")
    run = start(otp.Supervisor("root", [local, remote]))
    kept = run.wait_for("child_started", path="root/local/kept").pid
    clock = run.wait_for("child_started", path="root/remote/clock").pid
    run.process.send_signal(signal.SIGSTOP)
    wait_for(lambda: is_gone(clock))
    run.process.send_signal(signal.SIGCONT)
    run.wait_for("allocation_released", path="root/remote")
    assert psutil.pid_exists(kept) and not run.events("child_exited", path="root/local/kept")


def test_a_handler_that_is_set_after_the_link_has_ended_is_called():
    ours, theirs = socket.socketpair()
    theirs.close()
    with ours:
        channel = link.Link(ours)
        first, second = threading.Event(), threading.Event()
        channel.on_lost(first.set)
        channel._listen()
        channel.on_lost(second.set)
        assert first.is_set() and second.wait(10)
