"""RDMA beside a stream whose ends have proved themselves, for a series of pieces that go one way.

The receiver reads, so nobody can ever write to a sender. For each piece:

    sender:   registers it, and offers its place (or None, if it cannot)
    receiver: reads it, and answers "taken", "declined" (only this piece failed) or "closed" (RDMA failed)
    sender:   closes the region

So a piece is open only until the receiver has it, and both ends always agree whether it crossed here. If it
did not, the caller sends it another way.
"""

import logging
from contextlib import ExitStack
from typing import Literal

from otptorch.native import rdma
from otptorch.native.rdma_connection import Connection, QueuePairAddress, Remote
from otptorch.net.blocking import BlockingStream
from otptorch.net.memory import Memory, port_for

# Below this, two registrations and a round trip cost more than the socket's copies.
SMALLEST = 256 << 10

# A piece's place and size, or None if the sender cannot register it.
_Offer = tuple[Remote, int] | None
_Answer = Literal["taken", "declined", "closed"]
_log = logging.getLogger("otptorch.rdma")


class RdmaPath:
    """The receiver calls `ask` and then `take`, and the sender `answer` and then `give`."""

    def __init__(self, stream: BlockingStream) -> None:
        self._stream = stream
        self._connection: Connection | None = None
        # Whether both ends will try RDMA for the next large piece. They always agree on this.
        self._is_open = False
        self._has_failed = False

    def ask(self, gpu: int | None) -> None:
        """The receiver's half of the set-up. Without a device it is one small message, and no wait."""
        self._prepare(gpu)
        self._stream.tell(self._connection and self._connection.address)
        if self._connection is None:
            return
        sender = self._stream.hear(QueuePairAddress | None)
        if sender is None:
            self._note("the sender cannot use RDMA")
            return
        self._is_open = True  # Even if we cannot connect: the sender learns that from our first answer.
        self._connect(sender)

    def answer(self, gpu: int | None) -> None:
        """The sender's half of the set-up."""
        receiver = self._stream.hear(QueuePairAddress | None)
        if receiver is None:
            return
        self._prepare(gpu)
        self._connect(receiver)
        self._stream.tell(self._connection and self._connection.address)
        self._is_open = self._connection is not None

    def suits(self, size: int) -> bool:
        """Whether to call `give` and `take` for a piece of this size."""
        return self._is_open and size >= SMALLEST

    def give(self, memory: Memory) -> bool:
        """Offer a piece, and return whether the receiver has read it."""
        assert self._connection is not None
        with ExitStack() as stack:
            offer: _Offer = None
            try:
                region = stack.enter_context(memory.pinned(self._connection.device, remote_read=True))
                offer = Remote(region.address, region.key), region.size
            except rdma.RdmaError as error:
                self._note(error)
            self._stream.tell(offer)
            if offer is None:
                return False
            return self._settle(self._stream.hear(_Answer), memory)

    def take(self, memory: Memory) -> bool:
        """Read the piece that the sender offers into `memory`, and return whether that has worked."""
        offer = self._stream.hear(_Offer)
        if offer is None:
            self._note("the sender cannot register its memory; its own output says why")
            return False
        remote, size = offer
        if size != memory.size:
            raise ConnectionError(f"the sender offered {size} bytes for a tensor of {memory.size}")
        answer = self._read(remote, memory)
        self._stream.tell(answer)
        return self._settle(answer, memory)

    def close(self) -> None:
        """Once this returns, the NIC touches no memory for this series."""
        if self._connection:
            self._connection.close()
        self._connection = None

    def _read(self, remote: Remote, memory: Memory) -> _Answer:
        if self._connection is None:
            return "closed"
        stream = self._stream
        failure: _Answer = "declined"  # A piece that is too large to pin says nothing about the next.
        try:
            with memory.pinned(self._connection.device, incoming=True) as region:
                failure = "closed"
                self._connection.transfer(
                    region,
                    remote,
                    write=False,
                    deadline=stream.deadline,
                    watch=stream.socket,
                    flush=region.is_on_gpu,
                )
        except rdma.RdmaError as error:
            self._note(error)
            return failure
        return "taken"

    def _settle(self, answer: _Answer, memory: Memory) -> bool:
        """Apply the receiver's answer, as both ends do. Returns whether the piece has crossed."""
        self._is_open = answer != "closed"
        if answer != "taken":
            self._has_failed = True
            return False
        self._stream.count += memory.size
        return True

    def _prepare(self, gpu: int | None) -> None:
        if rdma.is_wanted():
            try:
                self._connection = Connection(port_for(gpu))
            except rdma.RdmaError as error:
                self._note(error)

    def _connect(self, peer: QueuePairAddress) -> None:
        if self._connection:
            try:
                self._connection.connect(peer)
            except rdma.RdmaError as error:
                self._note(error)
                self.close()

    def _note(self, reason: object) -> None:
        """Warn of the first failure in a series. The rest would only repeat it, once for each tensor."""
        if not self._has_failed:
            _log.warning("%s falls back to TCP: %s", self._stream.purpose.capitalize(), reason)
        self._has_failed = True
