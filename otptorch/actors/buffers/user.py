"""The user's side of RDMA buffers: connections to owners, kept for reuse, each serving one task at a time.

A transfer goes by RDMA if it can, and the owner's threads take no part in that. After any RDMA failure it is
done again over the socket, which either succeeds or learns that the buffer has been dropped.
"""

import os
import select
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import trio

from otptorch.actors.buffers import wire
from otptorch.actors.caller.route import HOLD_SECONDS, ExposeOwner, ask, given_contacts
from otptorch.actors.caller.watch import while_it_lives
from otptorch.actors.transport.address import DIAL_SECONDS
from otptorch.journal.events import BufferConnected
from otptorch.native import rdma
from otptorch.native.rdma_connection import Connection, QueuePairAddress, Remote
from otptorch.net.blocking import BlockingStream
from otptorch.net.memory import Memory, port_for
from otptorch.net.sockets import Unreachable, connect, cut, is_loopback, tune
from otptorch.tree.budget import Budget

T = TypeVar("T")

# How many connections, to all owners together, are kept for reuse.
_IDLE_LIMIT = 64
# For how many pairs of an owner and a transport we remember that the journal has been told.
_KNOWN_WAYS_LIMIT = 16_384
# How often an owner may hang up during the proofs before it counts as gone. See `_HungUp`.
_HANDSHAKE_RETRIES = 7
# After each RDMA failure in a row, transfers keep to TCP for this many seconds. The last value repeats.
_RDMA_PAUSES = (0.0, 10.0, 60.0, 600.0)


class _PoolKey(NamedTuple):
    """What a connection must match to be reused."""

    owner: wire.OwnerAddress
    # The owner's RDMA port, and the GPU that our own port is nearest to.
    nic: str
    gpu: int | None


class _HungUp(ConnectionError):
    """The owner hung up during the proofs. A live one does that too, when many connect at once."""


