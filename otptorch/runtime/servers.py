"""An agent's fork servers: one for each set of imports, started when first needed and again if it is lost.

A server is either a new interpreter that is the agent's child, or a *branch*: a fork of a server that another
agent on this machine holds. A branch shares that server's memory, but belongs to this agent alone, and lives
on if that server or its agent dies.
"""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import msgspec
import psutil
import trio

from otptorch.journal.causes import Cause, Exited, cause_of
from otptorch.native import linux
from otptorch.runtime import wire
from otptorch.runtime.child import python_argv
from otptorch.runtime.forkserver import BRANCH_NAME, PACKET_LIMIT
from otptorch.runtime.lifeline import SERVER_DIED, Lifeline, waiting_on_server
from otptorch.runtime.reaper import KILL_SECONDS, sweep

# How many servers without processes are kept. Each `env` has a server of its own, so children that come and
# go would otherwise leave ever more of them.
_IDLE_SERVERS = 8
# A server is not idle for this long after its address was given out, since a request may be on its way.
_IDLE_SECONDS = 5.0
# Importing torch from a busy shared file system can take many minutes.
_IMPORT_SECONDS = 3600.0
# From when a server's sockets close until the kernel reports its death, on a very busy host.
_DYING_SECONDS = 5.0


@dataclass
class _ServerHandle:
    """One fork server, from the first request for it until it is `gone`."""

    pid: int = 0
    pidfd: int | None = None
    # What to tell the controller, once `ready` is set: the server's address, or why there is none.
    answer: wire.Warmed = field(default_factory=lambda: wire.Warmed(0))
    ready: trio.Event = field(default_factory=trio.Event)
    # When its address was last given out, or 0 if it never has been.
    offered_at: float = 0.0
    is_ending: bool = False
    gone: trio.Event = field(default_factory=trio.Event)

    def kill(self) -> None:
        self.is_ending = True
        if self.pidfd is not None:
            with suppress(ProcessLookupError):
                linux.pidfd_send_signal(self.pidfd, signal.SIGKILL)

    def refuse(self, cause: Cause) -> None:
        """Answer those who still wait for this server."""
        if not self.ready.is_set():
            self.answer = wire.Warmed(0, error=cause)
            self.ready.set()


