"""An agent's connection to a fork server for one fork, and the bound on every wait for such a server."""

import errno
import os
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import msgspec
import psutil
import trio

from otptorch.journal.causes import Exited, LostHost
from otptorch.net.sockets import peer_pid
from otptorch.runtime import wire
from otptorch.runtime.forkserver import PACKET_LIMIT, ForkRequest, ProcessStatus
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.tree.exceptions import unwrapped

# The cause for a process that dies with its fork server, or that waited for one which died.
SERVER_DIED = LostHost("its warm parent, the fork server, died")
SERVER_DIED_BEFORE_FORK = Exited(1, "Its warm parent died before it could fork.")

_FORK_SECONDS = 60.0
# A fork server may spend KILL_SECONDS on a process's descendants before it sends the status.
_STATUS_SECONDS = KILL_SECONDS + 10
# A server that the kernel shows as stopped gets only this long. A profiler stops it for much less.
_STOPPED_SECONDS = 1.0
_TICK_SECONDS = 0.25


@asynccontextmanager
async def waiting_on_server(pid: int, seconds: float) -> AsyncIterator[None]:
    """Kill this fork server if the block takes more than `seconds`, or if the server is frozen.

    Its sockets then close, which ends the block's wait, and the next request starts another server. If even
    that does not end the block, this raises ConnectionError.
    """

    async def watch() -> None:
        if await _is_overdue(pid, seconds):
            with suppress(psutil.Error):
                psutil.Process(pid).kill()
        await trio.sleep(KILL_SECONDS)
        raise ConnectionAbortedError("the fork server does not answer")

    with unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch)
            yield
            nursery.cancel_scope.cancel()


async def _is_overdue(pid: int, seconds: float) -> bool:
    """Wait until the server is overdue or frozen (True), or has gone (False).

    Time is counted in ticks and not by the clock, so that a pause of our own is not held against the server.
    """
    waited = 0.0
    stopped_for = 0.0
    while waited < seconds and stopped_for < _STOPPED_SECONDS:
        await trio.sleep(_TICK_SECONDS)
        waited += _TICK_SECONDS
        try:
            status = psutil.Process(pid).status()
        except psutil.NoSuchProcess:
            return False
        except OSError:  # We are out of descriptors, which is not the server's fault.
            continue
        if status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            stopped_for += _TICK_SECONDS
        else:
            stopped_for = 0.0
    return True


class Lifeline:
    """Holds one fork. The fork server kills that process if this is closed before it has ended."""

    def __init__(self) -> None:
        self.pid = 0
        self.pidfd = -1
        self._socket = trio.socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server_pid = 0

    def close(self) -> None:
        self._socket.close()
        if self.pidfd >= 0:
            os.close(self.pidfd)
            self.pidfd = -1

    async def fork(self, server: str, launch: wire.LaunchSpec | None, fds: Sequence[int]) -> None:
        """Have the server at this address fork a process, or with no `launch` a branch server.

        Raises ConnectionError if the server is dead or frozen, and another OSError if it cannot fork.
        """
        await self._socket.connect(server)
        with socket.socket(fileno=os.dup(self._socket.fileno())) as raw:  # Trio has no send_fds.
            self._server_pid = peer_pid(raw)
            socket.send_fds(raw, [msgspec.msgpack.encode(ForkRequest(launch))], fds)
            async with waiting_on_server(self._server_pid, _FORK_SECONDS):
                await trio.lowlevel.wait_readable(raw)
            packet, received, _, _ = socket.recv_fds(raw, PACKET_LIMIT, 1)
        if not packet:
            raise OSError(
                "The warm parent could not fork. Check this host's memory and its limit on processes."
            )
        if not received:  # The kernel drops a descriptor that there is no room for.
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        self.pid = msgspec.msgpack.decode(packet, type=int)
        self.pidfd = received[0]

    async def status(self) -> ProcessStatus | None:
        """Wait for the end of the process and its descendants. None means that the fork server was lost.

        A process dies with its fork server, so its own end comes first in either case.
        """
        await trio.lowlevel.wait_readable(self.pidfd)
        with suppress(ConnectionError):
            async with waiting_on_server(self._server_pid, _STATUS_SECONDS):
                packet = await self._socket.recv(PACKET_LIMIT)
            if packet:
                return msgspec.msgpack.decode(packet, type=ProcessStatus)
        return None
