"""The agent: one for each host, mechanism only. It starts, signals and watches what the controller says."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NoReturn

import msgspec
import psutil
import trio

from otptorch.journal.causes import Exited, cause_of
from otptorch.native import linux
from otptorch.native.gpu.discovery import has_gpu
from otptorch.net.streams import Stream
from otptorch.runtime import interfaces, mirror, network, wire
from otptorch.runtime.child import DISMISS_SIGNAL, ignore_stop_signals, limit_files, python_argv
from otptorch.runtime.connection import Connection
from otptorch.runtime.forkserver import PACKET_LIMIT
from otptorch.runtime.reaper import KILL_SECONDS, sweep
from otptorch.runtime.watched import AgentConnection, OomKills, Watched

# What a remote agent runs beside its connection.
Beside = Callable[[AgentConnection], Awaitable[None]]

_WELCOME_SECONDS = 60.0
# Each `env` has a fork server of its own, so children that come and go would leave ever more of them.
_IDLE_SERVERS = 8
# An address that was given out so lately may be about to be used.
_IDLE_SECONDS = 5.0


@dataclass
class _ForkServer:
    process: "subprocess.Popen[bytes]"
    ready: trio.Event = field(default_factory=trio.Event)
    answer: wire.Warmed = field(default_factory=lambda: wire.Warmed(0))
    offered_at: float = 0.0
    is_ending: bool = False
    gone: trio.Event = field(default_factory=trio.Event)

    def end(self) -> None:
        self.is_ending = True
        self.process.kill()


class Agent:
    def __init__(self, stream: Stream, nursery: trio.Nursery) -> None:
        self._connection = Connection[wire.ToAgent, wire.ToController](
            stream, msgspec.msgpack.Decoder(wire.ToAgent).decode
        )
        self._nursery = nursery
        self._servers: dict[bytes, _ForkServer] = {}
        self._processes: dict[int, Watched] = {}
        self._oom_kills = OomKills()
        # Cancelled when the controller lets this host go on purpose.
        self._orphan_grace = trio.CancelScope()
        self._serving = trio.CancelScope()
        self._mirror: tempfile.TemporaryDirectory[str] | None = None
        self._file_limit = limit_files(None)  # It holds six descriptors for each process.

    async def serve(self, address: str, beside: Beside | None, *, is_guess: bool) -> None:
        env = interfaces.variables(network.interface_of(address), is_guess=is_guess)
        name = network.host_name() if beside else socket.gethostname()
        await self._nursery.start(self._watch_signals)
        self._connection.send(wire.Hello(wire.PROTOCOL, name, os.getpid(), has_gpu(), address, env, sys.path))
        if beside:
            self._connection.set_lease(_WELCOME_SECONDS)
            self._nursery.start_soon(beside, self._connection)
        self._nursery.start_soon(self._oom_kills.follow)
        self._nursery.start_soon(self._end_idle_servers)
        with self._serving:
            await self._connection.serve(self._handle)
        with self._orphan_grace:
            async with trio.open_nursery() as nursery:
                for process in self._processes.values():
                    nursery.start_soon(self._end_orphan, process)

    async def follow_controller(self, pid: int) -> None:
        """Notice the death of a controller on this machine, even if a fork of it holds its socket open."""
        with suppress(ProcessLookupError):
            pidfd = linux.pidfd_open(pid)
            await trio.lowlevel.wait_readable(pidfd)
        # The controller's last message may be a dismissal that is still unread.
        self._serving.deadline = trio.current_time() + 1

    async def _end_orphan(self, process: Watched) -> None:
        await process.orphan()
        process.signal(signal.SIGKILL, whole_group=False)

    def _dismiss(self) -> None:
        self._orphan_grace.cancel()
        self._serving.cancel()

    async def outlast_servers(self) -> None:
        """Other agents' processes may be using their grace, and would die with their fork server."""
        while not self._orphan_grace.cancel_called and any(
            server.ready.is_set() and server.process.poll() is None for server in self._servers.values()
        ):
            await trio.sleep(0.02)

    async def end_processes(self) -> None:
        for process in self._processes.values():
            process.signal(signal.SIGKILL, whole_group=False)
        with trio.move_on_after(KILL_SECONDS):
            for process in list(self._processes.values()):
                await process.gone.wait()

    def _handle(self, message: wire.ToAgent) -> None:
        match message:
            case wire.Welcome(lease, is_mutual):
                self._connection.set_lease(lease, enforce=is_mutual)
            case wire.Dismiss():
                self._dismiss()
            case wire.Warm():
                self._nursery.start_soon(self._warm, message)
            case wire.Spawn(id):
                self._processes[id] = Watched(message, self._connection, self._oom_kills)
                self._nursery.start_soon(self._watch, id)
            case wire.Signal(id, signum, whole_group) if id in self._processes:
                self._processes[id].signal(signum, whole_group=whole_group)
            case wire.Tell(ids, payload):
                for id in self._processes.keys() & ids:
                    self._processes[id].outbox.put(payload)
            case wire.Die():
                signal.raise_signal(signal.SIGKILL)
            case wire.Inspect():
                self._nursery.start_soon(self._inspect, message)
            case wire.Compare(id, roots):
                self._nursery.start_soon(self._do, id, partial(mirror.differing, roots))
            case wire.Supply(id):
                self._nursery.start_soon(self._do, id, partial(self._keep_copy, message))
            case wire.Mark(id, folders):
                self._nursery.start_soon(self._do, id, lambda: [mirror.mark(each) for each in folders])

    async def _do(self, id: int, work: Callable[[], list[str]]) -> None:
        """On a thread, since a shared file system may take its time."""
        try:
            done = wire.Done(id, await trio.to_thread.run_sync(work, abandon_on_cancel=True))
        except OSError as error:
            done = wire.Done(id, error=str(error))
        self._connection.send(done)

    def _keep_copy(self, order: wire.Supply) -> list[str]:
        self._mirror = self._mirror or tempfile.TemporaryDirectory(
            "", "otptorch-", ignore_cleanup_errors=True
        )
        mirror.unpack(self._mirror.name, order)
        return [self._mirror.name]

    def drop_copy(self) -> None:
        if self._mirror:
            self._mirror.cleanup()

    async def _watch_signals(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGUSR1, DISMISS_SIGNAL) as signals:
            task_status.started()
            async for signum in signals:
                if signum == DISMISS_SIGNAL:
                    self._dismiss()
                else:
                    self._connection.send(wire.Preempt())

    async def _watch(self, id: int) -> None:
        cause = await self._processes[id].run()
        del self._processes[id]
        self._connection.send(wire.Ended(id, cause))

    async def _inspect(self, order: wire.Inspect) -> None:
        process = self._processes.get(order.process)
        frozen = process is not None and process.frozen
        stack = await process.stack() if process and order.stack else ""
        self._connection.send(wire.Inspected(order.id, frozen, stack))

    async def _warm(self, order: wire.Warm) -> None:
        key = msgspec.msgpack.encode([order.preload, order.env], order="sorted")
        while key in self._servers and self._servers[key].is_ending:
            await self._servers[key].gone.wait()
        try:
            server = self._servers.get(key) or self._start_server(key, order)
        except OSError as error:
            problem = OSError(
                f"Cannot start a warm parent ({error.strerror}). "
                "Check the size of env, and this host's memory and its limits on processes and open files."
            )
            self._connection.send(wire.Warmed(order.id, error=cause_of(problem)))
            return
        await server.ready.wait()
        server.offered_at = trio.current_time()
        self._connection.send(msgspec.structs.replace(server.answer, id=order.id))

    def _start_server(self, key: bytes, order: wire.Warm) -> _ForkServer:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            process = subprocess.Popen(
                python_argv("otptorch.runtime.forkserver:main", theirs.fileno(), self._file_limit),
                env=os.environ | order.env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
            )
            owner = trio.socket.socket(fileno=ours.detach())
        self._servers[key] = server = _ForkServer(process)
        self._nursery.start_soon(self._keep_server, key, owner, order)
        return server

    async def _end_idle_servers(self) -> None:
        while True:
            await trio.sleep(_IDLE_SECONDS)
            lately = trio.current_time() - _IDLE_SECONDS
            quiet = [server for server in self._servers.values() if 0 < server.offered_at < lately]
            if len(quiet) > _IDLE_SERVERS:
                # Asked of the kernel, since other agents on this machine fork from them too.
                with suppress(OSError):  # Out of descriptors.
                    parents = {each.info["ppid"] for each in psutil.process_iter(["ppid"])}
                    idle = [server for server in quiet if server.process.pid not in parents]
                    for server in sorted(idle, key=lambda each: each.offered_at)[:-_IDLE_SERVERS]:
                        server.end()

    async def _keep_server(self, key: bytes, owner: trio.socket.SocketType, order: wire.Warm) -> None:
        server = self._servers[key]
        with owner, suppress(OSError):
            await owner.send(msgspec.msgpack.encode(order))
            if answer := await owner.recv(PACKET_LIMIT):
                server.answer = msgspec.msgpack.decode(answer, type=wire.Warmed)
                server.ready.set()
                await owner.recv(1)
        server.end()
        while server.process.poll() is None:
            await trio.sleep(0.005)
        del self._servers[key]
        server.gone.set()
        if not server.ready.is_set():
            died = Exited(server.process.returncode, f"The warm parent died importing {list(order.preload)}.")
            server.answer = wire.Warmed(order.id, error=died)
            server.ready.set()
        await self.sweep()  # Its processes died with it, and theirs are now ours.

    async def sweep(self, *, servers_too: bool = False) -> None:
        with trio.move_on_after(KILL_SECONDS):
            while sweep([] if servers_too else [server.process.pid for server in self._servers.values()]):
                await trio.sleep(0.002)


