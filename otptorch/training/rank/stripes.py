"""Moving large pieces of memory over sockets: a heal's own, or several Unix ones to a peer on this host."""

import os
import secrets
import socket
import struct
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from otptorch.net.blocking import BlockingStream

_MOST_STRIPES = 8
_SMALLEST_STRIPE = 1 << 20
_PROOF_SECONDS = 10.0


def _send(sock: socket.socket, view: memoryview) -> int:
    return sock.send(view, socket.MSG_NOSIGNAL)


def _receive(sock: socket.socket, view: memoryview) -> int:
    return sock.recv_into(view, 0, socket.MSG_WAITALL)


class Stripes:
    """Each socket carries a part of a piece, on a thread of its own."""

    def __init__(self, sockets: Sequence[socket.socket], deadline: float) -> None:
        self._sockets = sockets
        self._deadline = deadline
        self._threads = ThreadPoolExecutor(len(sockets), "otptorch-stripe")

    def send(self, view: memoryview) -> None:
        self._spread(_send, view)

    def fill(self, view: memoryview) -> None:
        self._spread(_receive, view)

    def close(self) -> None:
        """Waits, so that no thread outlives a failure and goes on using the memory."""
        self._threads.shutdown()

    def _spread(self, call: Callable[[socket.socket, memoryview], int], view: memoryview) -> None:
        size = max(-(-len(view) // len(self._sockets)), _SMALLEST_STRIPE)
        parts = [
            self._threads.submit(self._move, call, sock, view[start : start + size])
            for sock, start in zip(self._sockets[1:], range(size, len(view), size), strict=False)
        ]
        self._move(call, self._sockets[0], view[:size])
        for part in parts:
            part.result()

    def _move(
        self, call: Callable[[socket.socket, memoryview], int], sock: socket.socket, view: memoryview
    ) -> None:
        # With Python's own timeout, each socket buffer of data would wait for a training thread's GIL.
        sock.setblocking(True)
        while len(view):
            if (left := self._deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                sock.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(left) + 1, 0))
            with suppress(BlockingIOError):
                if not (size := call(sock, view)):
                    raise ConnectionError("the peer went away in the middle of a heal")
                view = view[size:]


def offer_nearby(stream: BlockingStream, secret: bytes) -> list[socket.socket]:
    """The donor's sockets to the other end of `stream`, or none if that is on another host.

    Names and boot ids can be shared by hosts that cannot reach each other's sockets, so the test is to try.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(name := f"\0otptorch-heal-{secrets.token_hex(8)}")
        listener.listen()
        listener.settimeout(_PROOF_SECONDS)
        stream.tell(name)
        if not stream.hear(bool):
            return []
        sock, _ = listener.accept()
    with sock:
        BlockingStream(sock).prove(secret, name.encode(), dialled=False)
        pairs = [socket.socketpair() for _ in range(min(len(os.sched_getaffinity(0)), _MOST_STRIPES))]
        socket.send_fds(sock, [b"!"], [theirs.fileno() for _, theirs in pairs])
    for ours, theirs in pairs:
        ours.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SMALLEST_STRIPE)
        theirs.close()
    return [ours for ours, _ in pairs]


def accept_nearby(stream: BlockingStream, secret: bytes) -> list[socket.socket]:
    """The joiner's half."""
    name = stream.hear(str)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(_PROOF_SECONDS)
        stream.tell(is_near := sock.connect_ex(name) == 0)
        if not is_near:
            return []
        BlockingStream(sock).prove(secret, name.encode(), dialled=True)
        _, fds, _, _ = socket.recv_fds(sock, 1, _MOST_STRIPES)
    if not fds:
        raise ConnectionError("the peer went away in the middle of a heal")
    return [socket.socket(fileno=fd) for fd in fds]
