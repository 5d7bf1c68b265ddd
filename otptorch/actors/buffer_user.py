"""The user's side of RDMA buffers: connections to owners, kept for reuse, each serving one task at a time."""

import os
import select
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import trio

from otptorch.actors import buffer_wire as wire
from otptorch.actors.address import DIAL_SECONDS
from otptorch.actors.route import HOLD_SECONDS, OpenDoor, ask, given_contacts
from otptorch.actors.watch import while_it_lives
from otptorch.journal.events import BufferConnected
from otptorch.native import rdma
from otptorch.native.rdma_connection import Address, Connection, Remote
from otptorch.net.blocking import BlockingStream
from otptorch.net.memory import Memory, port_for
from otptorch.net.sockets import Unreachable, connect, cut, is_loopback, tune

T = TypeVar("T")

_IDLE_LIMIT = 64
_HANDSHAKE_TRIES = 8
# After each RDMA failure in a row, transfers keep to TCP for this many seconds. The last value repeats.
_RDMA_PAUSES = (0.0, 10.0, 60.0, 600.0)
# The owner, its port, and the GPU that our own port is nearest to.
_Route = tuple[wire.Door, str, int | None]


class _TurnedAway(ConnectionError):
    """Which a live owner does too, when it has many new connections at once."""


class Visit:
    """A socket to an owner, and beside it an RDMA connection if both ends could make one."""

    def __init__(self, route: _Route, sock: socket.socket) -> None:
        self.route = route
        self.stream = BlockingStream(sock, 0)
        self._connection: Connection | None = None
        self._why_not = ""
        self._rdma_failures = 0
        self._try_rdma_at = 0.0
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
        except rdma.RdmaError:  # The work is over, and the socket is still in step with the owner.
            raise
        except BaseException:
            cut(self.stream.socket)
            with self._working:  # Brief: whatever it waited for has just failed.
                raise

    def ask(self, request: wire.Request, answer: Any = bool) -> Any:
        self.stream.tell(request)
        return self.stream.hear(answer)

    def introduce(self) -> None:
        door, _, _ = self.route
        try:
            self.stream.prove(door.key, wire.PURPOSE, dialled=True)
            self.stream.hear(bool)  # Its word that we have been admitted.
        except ConnectionRefusedError:
            raise ConnectionRefusedError("another process has its port") from None
        except ConnectionError:
            raise _TurnedAway("it hung up") from None

    def _connect_rdma(self) -> None:
        _, nic, gpu = self.route
        if not rdma.is_wanted():
            raise rdma.Unavailable("the user has no RDMA device, or RDMA is turned off there")
        connection = Connection(port_for(gpu))
        answer = self.ask(wire.Connect(nic, connection.address), Address | str)
        if isinstance(answer, str):
            raise rdma.Unavailable(answer)
        connection.connect(answer)
        self._connection = connection

    def _pause_rdma(self, error: rdma.RdmaError) -> None:
        """A link that flapped comes back, but each try at one that is missing costs seconds."""
        if self._connection:
            self._connection.close()
        self._connection = None
        self._why_not = str(error)
        self._try_rdma_at = time.monotonic() + _RDMA_PAUSES[min(self._rdma_failures, len(_RDMA_PAUSES) - 1)]
        self._rdma_failures += 1

    async def _move_by_rdma(self, remote: Remote, memory: Memory, write: bool) -> str | None:
        """Returns our port, or None if the bytes have not all crossed."""
        if self._connection is None and time.monotonic() >= self._try_rdma_at:
            try:
                await self.in_thread(self._connect_rdma)
            except rdma.RdmaError as error:
                self._pause_rdma(error)
        connection = self._connection
        if connection is None:
            return None
        is_pinned = False
        try:
            with memory.pinned(connection.device, incoming=not write) as region:
                is_pinned = True
                await connection.transfer_async(
                    region, remote, write=write, watch=self.stream.socket, flush=write or region.is_on_gpu
                )
        except rdma.RdmaError as error:
            self._why_not = str(error)
            if is_pinned:  # Memory that cannot be pinned says nothing against the connection.
                self._pause_rdma(error)
            return None
        self._rdma_failures = 0
        return str(connection.port)

    async def move(self, ticket: wire.Ticket, memory: Memory, offset: int, *, write: bool) -> str:
        """Returns the transport. After any RDMA failure TCP does it all again, or learns what is wrong."""
        nic = None
        if ticket.remote and memory.size:
            remote = Remote(ticket.remote.address + offset, ticket.remote.key)
            nic = await self._move_by_rdma(remote, memory, write)
        why_not = ticket.why_not or self._why_not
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


async def _way_to(door: wire.Door) -> tuple[str, int]:
    """A loopback address is the controller's, so another host asks the controller for a better one."""
    if not is_loopback(door.host) or not (contacts := given_contacts()):
        return door.host, door.port
    question = OpenDoor(door.host, door.port, door.key)
    way: tuple[str, int] | None = await ask(contacts[0], question, tuple[str, int] | None)
    if way is None:
        raise ConnectionRefusedError("nothing answers at its port on the controller's machine")
    return way


async def open_door(question: OpenDoor, via: str | None) -> tuple[str, int] | None:
    """The controller's part of `_way_to`."""
    if via is None:
        return question.host, question.port
    door = wire.Door("", question.host, question.port, question.key)
    with suppress(ConnectionError):
        async with visiting(door, "", None, wire.REQUEST_SECONDS) as visit:
            return via, await visit.in_thread(partial(visit.ask, wire.Open(via), int))
    return None


async def _dial(door: wire.Door) -> socket.socket:
    """Tries for as long as the network is cut. The caller bounds that."""
    while True:
        with suppress(Unreachable), trio.move_on_after(2 * DIAL_SECONDS):
            tune(sock := await connect(await _way_to(door)))
            return sock
        await trio.sleep(HOLD_SECONDS)


async def _meet(route: _Route, deadline: float, tries: int = _HANDSHAKE_TRIES) -> Visit:
    visit = Visit(route, await _dial(route[0]))
    visit.stream.deadline = deadline
    try:
        await visit.in_thread(visit.introduce)
    except BaseException as error:
        visit.close()
        if not isinstance(error, _TurnedAway) or tries == 1:
            raise
        await trio.sleep(HOLD_SECONDS)
        return await _meet(route, deadline, tries - 1)
    return visit


@asynccontextmanager
async def visiting(door: wire.Door, nic: str, gpu: int | None, seconds: float) -> AsyncIterator[Visit]:
    route, deadline = (door, nic, gpu), time.monotonic() + seconds
    with while_it_lives(*door.watch) if door.watch else nullcontext():
        visit = _take(route) or await _meet(route, deadline)
        visit.stream.deadline = deadline
        try:
            yield visit
        except BaseException:
            visit.close()
            raise
        _keep(visit)
        return
    raise ConnectionAbortedError("its host has gone silent")


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_forget)