class OwnerConnection:
    """A socket to an owner, and beside it an RDMA connection if both ends could make one."""

    def __init__(self, pool_key: _PoolKey, sock: socket.socket) -> None:
        self.pool_key = pool_key
        self.stream = BlockingStream(sock, 0)
        self._rdma: Connection | None = None
        # Why RDMA was last not used, for the journal.
        self._why_not = ""
        self._rdma_failures = 0
        self._try_rdma_at = 0.0
        # Held by the thread that uses the socket. See `in_thread`.
        self._working = threading.Lock()

    @property
    def hung_up(self) -> bool:
        """Whether the kernel knows that the owner has gone."""
        poller = select.poll()
        poller.register(self.stream.socket, select.POLLRDHUP)
        return bool(poller.poll(0))

    def close(self) -> None:
        self.stream.socket.close()
        if self._rdma:
            self._rdma.close()

    async def in_thread(self, work: Callable[[], T]) -> T:
        """Run `work`, which blocks on this connection, in a thread.

        Cancellation cuts the socket and then waits for `work`, which must not touch memory after we return.
        """

        def locked() -> T:
            with self._working:
                return work()

        try:
            return await trio.to_thread.run_sync(locked, abandon_on_cancel=True)
        except rdma.RdmaError:  # The work is over, and the socket is still in step with the owner.
            raise
        except BaseException:
            cut(self.stream.socket)
            # Wait for the thread to let go. That is brief, since cutting the socket has ended its wait.
            with self._working:
                raise

    def ask(self, request: wire.Request, answer: Any = bool) -> Any:
        """Send a request, and return the answer, which is of the type `answer`. It blocks."""
        self.stream.tell(request)
        return self.stream.hear(answer)

    def authenticate(self) -> None:
        """Exchange proofs of the owner's key. It blocks."""
        try:
            self.stream.prove(self.pool_key.owner.key, wire.PURPOSE, dialled=True)
            # The owner confirms that it has admitted us.
            self.stream.hear(bool)
        except ConnectionRefusedError:
            raise ConnectionRefusedError("another process has its port") from None
        except ConnectionError:
            raise _HungUp("it hung up") from None

    def _connect_rdma(self) -> None:
        """Exchange addresses with the owner. It blocks, and raises RdmaError if either end cannot."""
        if not rdma.is_wanted():
            raise rdma.RdmaUnavailable("the user has no RDMA device, or RDMA is turned off there")
        rdma_connection = Connection(port_for(self.pool_key.gpu))
        request = wire.Connect(self.pool_key.nic, rdma_connection.address)
        answer = self.ask(request, QueuePairAddress | str)
        if isinstance(answer, str):
            raise rdma.RdmaUnavailable(answer)
        rdma_connection.connect(answer)
        self._rdma = rdma_connection

    def _pause_rdma(self, error: rdma.RdmaError) -> None:
        """Keep to TCP for a while. RDMA may come back, but each try at a dead link costs seconds."""
        if self._rdma:
            self._rdma.close()
        self._rdma = None
        self._why_not = str(error)
        pause = _RDMA_PAUSES[min(self._rdma_failures, len(_RDMA_PAUSES) - 1)]
        self._try_rdma_at = time.monotonic() + pause
        self._rdma_failures += 1

    async def _move_by_rdma(self, remote: Remote, memory: Memory, write: bool) -> str | None:
        """Try RDMA. Returns the name of our port, or None if the bytes have not all crossed."""
        if self._rdma is None and time.monotonic() >= self._try_rdma_at:
            try:
                await self.in_thread(self._connect_rdma)
            except rdma.RdmaError as error:
                self._pause_rdma(error)
        rdma_connection = self._rdma
        if rdma_connection is None:
            return None
        is_pinned = False
        try:
            with memory.pinned(rdma_connection.device, incoming=not write) as region:
                is_pinned = True
                await rdma_connection.transfer_async(
                    region, remote, write=write, watch=self.stream.socket, flush=write or region.is_on_gpu
                )
        except rdma.RdmaError as error:
            self._why_not = str(error)
            if is_pinned:  # Memory that cannot be pinned says nothing against the connection.
                self._pause_rdma(error)
            return None
        self._rdma_failures = 0
        return str(rdma_connection.port)

    async def move(self, info: wire.BufferInfo, memory: Memory, offset: int, *, write: bool) -> str:
        """Read or write the buffer, and return the transport. If RDMA fails, TCP does it all again."""
        nic = None
        if info.remote and memory.size:
            remote = Remote(info.remote.address + offset, info.remote.key)
            nic = await self._move_by_rdma(remote, memory, write)
        transport = "rdma"
        why_not = None
        if nic is None:
            transport = "tcp"
            why_not = info.why_not or self._why_not
            await self.in_thread(partial(self._move_by_tcp, info.id, memory, offset, write))
        if memory.size and _is_new_way(info.owner, transport):
            event = BufferConnected(info.owner.name, wire.own_name(), transport, nic, why_not)
            if not wire.record(event):
                await self.in_thread(partial(self.ask, wire.RecordEvent(event)))
        return transport

    def _move_by_tcp(self, id: int, memory: Memory, offset: int, write: bool) -> None:
        stream = self.stream
        if not self.ask(wire.Move(id, offset, memory.size, write, stream.deadline - time.monotonic())):
            raise ConnectionAbortedError("it was dropped")
        with memory.on_host(incoming=not write) as view:
            if write:
                stream.send(view)
            else:
                stream.fill(view)
        stream.hear(bool)


_idle: list[OwnerConnection] = []  # The most recently used comes last.
# The ways by which this process has reached owners, oldest first. The journal hears of each once.
_known_ways: dict[tuple[wire.OwnerAddress, str], None] = {}
_lock = threading.Lock()


