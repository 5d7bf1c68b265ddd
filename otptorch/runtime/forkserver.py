"""The warm parent: it imports modules once, then forks a process for each connection.

A connection is the process's lifeline. When it closes, the process is killed; when the process ends,
its descendants are killed, and only then is its status sent. The server has one thread and no Trio run,
since neither survives a fork. It leaves when its owner has gone and so has its last process.
"""

import gc
import importlib
import os
import secrets
import selectors
import signal
import socket
import struct
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import psutil

from otptorch.journal.causes import cause_of
from otptorch.native import linux
from otptorch.runtime import child, wire
from otptorch.runtime.reaper import KILL_SECONDS, sweep

PACKET_LIMIT = 1 << 20
# Imports make little garbage, and looking for it as often as usual takes a sixth of the time that torch's do.
_IMPORT_THRESHOLD = 200_000


class Status(msgspec.Struct):
    returncode: int
    # A descendant that outlived SIGKILL.
    stuck: int | None = None


@dataclass
class _Process:
    pid: int
    pidfd: int
    lifeline: socket.socket
    returncode: int = 0
    sweep_by: float = 0.0


class _Server:
    def __init__(self, owner: socket.socket, listener: socket.socket) -> None:
        self._owner = owner
        self._listener = listener
        self._selector = selectors.PollSelector()
        self._selector.register(owner, selectors.EVENT_READ)
        self._selector.register(listener, selectors.EVENT_READ)
        self._running: dict[int, _Process] = {}
        self._ended: list[_Process] = []
        # Helpers that the imports started, and later whatever cannot be killed.
        self._spared = {process.pid for process in psutil.Process().children()}

    def serve(self) -> tuple[wire.Launch, list[int]] | None:
        """Returns None in the server when it is done, and in each forked child what to become."""
        while self._selector.get_map() or self._ended:
            for key, _ in self._selector.select(0.001 if self._ended else None):
                if self._selector.get_map().get(key.fd) is not key:
                    continue
                if key.fileobj is self._owner:
                    self._selector.unregister(self._owner)
                    self._selector.unregister(self._listener)
                    self._listener.close()
                elif key.fileobj is self._listener:
                    if order := self._fork():
                        return order
                elif key.fd == key.data.pidfd:
                    self._reap(key.data)
                else:
                    self._selector.unregister(key.fileobj)
                    os.kill(key.data.pid, signal.SIGKILL)
            if self._ended:
                self._report()
        return None

    def _fork(self) -> tuple[wire.Launch, list[int]] | None:
        lifeline, _ = self._listener.accept()
        # The address is abstract, so that nothing is left on disk; no file mode guards it.
        _, uid, _ = struct.unpack("3i", lifeline.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        fds: list[int] = []
        try:
            if uid != os.geteuid():
                raise PermissionError
            lifeline.settimeout(5)
            request, fds, _, _ = socket.recv_fds(lifeline, PACKET_LIMIT, len(child.Descriptors._fields))
            launch = msgspec.msgpack.decode(request, type=wire.Launch)
            pid = os.fork()
        except (OSError, msgspec.DecodeError):
            lifeline.close()
        else:
            if pid == 0:
                self._close_all(lifeline)
                return launch, fds
            self._running[pid] = process = _Process(pid, linux.pidfd_open(pid), lifeline)
            self._selector.register(process.pidfd, selectors.EVENT_READ, process)
            self._selector.register(lifeline, selectors.EVENT_READ, process)
            with suppress(OSError):
                socket.send_fds(lifeline, [msgspec.msgpack.encode(pid)], [process.pidfd])
        for fd in fds:
            os.close(fd)
        return None

    def _close_all(self, lifeline: socket.socket) -> None:
        for process in self._running.values():
            os.close(process.pidfd)
        others = (process.lifeline for process in [*self._running.values(), *self._ended])
        for sock in (self._owner, self._listener, lifeline, *others):
            sock.close()

    def _reap(self, process: _Process) -> None:
        pid, status = os.waitpid(process.pid, os.WNOHANG)
        if not pid:  # Dead, but held by a tracer.
            time.sleep(0.001)
            return
        self._selector.unregister(process.pidfd)
        with suppress(KeyError):
            self._selector.unregister(process.lifeline)
        os.close(process.pidfd)
        process.returncode = os.waitstatus_to_exitcode(status)
        process.sweep_by = time.monotonic() + KILL_SECONDS
        self._ended.append(self._running.pop(process.pid))

    def _report(self) -> None:
        strays = sweep(self._running.keys() | self._spared)
        if strays and time.monotonic() < self._ended[0].sweep_by:
            return
        self._spared.update(strays)
        for position, process in enumerate(self._ended):
            # The earliest to end is the one whose sweep never finished.
            status = Status(process.returncode, strays[0] if strays and position == 0 else None)
            with process.lifeline, suppress(OSError):
                process.lifeline.send(msgspec.msgpack.encode(status))
        self._ended.clear()


def _spoiled() -> str:
    """Why a forked child of this process would not work, or nothing."""
    if threading.active_count() > 1:
        return f"the preloaded modules started a thread ({threading.enumerate()[1].name})"
    torch = sys.modules.get("torch")
    if torch is None or not (torch.version.cuda or torch.version.hip):
        return ""
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        try:
            if torch.cuda._is_in_bad_fork():  # Merely looking for a GPU does that. With none, it is no harm.
                os._exit(int(torch.cuda.device_count() > 0))
            if torch.cuda.is_available():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return "the preloaded modules started the GPU runtime" if os.waitpid(pid, 0)[1] else ""


def _preload(order: wire.Warm) -> None:
    sys.path[:] = order.sys_path
    # Keeps torch.cuda.is_available() from starting the driver, which a child could then not use.
    theirs = os.environ.get(name := "PYTORCH_NVML_BASED_CUDA_CHECK")
    os.environ[name] = "1"
    usual = gc.get_threshold()
    gc.set_threshold(_IMPORT_THRESHOLD)
    for module in order.preload:
        importlib.import_module(module)
    if gc.get_threshold()[0] == _IMPORT_THRESHOLD:  # A module's own choice stands.
        gc.set_threshold(usual[0])
    os.environ.pop(name, None)
    if theirs is not None:
        os.environ[name] = theirs
    # Collections would otherwise copy, in every child, each page that holds an imported object.
    gc.freeze()


def main(owner_fd: int, file_limit: int) -> None:
    """`file_limit` is the user's own, which each process gets back in place of the agent's."""
    linux.set_name(b"otp-forkserver")
    linux.become_subreaper()
    linux.set_parent_death_signal(signal.SIGKILL)  # While importing, we cannot watch the owner.
    child.ignore_stop_signals()
    child.limit_files(file_limit)
    owner = socket.socket(fileno=owner_fd)
    order = msgspec.msgpack.decode(owner.recv(PACKET_LIMIT), type=wire.Warm)
    try:
        _preload(order)
    except BaseException as error:
        owner.send(msgspec.msgpack.encode(wire.Warmed(order.id, error=cause_of(error))))
        return
    file_limit = child.limit_files(None)  # A preloaded module may have changed it.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address := f"\0otptorch-{secrets.token_hex(8)}")
    listener.listen(socket.SOMAXCONN)
    owner.send(msgspec.msgpack.encode(wire.Warmed(order.id, address, _spoiled())))
    linux.set_parent_death_signal(0)
    sys.stdout.flush()
    # A blocked signal is kept even while it is ignored, so a stop sent to a fresh fork is not lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, child.STOP_SIGNALS)
    server_pid = os.getpid()
    if (job := _Server(owner, listener).serve()) is None:
        os._exit(0)
    child.limit_files(file_limit)
    child.become(job[0], child.Descriptors(*job[1]), server_pid)
