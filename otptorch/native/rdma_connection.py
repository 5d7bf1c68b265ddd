"""A reliable connection to one peer, for reads and writes of any size."""

import secrets
import select
import socket
import threading
import time
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple

import trio

from otptorch.native import rdma
from otptorch.native.rdma_errors import RdmaError, Stalled

if TYPE_CHECKING:
    from otptorch.native.verbs import Region

# Small enough that even a slow link completes one well within STALL_SECONDS.
_PIECE_BYTES = 4 << 20
STALL_SECONDS = 30.0


class Address(NamedTuple):
    """What each end must learn about the other, by some other way, before they can connect."""

    number: int
    lid: int
    gid: bytes
    psn: int
    mtu: int
    reads_at_once: int


class Remote(NamedTuple):
    """A place in a peer's region."""

    address: int
    key: int


class Connection:
    """A transfer that fails, is cancelled or runs out of time closes it: nothing is left in flight."""

    def __init__(self, port: rdma.Port) -> None:
        self.port = port
        self.device = rdma.open_device(port.device)
        if (gid := port.gid) is None:
            raise rdma.Unavailable(f"{port} {port.problem}.")
        from otptorch.native import verbs

        self._pair = verbs.QueuePair(self.device, port.number)
        self._depth = verbs.QUEUE_DEPTH
        self._gid_index = gid.index
        self._busy = threading.Lock()
        psn = secrets.randbits(24)  # So that packets of an earlier queue pair with this number do not fit.
        self.address = Address(
            self._pair.number, port.lid, gid.address.packed, psn, port.mtu, self.device.reads_at_once
        )

    def connect(self, peer: Address) -> None:
        """Both ends must have done this before either transfers."""
        self._pair.connect(
            number=peer.number,
            lid=peer.lid,
            gid=peer.gid,
            gid_index=self._gid_index,
            mtu=min(peer.mtu, self.address.mtu),
            send_psn=self.address.psn,
            receive_psn=peer.psn,
            reads_at_once=min(peer.reads_at_once, self.address.reads_at_once),
            traffic_class=rdma.setting("OTPTORCH_RDMA_TRAFFIC_CLASS") or 0,
        )

    def close(self) -> None:
        self._pair.close()

    def transfer(
        self,
        region: "Region",
        remote: Remote,
        *,
        write: bool,
        deadline: float,
        watch: socket.socket | None = None,
    ) -> None:
        """Fill the region from `remote`, or write it there, by `deadline` on time.monotonic's clock.

        If the socket `watch` is shut at either end, this stops at once with ConnectionResetError.
        """
        poller = select.poll()
        poller.register(self._pair, select.POLLIN)
        if watch is not None:
            poller.register(watch, select.POLLRDHUP)
        with closing(self._steps(region, remote, write)) as steps:
            for patience in steps:
                if (left := deadline - time.monotonic()) <= 0:
                    raise Stalled(f"An RDMA transfer on {self.port} missed its deadline. Allow it more time.")
                if any(fd != self._pair.fileno() for fd, _ in poller.poll(1000 * min(patience, left))):
                    raise ConnectionResetError("the peer went away in the middle of an RDMA transfer")

    async def transfer_async(self, region: "Region", remote: Remote, *, write: bool) -> None:
        """The same for Trio, whose cancel scopes give the deadline."""
        await trio.lowlevel.checkpoint()
        with closing(self._steps(region, remote, write)) as steps:
            for patience in steps:
                with trio.move_on_after(patience):
                    await trio.lowlevel.wait_readable(self._pair.fileno())

    def _steps(self, region: "Region", remote: Remote, write: bool) -> Generator[float, None, None]:
        """Keeps the queue full. Yields how long to wait, at most, for a completion."""
        if not self._busy.acquire(blocking=False):
            raise RdmaError("This connection is in the middle of a transfer. Give each task its own.")
        piece = min(_PIECE_BYTES, self.port.largest_message)
        offset, in_flight, progress_at = 0, 0, time.monotonic()
        try:
            while offset < region.size or in_flight:
                while offset < region.size and in_flight < self._depth:
                    size = min(piece, region.size - offset)
                    self._pair.post(region, offset, size, remote.address + offset, remote.key, write=write)
                    offset, in_flight = offset + size, in_flight + 1
                if completed := self._pair.poll():
                    in_flight, progress_at = in_flight - completed, time.monotonic()
                elif (patience := progress_at + STALL_SECONDS - time.monotonic()) > 0:
                    yield patience
                else:
                    raise Stalled(f"{self.port} moved nothing for {STALL_SECONDS:g} s. Check the fabric.")
        finally:
            if offset < region.size or in_flight:
                self.close()
            self._busy.release()