class ForkServers:
    """Owns an agent's fork servers, and kills the orphans that the agent adopts.

    `file_limit` is the user's own limit on open files, which each process gets back.
    """

    def __init__(self, nursery: trio.Nursery, file_limit: int) -> None:
        self._nursery = nursery
        self._file_limit = file_limit
        # By their imports and environment.
        self._servers: dict[bytes, _ServerHandle] = {}
        nursery.start_soon(self._end_idle_servers)
        nursery.start_soon(self._sweep_after_each_death)

    async def warm(self, order: wire.Warm) -> wire.Warmed:
        """Find or start the server for this order, and wait until it can fork."""
        key = msgspec.msgpack.encode([order.preload, order.env], order="sorted")
        while key in self._servers and self._servers[key].is_ending:
            await self._servers[key].gone.wait()
        if key not in self._servers:
            if order.only_existing:
                return wire.Warmed(order.id)
            self._servers[key] = _ServerHandle()
            self._nursery.start_soon(self._hold, key, order)
        server = self._servers[key]
        await server.ready.wait()
        server.offered_at = trio.current_time()
        return msgspec.structs.replace(server.answer, id=order.id)

    async def wait_until_gone(self, address: str) -> None:
        """Give the server at this address, which seems to be dying, a moment to finish."""
        dying = [server for server in self._servers.values() if server.answer.address == address]
        with trio.move_on_after(_DYING_SECONDS):
            for server in dying:
                await server.gone.wait()

    async def _hold(self, key: bytes, order: wire.Warm) -> None:
        """See one server from its start to its end. Cancellation kills it."""
        server = self._servers[key]
        try:
            if order.branch_from:
                await self._hold_branch(server, order)
            else:
                await self._hold_child(server, order)
        except ConnectionError:
            server.refuse(SERVER_DIED)
        except OSError as error:
            problem = OSError(
                f"Cannot start a warm parent ({error.strerror or error}). "
                "Check the size of env, and this host's memory and its limits on processes and open files."
            )
            server.refuse(cause_of(problem))
        finally:
            del self._servers[key]
            server.gone.set()
        await self.sweep()  # Its processes died with it, and we have adopted their descendants.

    async def _hold_child(self, server: _ServerHandle, order: wire.Warm) -> None:
        """Start a server in a new interpreter, and return when it is dead."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, ExitStack() as owned:
            with theirs:
                process = subprocess.Popen(
                    python_argv("otptorch.runtime.forkserver:main", theirs.fileno(), self._file_limit),
                    env=os.environ | order.env,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                )
            server.pid = process.pid
            pidfd = linux.pidfd_open(process.pid)
            owned.callback(os.close, pidfd)
            await self._serve(server, pidfd, ours, order)
        returncode = process.poll() or 1
        server.refuse(Exited(returncode, f"The warm parent died importing {list(order.preload)}."))

    async def _hold_branch(self, server: _ServerHandle, order: wire.Warm) -> None:
        """Have another agent's server fork a branch for us, and return when the branch is dead."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, ExitStack() as owned:
            with theirs:
                lifeline = Lifeline()
                owned.callback(lifeline.close)
                await lifeline.fork(order.branch_from, None, [theirs.fileno()])
            server.pid = lifeline.pid
            await self._serve(server, lifeline.pidfd, ours, order)
        server.refuse(SERVER_DIED)

    async def _serve(self, server: _ServerHandle, pidfd: int, sock: socket.socket, order: wire.Warm) -> None:
        """Send the order, publish the answer, and return when the server is dead."""
        server.pidfd = pidfd
        owner = trio.socket.socket(fileno=sock.detach())
        try:
            with owner, suppress(OSError):
                async with waiting_on_server(server.pid, _IMPORT_SECONDS):
                    await owner.send(msgspec.msgpack.encode(order))
                    answer = await owner.recv(PACKET_LIMIT)
                if answer:
                    server.answer = msgspec.msgpack.decode(answer, type=wire.Warmed)
                    server.ready.set()
                    if not server.answer.error:
                        await trio.lowlevel.wait_readable(pidfd)
        finally:
            server.kill()
            with trio.move_on_after(KILL_SECONDS, shield=True):
                await trio.lowlevel.wait_readable(pidfd)
            server.pidfd = None

    async def _end_idle_servers(self) -> None:
        """Of the servers that have no processes, keep only those that were used last."""
        while True:
            await trio.sleep(_IDLE_SECONDS)
            lately = trio.current_time() - _IDLE_SECONDS
            quiet = [server for server in self._servers.values() if 0 < server.offered_at < lately]
            if len(quiet) <= _IDLE_SERVERS:
                continue
            # The kernel is asked who has children, since other agents' branches are among them.
            with suppress(OSError):  # Out of descriptors.
                parents = {each.info["ppid"] for each in psutil.process_iter(["ppid"])}
                idle = [server for server in quiet if server.pid not in parents]
                idle.sort(key=lambda server: server.offered_at)
                for server in idle[:-_IDLE_SERVERS]:
                    server.kill()

    async def _sweep_after_each_death(self) -> None:
        """A branch that we have adopted may die at any time, and leave us what its processes had started."""
        with trio.open_signal_receiver(signal.SIGCHLD) as deaths:
            async for _ in deaths:
                await self.sweep()

    async def sweep(self) -> None:
        """Kill and reap every child of the agent, except for its servers and other agents' live branches."""
        with trio.move_on_after(KILL_SECONDS), suppress(OSError):  # Out of descriptors.
            while sweep({server.pid for server in self._servers.values()}, spare_named=BRANCH_NAME):
                await trio.sleep(0.002)
