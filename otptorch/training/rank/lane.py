"""The RDMA lane of one heal, beside its authenticated socket. It knows bytes, and nothing of torch.

The joiner reads, so nobody can ever write to a donor. Each piece is open only until the joiner says that it
has it. Both ends always agree whether a piece crossed here; if it did not, they send it on the socket.
"""

import logging
from contextlib import ExitStack
from typing import Literal

from otptorch.native import rdma
from otptorch.native.rdma_connection import Address, Connection, Remote
from otptorch.native.rdma_memory import Memory, port_for
from otptorch.net.blocking import BlockingStream

# Below this, two registrations and a round trip cost more than the socket's copies.
SMALLEST = 256 << 10

_Offer = tuple[Remote, int] | None
_Answer = Literal["taken", "declined", "closed"]
_log = logging.getLogger("otptorch.rdma")


class Lane:
    def __init__(self, stream: BlockingStream) -> None:
        self._stream = stream
        self._connection: Connection | None = None
        self._is_open = False
        self._has_failed = False

    def ask(self, gpu: int | None) -> None:
        """The joiner's half of the set-up. Without a device it is one small message, and no wait."""
        self._prepare(gpu)
        self._stream.tell(self._connection and self._connection.address)
        if self._connection is None:
            return
        if (donor := self._stream.hear(Address | None)) is None:
            self._note("the donor cannot use RDMA")
            return
        self._is_open = True  # Even if we cannot connect: the donor learns that from our first answer.
        self._connect(donor)

    def answer(self, gpu: int | None) -> None:
        """The donor's half."""
        if (joiner := self._stream.hear(Address | None)) is None:
            return
        self._prepare(gpu)
        self._connect(joiner)
        self._stream.tell(self._connection and self._connection.address)
        self._is_open = self._connection is not None

    def suits(self, size: int) -> bool:
        """Whether to call `give` and `take` for a piece of this size."""
        return self._is_open and size >= SMALLEST

    def give(self, memory: Memory) -> bool:
        """Whether the joiner has read it."""
        assert self._connection is not None
        with ExitStack() as stack:
            offer: _Offer = None
            try:
                region = stack.enter_context(memory.pinned(self._connection.device, remote_read=True))
                offer = Remote(region.address, region.key), region.size
            except rdma.RdmaError as error:
                self._note(error)
            self._stream.tell(offer)
            return self._settle(self._stream.hear(_Answer) if offer else "declined", memory)

    def take(self, memory: Memory) -> bool:
        """Whether it has been filled."""
        if (offer := self._stream.hear(_Offer)) is None:
            self._note("the donor cannot register its memory; its own output says why")
            return False
        remote, size = offer
        if size != memory.size:
            raise ConnectionError(f"the donor offered {size} bytes for a tensor of {memory.size}")
        self._stream.tell(answer := self._read(remote, memory))
        return self._settle(answer, memory)

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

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

    def _connect(self, peer: Address) -> None:
        if self._connection:
            try:
                self._connection.connect(peer)
            except rdma.RdmaError as error:
                self._note(error)
                self.close()

    def _note(self, reason: object) -> None:
        if not self._has_failed:
            _log.warning("This heal falls back to TCP: %s", reason)
        self._has_failed = True
