"""A reliable connection to one peer, for reads and writes of any size."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

import trio

from otptorch.native import rdma, rdma_settings
from otptorch.native.rdma_errors import RdmaError, Stalled

if TYPE_CHECKING:
    from otptorch.native.verbs import Region

# Small enough that even a slow link completes one well within STALL_SECONDS.
_PIECE_BYTES = 4 << 20
# A transfer that moves nothing is given up after this long, or once the NIC's own retries are surely over.
STALL_SECONDS = 30.0
# A path that has never carried a byte is more likely missing than congested, and TCP is waiting to be used.
# So a connection's first piece is small, and gets time for one retry at NCCL's default ACK timeout.
FIRST_CONTACT_SECONDS = 5.0
_FIRST_PIECE_BYTES = 4096

# A transfer as its waits: each is a descriptor, and the most seconds to wait for it to become readable.
_Waits = Generator[tuple[int, float], None, None]


class QueuePairAddress(NamedTuple):
    """What each end must learn about the other, by some other way, before they can connect."""

    number: int
    lid: int
    gid: bytes
    psn: int
    mtu: int
    reads_at_once: int
    link: str


class Remote(NamedTuple):
    """A place in a peer's region."""

    address: int
    key: int


class _TransferLimits(NamedTuple):
    """The size of a piece, how many may be in flight, and how long none need complete."""

    piece_bytes: int
    depth: int
    stall_seconds: float


