"""Sending a series of tensors, or any pieces of memory, to a peer by the best way that the two have.

| A piece | Crosses by | Named |
|---|---|---|
| Large, and both ends have a NIC | RDMA: the receiver reads it (`rdma_path.py`) | "rdma" |
| In host memory, within one host | Several Unix sockets at once (`stripes.py`) | "local" |
| Any other, or one that RDMA failed to move | The stream itself | "tcp" |

Both ends know each piece's size beforehand, and work out its way alike. Nothing is copied on the host, unless
it lies on a GPU that the NIC cannot reach.

Two other users of `memory.py` need something else. A buffer's owner takes no part in an RDMA transfer, so
there is no series to follow (`actors/buffers/user.py`). An actor's message is a copy that must outlive its
sender's changes, and may go to many receivers (`segments.py`).
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from otptorch.net import stripes
from otptorch.net.blocking import BlockingStream
from otptorch.net.memory import Memory
from otptorch.net.rdma_path import SMALLEST, RdmaPath
from otptorch.net.sockets import cut


class Bulk:
    """One end of the transfers beside `stream`, on which both ends have proved that they hold `key`.

    The bytes that cross by any way are added to the stream's `count`, and its deadline bounds them all.

        with bulk.sending(gpu, has_large=True):         with bulk.receiving(gpu, has_large=True):
            bulk.send(memory_of(weights))                   bulk.receive(memory_of(weights))
    """

    def __init__(self, stream: BlockingStream, key: bytes) -> None:
        self._stream = stream
        self._key = key
        # The ways by which large pieces have crossed, for `transport`.
        self._ways: set[str] = set()
        self._rdma = RdmaPath(stream)
        self._stripes: stripes.Stripes | None = None

    @property
    def transport(self) -> str:
        """How the large pieces have crossed so far, such as "rdma" or "rdma+tcp"."""
        return "+".join(sorted(self._ways)) or "tcp"

    @contextmanager
    def sending(self, gpu: int | None, *, has_large: bool) -> Iterator[None]:
        """Set up the ways for one series of `send`s, near the GPU with that index. A failure cuts the stream.

        `has_large` says whether any piece has SMALLEST bytes or more. Both ends must give the same.
        """
        with self._series():
            if has_large:
                self._stripes = stripes.offer(self._stream, self._key)
                self._rdma.answer(gpu)
            yield

    @contextmanager
    def receiving(self, gpu: int | None, *, has_large: bool) -> Iterator[None]:
        """The other end of `sending`."""
        with self._series():
            if has_large:
                self._stripes = stripes.accept(self._stream, self._key)
                self._rdma.ask(gpu)
            yield

    def send(self, memory: Memory) -> None:
        """Send the next piece. It returns once `memory` may be changed again."""
        if self._suits_rdma(memory) and self._rdma.give(memory):
            self._ways.add("rdma")
            return
        with memory.on_host() as view:
            (self._stripes or self._stream).send(view)
        self._note_socket(memory)

    def receive(self, memory: Memory) -> None:
        """Fill `memory` with the next piece. If this raises, it may hold any part of it."""
        if self._suits_rdma(memory) and self._rdma.take(memory):
            self._ways.add("rdma")
            return
        with memory.on_host(incoming=True) as view:
            (self._stripes or self._stream).fill(view)
        self._note_socket(memory)

    def cut(self) -> None:
        """From any thread: make the transfer fail at both ends.

        Stripes that are set up later do no harm, since no series ends well without the stream.
        """
        cut(self._stream.socket)
        nearby = self._stripes
        if nearby:
            nearby.cut()

    def _suits_rdma(self, memory: Memory) -> bool:
        """Within a host, a NIC is the better way only for a GPU's memory, which it need not stage."""
        return self._rdma.suits(memory.size) and not (self._stripes and memory.gpu is None)

    def _note_socket(self, memory: Memory) -> None:
        """Account for a piece that has crossed by the stripes or by the stream."""
        way = "tcp"
        if self._stripes:
            way = "local"
            self._stream.count += memory.size
        if memory.size >= SMALLEST:
            self._ways.add(way)

    @contextmanager
    def _series(self) -> Iterator[None]:
        """Release the ways when a series ends. If it fails, cut the stream, whose ends are out of step."""
        self._rdma = RdmaPath(self._stream)
        with ExitStack() as stack:
            stack.enter_context(closing(self._rdma))
            stack.callback(self._close_stripes)
            try:
                yield
            except BaseException:
                self.cut()
                raise

    def _close_stripes(self) -> None:
        if self._stripes:
            self._stripes.close()
        self._stripes = None