async def run(
    stream: Stream,
    address: str,
    beside: Beside | None = None,
    *,
    is_guess: bool = False,
    controller_pid: int | None = None,
) -> None:
    """Serve one controller, and leave nothing running when it has gone.

    `is_guess` says that nobody chose the network of `address`, so the site may know a better one for NCCL.
    `controller_pid` is given if the controller is on this machine.
    """
    async with trio.open_nursery() as nursery:
        agent = Agent(stream, nursery)
        if controller_pid:
            nursery.start_soon(agent.follow_controller, controller_pid)
        try:
            await agent.serve(address, beside, is_guess=is_guess)
        finally:
            with trio.CancelScope(shield=True):
                await agent.end_processes()
        nursery.cancel_scope.cancel()
    await agent.outlast_servers()
    await agent.sweep(servers_too=True)
    agent.drop_copy()


def live(work: Callable[[], Awaitable[None]]) -> NoReturn:
    linux.set_name(b"otp-agent")
    linux.become_subreaper()
    ignore_stop_signals()
    signal.signal(DISMISS_SIGNAL, lambda *_: None)  # Not SIG_IGN, which every process would inherit.
    trio.run(work)
    os._exit(0)


def main(fd: int, controller_pid: int) -> None:
    """The start of an agent on the controller's own machine."""

    async def work() -> None:
        await run(Stream(socket.socket(fileno=fd)), network.loopback(), controller_pid=controller_pid)

    os.set_inheritable(fd, False)
    live(work)