class Connection:
    """One end of an RDMA connection. It owns a queue pair, and does one transfer at a time.

    Send the peer `address`, and `connect` to the peer's. A transfer that fails, is cancelled or runs out of
    time closes the connection, so that nothing is left in flight.
    """

    def __init__(self, port: rdma.Port) -> None:
        self.port = port
        self.device = rdma.open_device(port.device)
        gid = port.gid
        if gid is None:
            raise rdma.RdmaUnavailable(f"{port} {port.problem}.")
        from otptorch.native import verbs

        self._path = rdma_settings.path_settings()
        self._pair = verbs.QueuePair(self.device, port.number, self._path.pkey_index)
        self._depth = verbs.QUEUE_DEPTH
        self._gid_index = gid.index
        self._busy = threading.Lock()
        self._has_made_contact = False
        # A second queue pair, connected to itself, through which this NIC reads its own host's memory.
        self._loopback: Connection | None = None
        psn = secrets.randbits(24)  # So that packets of an earlier queue pair with this number do not fit.
        self.address = QueuePairAddress(
            number=self._pair.number,
            lid=port.lid,
            gid=gid.address.packed,
            psn=psn,
            mtu=port.mtu,
            reads_at_once=self.device.reads_at_once,
            link=port.link,
        )

    def connect(self, peer: QueuePairAddress) -> None:
        """Both ends must have done this before either transfers."""
        if peer.link != self.port.link:
            raise rdma.RdmaUnavailable(
                f"{self.port} is on {self.port.link}, and the peer's port is on {peer.link}. "
                "Name the devices of one fabric in NCCL_IB_HCA or OTPTORCH_RDMA."
            )
        self._pair.connect(
            number=peer.number,
            lid=peer.lid,
            gid=peer.gid,
            gid_index=self._gid_index,
            mtu=min(peer.mtu, self.address.mtu),
            send_psn=self.address.psn,
            receive_psn=peer.psn,
            reads_at_once=min(peer.reads_at_once, self.address.reads_at_once),
            traffic_class=self._path.traffic_class,
            service_level=self._path.service_level,
            ack_timeout=self._path.ack_timeout,
            retries=self._path.retries,
        )

    def close(self) -> None:
        self._pair.close()
        if self._loopback:
            self._loopback.close()

    def transfer(
        self,
        region: "Region",
        remote: Remote,
        *,
        write: bool,
        deadline: float,
        watch: socket.socket | None = None,
        flush: bool = False,
    ) -> None:
        """Fill the region from `remote`, or write it there, by `deadline` on time.monotonic's clock.

        If the socket `watch` is shut at either end, this stops at once with ConnectionResetError.

        A NIC reports a transfer as complete when its last bytes may still be on their way over PCI: to a
        GPU, or to the memory of the peer. With `flush`, this returns only once they have arrived. It reads
        the last byte back, which cannot overtake them, so the target must be open to remote reads.
        """
        with closing(self._steps(region, remote, write, flush)) as steps:
            for fd, patience in steps:
                left = deadline - time.monotonic()
                if left <= 0:
                    raise Stalled(f"An RDMA transfer on {self.port} missed its deadline. Allow it more time.")
                with _watching(fd, watch) as poller:
                    poller.poll(min(patience, left))

    async def transfer_async(
        self,
        region: "Region",
        remote: Remote,
        *,
        write: bool,
        watch: socket.socket | None = None,
        flush: bool = False,
    ) -> None:
        """The same for Trio, whose cancel scopes give the deadline."""
        await trio.lowlevel.checkpoint()
        with closing(self._steps(region, remote, write, flush)) as steps:
            for fd, patience in steps:
                with _watching(fd, watch) as poller, trio.move_on_after(patience):
                    await trio.lowlevel.wait_readable(poller.fileno())

    def _steps(self, region: "Region", remote: Remote, write: bool, flush: bool) -> _Waits:
        """A whole transfer, which yields its waits so that threads and Trio can both drive it."""
        if not self._busy.acquire(blocking=False):
            raise RdmaError("This connection is in the middle of a transfer. Give each task its own.")
        try:
            yield from self._move(region, remote, write)
            if flush and write:
                yield from self._read_byte(Remote(remote.address + region.size - 1, remote.key))
            elif flush:
                if self._loopback is None:
                    self._loopback = Connection(self.port)
                    self._loopback.connect(self._loopback.address)
                yield from self._loopback._read_byte(Remote(region.address + region.size - 1, region.key))
        except BaseException:
            self.close()
            raise
        finally:
            self._busy.release()

    def _read_byte(self, remote: Remote) -> _Waits:
        """Read one byte and discard it. The read cannot overtake earlier writes, so it is a flush."""
        # After a failure the queue pair holds this region until it is closed, and then frees it.
        scratch = self.device.register(bytearray(1))
        yield from self._move(scratch, remote, write=False)
        scratch.close()

    def _move(self, region: "Region", remote: Remote, write: bool) -> _Waits:
        """Keeps the queue full until all of the region has crossed."""
        offset = 0
        in_flight = 0
        progress_at = time.monotonic()
        while offset < region.size or in_flight:
            limits = self._limits()
            while offset < region.size and in_flight < limits.depth:
                size = min(limits.piece_bytes, region.size - offset)
                self._pair.post(region, offset, size, remote.address + offset, remote.key, write=write)
                offset += size
                in_flight += 1
            completed = self._pair.poll()
            if completed:
                in_flight -= completed
                progress_at = time.monotonic()
                self._has_made_contact = True
                continue
            patience = progress_at + limits.stall_seconds - time.monotonic()
            if patience <= 0:
                raise Stalled(
                    f"{self.port} moved nothing for {limits.stall_seconds:.3g} s. Check the fabric."
                )
            yield self._pair.fileno(), patience

    def _limits(self) -> _TransferLimits:
        if not self._has_made_contact:
            return _TransferLimits(_FIRST_PIECE_BYTES, 1, FIRST_CONTACT_SECONDS)
        stall_seconds = max(STALL_SECONDS, 1.25 * self._path.retry_seconds)
        return _TransferLimits(min(_PIECE_BYTES, self.port.largest_message), self._depth, stall_seconds)


@contextmanager
def _watching(fd: int, watch: socket.socket | None) -> Iterator[select.epoll]:
    """Something to wait on, until `fd` is readable or `watch` is shut. The latter raises afterwards."""
    with select.epoll() as poller:
        poller.register(fd, select.EPOLLIN)
        if watch is not None:
            poller.register(watch, select.EPOLLRDHUP)
        yield poller
        if any(ready != fd for ready, _ in poller.poll(0)):
            raise ConnectionResetError("the peer went away in the middle of an RDMA transfer")
