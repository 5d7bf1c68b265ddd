"""The warm parent: it imports modules once, then forks a process for each connection.

A connection is the process's lifeline. When it closes, the process is killed; when the process ends,
its descendants are killed, and only then is its status sent. The server has one thread and no Trio run,
since neither survives a fork. It leaves when its owner has gone and so has its last process.

A fork may also become a *branch*: a fork server in its own right, whose owner is another agent. Unlike a
process, a branch does not die with the server that forked it. So allocations on one machine share the memory
of one import, and yet the loss of any one server costs one allocation at most.
"""

import gc
import importlib
import os
import secrets
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import psutil

from otptorch.journal.causes import cause_of
from otptorch.native import linux
from otptorch.net.sockets import is_same_user
from otptorch.runtime import child, wire
from otptorch.runtime.reaper import KILL_SECONDS, sweep

# The most bytes that are read as one packet from a fork server's sockets.
PACKET_LIMIT = 1 << 20
# A branch's process name. An agent that has adopted a branch knows by this that it must not kill it.
BRANCH_NAME = "otp-branch"
# Imports make little garbage, and looking for it as often as usual takes a sixth of the time that torch's do.
_IMPORT_THRESHOLD = 200_000


class ForkRequest(msgspec.Struct):
    """The first packet on a lifeline. With a `launch` come the process's descriptors.

    Without one, the fork becomes a branch, and the one descriptor is its socket to its owner.
    """

    launch: wire.LaunchSpec | None


class ProcessStatus(msgspec.Struct):
    """The last packet on a lifeline."""

    returncode: int
    # The pid of a descendant that outlived SIGKILL, if there is one.
    stuck: int | None = None


@dataclass
class _Fork:
    """One child of the server, until its status has been sent."""

    pid: int
    pidfd: int
    lifeline: socket.socket
    returncode: int = 0
    # Once it has died: when we stop waiting for its descendants to die too.
    sweep_by: float = 0.0


class _ForkLoop:
    """Waits for requests to fork, for forks to end, and for lifelines and the owner's socket to close."""

    def __init__(self, owner: socket.socket, listener: socket.socket) -> None:
        self._owner = owner
        self._listener = listener
        self._selector = selectors.PollSelector()
        self._selector.register(owner, selectors.EVENT_READ)
        self._selector.register(listener, selectors.EVENT_READ)
        self._running: dict[int, _Fork] = {}
        self._ended: list[_Fork] = []
        # The children that we never sweep: helpers that the imports started, and any that cannot be killed.
        self._spared = {process.pid for process in psutil.Process().children()}

    def serve(self) -> tuple[ForkRequest, list[int]] | None:
        """Fork on request. This returns in two kinds of process.

        In each fork it returns the request with its descriptors. In the server it returns None, once the
        owner and all forks have gone.
        """
        while self._selector.get_map() or self._ended:
            timeout = None
            # The descendants of ended processes are still dying. No event tells of that, so we poll.
            if self._ended:
                timeout = 0.001
            for key, _ in self._selector.select(timeout):
                # An earlier event of this round may have closed this descriptor.
                if self._selector.get_map().get(key.fd) is not key:
                    continue
                if key.fileobj is self._owner:
                    self._selector.unregister(self._owner)
                    self._selector.unregister(self._listener)
                    self._listener.close()
                elif key.fileobj is self._listener:
                    forked = self._fork()
                    if forked:
                        return forked
                elif key.fd == key.data.pidfd:
                    self._reap(key.data)
                else:  # A lifeline has closed.
                    self._selector.unregister(key.fileobj)
                    os.kill(key.data.pid, signal.SIGKILL)
            if self._ended:
                self._report()
        return None

    def _fork(self) -> tuple[ForkRequest, list[int]] | None:
        """Accept a lifeline, and fork for it. Returns the request in the fork, and None in the server."""
        lifeline, _ = self._listener.accept()
        fds: list[int] = []
        try:
            # Our address is abstract, so that nothing is left on disk. No file mode keeps other users out.
            if not is_same_user(lifeline):
                raise PermissionError
            lifeline.settimeout(5)
            packet, fds, _, _ = socket.recv_fds(lifeline, PACKET_LIMIT, len(child.Descriptors._fields))
            request = msgspec.msgpack.decode(packet, type=ForkRequest)
            pid = os.fork()
        except (OSError, msgspec.DecodeError):
            lifeline.close()
        else:
            if pid == 0:
                self._close_all(lifeline)
                return request, fds
            process = _Fork(pid, linux.pidfd_open(pid), lifeline)
            self._running[pid] = process
            self._selector.register(process.pidfd, selectors.EVENT_READ, process)
            self._selector.register(lifeline, selectors.EVENT_READ, process)
            with suppress(OSError):
                socket.send_fds(lifeline, [msgspec.msgpack.encode(pid)], [process.pidfd])
        for fd in fds:
            os.close(fd)
        return None

    def _close_all(self, lifeline: socket.socket) -> None:
        """In a new fork, close the server's descriptors. A copy would keep their other ends open."""
        for process in self._running.values():
            os.close(process.pidfd)
        others = (process.lifeline for process in [*self._running.values(), *self._ended])
        for sock in (self._owner, self._listener, lifeline, *others):
            sock.close()

    def _reap(self, process: _Fork) -> None:
        """Collect the exit code of a fork that has died. `_report` sends it, once the descendants are dead
        too.
        """
        pid, status = os.waitpid(process.pid, os.WNOHANG)
        # The process is dead, but a debugger that traces it has yet to release it.
        if not pid:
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
        """Kill what dead forks have left behind. Once that is gone or overdue, send their statuses."""
        strays = sweep(self._running.keys() | self._spared)
        if strays and time.monotonic() < self._ended[0].sweep_by:
            return
        self._spared.update(strays)
        for position, process in enumerate(self._ended):
            status = ProcessStatus(process.returncode)
            # We cannot tell whose descendant survived. We name the process that has waited longest.
            if strays and position == 0:
                status.stuck = strays[0]
            with process.lifeline, suppress(OSError):
                process.lifeline.send(msgspec.msgpack.encode(status))
        self._ended.clear()