def _is_new_way(owner: wire.OwnerAddress, transport: str) -> bool:
    """Each restart of an owner gives it a new address, so the oldest ways are forgotten."""
    with _lock:
        is_new = (owner, transport) not in _known_ways
        _known_ways[owner, transport] = None
        if len(_known_ways) > _KNOWN_WAYS_LIMIT:
            del _known_ways[next(iter(_known_ways))]
    return is_new


def _take(pool_key: _PoolKey) -> OwnerConnection | None:
    """The most recently used idle connection that fits, and whose owner has not hung up."""
    with _lock:
        for connection in _idle[::-1]:
            if connection.pool_key == pool_key:
                _idle.remove(connection)
                if not connection.hung_up:
                    return connection
                connection.close()
    return None


def _keep(connection: OwnerConnection) -> None:
    """Put a connection back for reuse, and close the oldest if there are too many."""
    with _lock:
        _idle.append(connection)
        if len(_idle) > _IDLE_LIMIT:
            _idle.pop(0).close()


async def _reachable_address(owner: wire.OwnerAddress) -> tuple[str, int]:
    """A loopback address is the controller's, so another host asks the controller for a better one."""
    contacts = given_contacts()
    if not is_loopback(owner.host) or not contacts:
        return owner.host, owner.port
    question = ExposeOwner(owner.host, owner.port, owner.key)
    way: tuple[str, int] | None = await ask(contacts[0], question, tuple[str, int] | None)
    if way is None:
        raise ConnectionRefusedError("nothing answers at its port on the controller's machine")
    return way


async def expose_owner(question: ExposeOwner, via: str | None) -> tuple[str, int] | None:
    """The controller's part of `_reachable_address`."""
    if via is None:
        return question.host, question.port
    owner = wire.OwnerAddress("", question.host, question.port, question.key)
    with suppress(ConnectionError):
        async with connected_to(owner, "", None, wire.REQUEST_SECONDS) as connection:
            return via, await connection.in_thread(partial(connection.ask, wire.OpenPort(via), int))
    return None


async def _dial(owner: wire.OwnerAddress) -> socket.socket:
    """Connect to the owner, trying for as long as the network is cut. The caller's deadline bounds that."""
    while True:
        with suppress(Unreachable), trio.move_on_after(2 * DIAL_SECONDS):
            sock = await connect(await _reachable_address(owner))
            tune(sock)
            return sock
        await trio.sleep(HOLD_SECONDS)


async def _connect(pool_key: _PoolKey, deadline: float) -> OwnerConnection:
    """A new connection to the owner, on which both ends have proved themselves."""
    retries = Budget(allowed=_HANDSHAKE_RETRIES)
    while True:
        connection = OwnerConnection(pool_key, await _dial(pool_key.owner))
        connection.stream.deadline = deadline
        try:
            await connection.in_thread(connection.authenticate)
            return connection
        except BaseException as error:
            connection.close()
            if not isinstance(error, _HungUp) or not retries.spend():
                raise
        await trio.sleep(HOLD_SECONDS)


@asynccontextmanager
async def connected_to(
    owner: wire.OwnerAddress, nic: str, gpu: int | None, seconds: float
) -> AsyncIterator[OwnerConnection]:
    """A connection that is the block's alone, for `seconds`. It is kept for reuse unless the block raises.

    `nic` is the owner's RDMA port and `gpu` is where our side of the transfer lies. Raises ConnectionError
    if the owner has ended or its host is lost.
    """
    pool_key = _PoolKey(owner, nic, gpu)
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        if owner.watch:
            stack.enter_context(while_it_lives(*owner.watch))
        connection = _take(pool_key) or await _connect(pool_key, deadline)
        connection.stream.deadline = deadline
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        _keep(connection)
        return
    raise ConnectionAbortedError("its host has gone silent")


def _forget() -> None:
    """A fork must not use its parent's connections, or the two would take each other's answers."""
    global _lock
    _lock = threading.Lock()
    while _idle:
        _idle.pop().close()


os.register_at_fork(after_in_child=_forget)
