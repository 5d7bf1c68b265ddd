"""The user's side of RDMA buffers: connections to owners, kept for reuse, each serving one task at a time."""

import os
import select
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import trio

from otptorch.actors import buffer_wire as wire
from otptorch.journal.events import BufferConnected
from otptorch.native import rdma
from otptorch.native.rdma_connection import Address, Connection, Remote
from otptorch.native.rdma_memory import Memory, port_for
from otptorch.native.rdma_stream import Stream

T = TypeVar("T")

_IDLE_LIMIT = 64
# The owner, its port, and the GPU that our own port is nearest to.
_Route = tuple[wire.Door, str, int | None]


class Visit:
    """A socket to an owner, and beside it an RDMA connection if both ends could make one."""

    def __init__(self, route: _Route, sock: socket.socket) -> None:
        self.route = route
        self.stream = Stream(sock, 0)
        self._connection: Connection | None = None
        self._why_not = ""
        self._working = threading.Lock()

    @property
    def hung_up(self) -> bool:
        poller = select.poll()
        poller.register(self.stream.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.stream.socket.close()
        if self._connection:
            self._connection.close()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Cancellation cuts the socket and waits for `work`, which must not touch memory after we return."""

        def locked() -> T:
            with self._working:
                return work()

        try:
            return await trio.to_thread.run_sync(locked, abandon_on_cancel=True)
        except BaseException:
            with suppress(OSError):
                self.stream.socket.shutdown(socket.SHUT_RDWR)
            with self._working:  # Brief: whatever it waited for has just failed.
                raise

    def ask(self, request: wire.Request, answer: Any = bool) -> Any:
        self.stream.tell(request)
        return self.stream.hear(answer)

    def introduce(self) -> None:
        door, nic, gpu = self.route
        if not self.stream.is_trusted(door.key, ours=b"user", theirs=b"owner"):
            raise ConnectionRefusedError("another process has its port")
        if not nic:
            return
        if not rdma.is_wanted():
            self._why_not = "the user has no RDMA device, or OTPTORCH_RDMA is off"
            return
        try:
            connection = Connection(port_for(gpu))
            if isinstance(answer := self.ask(wire.Connect(nic, connection.address), Address | str), str):
                self._why_not = answer
            else:
                connection.connect(answer)
                self._connection = connection
        except rdma.RdmaError as error:
            self._why_not = str(error)

    async def move(self, ticket: wire.Ticket, memory: Memory, offset: int, *, write: bool) -> str:
        """Returns the transport. After any RDMA failure TCP does it all again, or learns what is wrong."""
        why_not, nic = ticket.why_not or self._why_not, None
        if (connection := self._connection) and ticket.remote and memory.size:
            remote = Remote(ticket.remote.address + offset, ticket.remote.key)
            try:
                with memory.pinned(connection.device, incoming=not write) as region:
                    self._connection = None  # Only a transfer that fails spoils it, not memory we cannot pin.
                    await connection.transfer_async(region, remote, write=write)
                    self._connection, nic = connection, str(connection.port)
            except rdma.RdmaError as error:
                why_not = self._why_not = str(error)
        if nic is None:
            await self.in_thread(partial(self._move_by_tcp, ticket.id, memory, offset, write))
        transport = "rdma" if nic else "tcp"
        if memory.size and (ticket.door, transport) not in _recorded:
            _recorded.add((ticket.door, transport))
            event = BufferConnected(
                ticket.door.name, wire.own_name(), transport, nic, None if nic else why_not
            )
            if not wire.record(event):
                await self.in_thread(partial(self.ask, wire.Record(event)))
        return transport

    def _move_by_tcp(self, id: int, memory: Memory, offset: int, write: bool) -> None:
        stream = self.stream
        if not self.ask(wire.Move(id, offset, memory.size, write, stream.deadline - time.monotonic())):
            raise ConnectionAbortedError("it was dropped")
        with memory.on_host(incoming=not write) as view:
            (stream.send if write else stream.fill)(view)
        stream.hear(bool)


_idle: list[Visit] = []  # The most recently used comes last.
_recorded: set[tuple[wire.Door, str]] = set()
_lock = threading.Lock()


def _take(route: _Route) -> Visit | None:
    with _lock:
        while found := next((visit for visit in reversed(_idle) if visit.route == route), None):
            _idle.remove(found)
            if not found.hung_up:
                return found
            found.close()
    return None


def _keep(visit: Visit) -> None:
    with _lock:
        _idle.append(visit)
        if len(_idle) > _IDLE_LIMIT:
            _idle.pop(0).close()


async def _dial(door: wire.Door) -> socket.socket:
    with trio.socket.socket(socket.AF_INET6 if ":" in door.host else socket.AF_INET) as connecting:
        connecting.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await connecting.connect((door.host, door.port))
        return socket.socket(fileno=os.dup(connecting.fileno()))


@asynccontextmanager
async def visiting(door: wire.Door, nic: str, gpu: int | None, seconds: float) -> AsyncIterator[Visit]:
    route = door, nic, gpu
    known = _take(route)
    visit = known or Visit(route, await _dial(door))
    visit.stream.deadline = time.monotonic() + seconds
    try:
        if not known:
            await visit.in_thread(visit.introduce)
        yield visit
    except BaseException:
        visit.close()
        raise
    _keep(visit)


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_forget)
