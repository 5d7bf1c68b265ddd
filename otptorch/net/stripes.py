"""Moving large pieces of memory between two processes of one host, over several Unix sockets at once.

One socket copies at the speed of one core. So each carries a stripe of the piece, on a thread of its own.
"""

import os
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.blocking import BlockingStream
from otptorch.net.sockets import cut, listen_unix

_MOST_STRIPES = 8
# A piece of up to this many bytes goes over one socket, on the calling thread.
_SMALLEST_STRIPE = 1 << 20


class Stripes:
    """The sockets and threads at one end. It takes its deadline from the stream `beside` it."""

    def __init__(self, sockets: Sequence[socket.socket], beside: BlockingStream) -> None:
        self._streams = [BlockingStream(sock, beside.deadline) for sock in sockets]
        for stream in self._streams:
            stream.purpose = beside.purpose
        self._threads = ThreadPoolExecutor(len(sockets), "otptorch-stripe")

    def send(self, view: memoryview) -> None:
        """The other end must `fill` a view of the same size."""
        self._spread(BlockingStream.send, view)

    def fill(self, view: memoryview) -> None:
        """Receive what the other end sends, straight into `view`."""
        self._spread(BlockingStream.fill, view)

    def cut(self) -> None:
        """From any thread: make the transfer fail at both ends."""
        for stream in self._streams:
            cut(stream.socket)

    def close(self) -> None:
        """Waits for the threads, so that none outlives a failure and goes on using the memory."""
        self.cut()
        self._threads.shutdown()
        for stream in self._streams:
            stream.socket.close()

    def _spread(self, move: Callable[[BlockingStream, memoryview], None], view: memoryview) -> None:
        """Cut `view` into stripes, as the other end does, and move them all at once."""
        size = max(len(view) // len(self._streams) + 1, _SMALLEST_STRIPE)
        # The first stripe is moved on this thread, so that a small piece crosses no threads.
        others = [
            self._threads.submit(move, stream, view[start : start + size])
            for stream, start in zip(self._streams[1:], range(size, len(view), size), strict=False)
        ]
        move(self._streams[0], view[:size])
        for other in others:
            other.result()


def offer(stream: BlockingStream, key: bytes) -> Stripes | None:
    """Stripes to the other end of `stream`, which calls `accept`. None if that is on another host.

    Names and boot ids can be shared by hosts that cannot reach each other's sockets, so the test is to try.
    """
    name = f"otptorch-stripes-{secrets.token_hex(8)}"
    with listen_unix(name) as listener:
        listener.settimeout(HANDSHAKE_SECONDS)
        stream.tell(name)
        if not stream.hear(bool):
            return None
        sock, _ = listener.accept()
    with sock:
        BlockingStream(sock).prove(key, name.encode(), dialled=False)
        count = min(len(os.sched_getaffinity(0)), _MOST_STRIPES)
        pairs = [socket.socketpair() for _ in range(count)]
        socket.send_fds(sock, [b"!"], [theirs.fileno() for _, theirs in pairs])
    for ours, theirs in pairs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SMALLEST_STRIPE)
        theirs.close()
    return Stripes([ours for ours, _ in pairs], stream)


def accept(stream: BlockingStream, key: bytes) -> Stripes | None:
    """The other half of `offer`."""
    name = stream.hear(str)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(HANDSHAKE_SECONDS)
        is_near = sock.connect_ex(f"\0{name}") == 0
        stream.tell(is_near)
        if not is_near:
            return None
        BlockingStream(sock).prove(key, name.encode(), dialled=True)
        sock.settimeout(HANDSHAKE_SECONDS)
        _, fds, _, _ = socket.recv_fds(sock, 1, _MOST_STRIPES)
    if not fds:
        raise ConnectionError(f"the peer went away in the middle of {stream.purpose}")
    return Stripes([socket.socket(fileno=fd) for fd in fds], stream)