def _stray_thread() -> str:
    """Why a fork of this process could deadlock, or nothing."""
    if threading.active_count() > 1:
        return f"the preloaded modules started a thread ({threading.enumerate()[1].name})"
    return ""


def _started_gpu() -> str:
    """Why a fork of this process could not use a GPU, or nothing. A trial fork finds that out."""
    torch = sys.modules.get("torch")
    if torch is None or not (torch.version.cuda or torch.version.hip):
        return ""
    pid = os.fork()
    if pid == 0:
        signal.alarm(60)
        try:
            # Merely looking for a GPU makes torch call a fork bad. That does harm only if there is a GPU.
            if torch.cuda._is_in_bad_fork():
                os._exit(int(torch.cuda.device_count() > 0))
            if torch.cuda.is_available():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    _, status = os.waitpid(pid, 0)
    if status:
        return "the preloaded modules started the GPU runtime"
    return ""


def _preload(order: wire.Warm) -> None:
    """Import the order's modules, in a way that leaves this process safe and cheap to fork."""
    sys.path[:] = order.sys_path
    # Keeps torch.cuda.is_available() from starting the driver, which a child could then not use.
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    theirs = os.environ.get(name)
    os.environ[name] = "1"
    usual = gc.get_threshold()
    gc.set_threshold(_IMPORT_THRESHOLD)
    for module in order.preload:
        importlib.import_module(module)
    # The threshold is put back, unless a preloaded module has chosen its own.
    if gc.get_threshold()[0] == _IMPORT_THRESHOLD:
        gc.set_threshold(usual[0])
    os.environ.pop(name, None)
    if theirs is not None:
        os.environ[name] = theirs
    # Collections would otherwise copy, in every child, each page that holds an imported object.
    gc.freeze()


def _receive_order(owner: socket.socket) -> wire.Warm:
    packet = owner.recv(PACKET_LIMIT)
    if not packet:  # The owner has gone already.
        os._exit(0)
    return msgspec.msgpack.decode(packet, type=wire.Warm)


def _serve(owner: socket.socket, fork_hazard: str, file_limit: int) -> NoReturn:
    """Tell the owner our address, and fork on request. Each fork carries on from the end of the loop."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    address = f"\0otptorch-{secrets.token_hex(8)}"
    listener.bind(address)
    listener.listen(socket.SOMAXCONN)
    with suppress(ConnectionError):  # The loop sees that the owner has gone.
        owner.send(msgspec.msgpack.encode(wire.Warmed(0, address, fork_hazard)))
    server_pid = os.getpid()
    forked = _ForkLoop(owner, listener).serve()
    if forked is None:
        os._exit(0)
    request, fds = forked
    if request.launch is None:
        _become_branch(socket.socket(fileno=fds[0]), fork_hazard, file_limit)
    child.limit_files(file_limit)
    child.become(request.launch, child.Descriptors(*fds), server_pid)


def _become_branch(owner: socket.socket, fork_hazard: str, file_limit: int) -> NoReturn:
    """Turn a new fork into a fork server for the agent at the other end of `owner`."""
    linux.set_name(BRANCH_NAME.encode())
    linux.become_subreaper()
    os.setsid()  # A signal to the group of the server that forked us must not reach us.
    _receive_order(owner)  # Its imports are those that we have inherited.
    _serve(owner, fork_hazard or _stray_thread(), file_limit)  # A module's at-fork hook may have started one.


def main(owner_fd: int, file_limit: int) -> None:
    """The start of a fork server. Each process gets the user's own `file_limit`, in place of the agent's."""
    linux.set_name(b"otp-forkserver")
    linux.become_subreaper()
    linux.set_parent_death_signal(signal.SIGKILL)  # While importing, we cannot watch the owner.
    child.ignore_stop_signals()
    child.limit_files(file_limit)
    owner = socket.socket(fileno=owner_fd)
    order = _receive_order(owner)
    try:
        _preload(order)
    except BaseException as error:
        owner.send(msgspec.msgpack.encode(wire.Warmed(order.id, error=cause_of(error))))
        return
    file_limit = child.limit_files(None)  # A preloaded module may have changed it.
    fork_hazard = _stray_thread() or _started_gpu()
    linux.set_parent_death_signal(0)
    sys.stdout.flush()
    # A blocked signal is kept even while it is ignored, so a stop sent to a fresh fork is not lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, child.STOP_SIGNALS)
    _serve(owner, fork_hazard, file_limit)
