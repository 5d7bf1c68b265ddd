"""Allocations that wait or are refused, GPUs, and a process that cannot be killed."""

import ctypes
import socket
import threading
from contextlib import asynccontextmanager
from dataclasses import dataclass

import pytest
import trio

import otptorch as otp
from otptorch.cluster import AllocationError, Local
from otptorch.journal import causes
from otptorch.runtime import member
from tests.support import events, until

pytestmark = pytest.mark.usefixtures("no_leftovers")


def park():
    threading.Event().wait()


@dataclass(frozen=True, kw_only=True)
class StandInQueue(Local):
    """Stands in for a scheduler: it grants local hosts once `granted` is set, or refuses."""

    granted: trio.Event | None = None

    @asynccontextmanager
    async def allocate(self, request):
        if self.granted is None:
            raise AllocationError("invalid partition")
        request.waiting("Priority")
        await self.granted.wait()
        async with super().allocate(request) as hosts:
            yield hosts


async def test_a_wait_in_the_queue_holds_up_no_sibling_and_no_stop(tmp_path):
    granted = trio.Event()
    children = [
        otp.Supervisor(name, [otp.Process("p", park)], on=StandInQueue(granted=event))
        for name, event in [("soon", granted), ("never", trio.Event())]
    ]
    async with otp.open_tree(otp.Supervisor("root", children), run_dir=tmp_path) as tree:
        assert tree["root/soon/p"].pid is None
        granted.set()
        await until(lambda: tree["root/soon/p"].pid)
    assert [event.reason for event in events(tmp_path, "allocation_waiting")] == ["Priority"] * 2
    assert [event.path for event in events(tmp_path, "allocation_released")] == ["root/soon"]


async def test_a_refusal_comes_in_the_schedulers_words():
    with pytest.raises(otp.StartFailed, match="invalid partition"):
        async with otp.open_tree(otp.Supervisor("root", [otp.Process("p", park)], on=StandInQueue())):
            pass


async def test_local_allocations_get_gpus_of_their_own_until_there_are_too_few(tmp_path, monkeypatch):
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5,6,7")
    show = ["sh", "-c", 'echo "$HIP_VISIBLE_DEVICES ${NCCL_HOSTID:+shared}" >> seen; sleep 600']
    children = [
        otp.Supervisor(name, [otp.Command("c", show, cwd=tmp_path)], on=Local(gpus=2)) for name in "abc"
    ]
    async with otp.open_tree(otp.Supervisor("root", children)):
        await until(lambda: (tmp_path / "seen").exists() and (tmp_path / "seen").read_text().count("\n") == 3)
    assert sorted((tmp_path / "seen").read_text().splitlines()) == ["4,5 ", "4,5 shared", "6,7 "]


async def test_a_process_that_outlives_sigkill_is_named_and_its_host_gets_nothing_new(monkeypatch, tmp_path):
    """A tracer that asks to see a process's exit holds it there, as a stuck driver would."""
    ptrace_seize, trace_exit, ptrace_detach = 0x4206, 0x40, 17
    ptrace = ctypes.CDLL(None).ptrace
    monkeypatch.setattr(member, "KILL_SECONDS", 0.2)
    held = otp.Supervisor("held", [otp.Process("p", park, shutdown=0)], on=Local())
    async with otp.open_tree(otp.Supervisor("root", [held]), run_dir=tmp_path) as tree:
        pid = tree["root/held/p"].pid
        if ptrace(ptrace_seize, pid, None, ctypes.c_void_p(trace_exit)):
            pytest.skip("this user may not trace processes")
        try:
            await tree["root/held"].terminate_child("p")
            with pytest.raises(otp.StartFailed, match=f"pid {pid} on {socket.gethostname()}"):
                await tree["root"].start_child(otp.Process("q", park))
        finally:
            ptrace(ptrace_detach, pid, None, None)
    assert events(tmp_path, "incident")[0].cause == causes.Unkillable(pid, socket.gethostname())
