"""A connection for a thread: every call blocks, until a deadline. Trio's tasks use `streams.Stream`.

Heals and buffers run beside user code that holds the GIL for long stretches. So the kernel does the waiting
here, and moves a whole tensor in one call. With Python's own timeouts, each socket buffer of data would have
to wait for the GIL.
"""

import math
import select
import socket
import struct
import time
from collections.abc import Callable
from typing import Any

import msgspec

from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.frames import HEADER, framed, payload_size, reading_message
from otptorch.net.proof import Handshake

# The kernel's `struct timeval`: seconds and microseconds.
_TIMEVAL = struct.Struct("ll")
# A far deadline is waited for in turns of this length, so that it always fits a timeval.
_LONGEST_WAIT_SECONDS = 3600.0


class BlockingStream:
    """Messages, none of which is a pickle, and raw bytes. The caller closes `socket`.

    A call raises TimeoutError once `deadline` has passed, on time.monotonic's clock, and ConnectionError if
    the peer has gone or the socket is cut. The deadline is at first the time allowed for `prove`.
    `count` is the number of bytes moved, in both directions.
    """

    # What the connection is for, as errors name it.
    purpose = "a transfer"

    def __init__(self, sock: socket.socket, deadline: float | None = None) -> None:
        if deadline is None:
            deadline = time.monotonic() + HANDSHAKE_SECONDS
        sock.setblocking(True)
        self.count = 0
        self.deadline = deadline
        self.socket = sock

    def prove(self, key: bytes, purpose: bytes, *, dialled: bool) -> None:
        """Exchange proofs of `key`, before anything else. `dialled` is true at the end that connected.

        Raises ConnectionRefusedError if the other end has another key or purpose.
        """
        handshake = Handshake(key, purpose, dialled=dialled)
        self.send(handshake.challenge)
        try:
            while not handshake.is_proven:
                self.send(handshake.feed(self.receive(handshake.missing)))
        except PermissionError:
            raise ConnectionRefusedError(f"the other end of {self.purpose} does not belong to it") from None

    def tell(self, message: object) -> None:
        """Send anything that msgspec can encode."""
        self.send(framed(msgspec.msgpack.encode(message)))

    def hear(self, kind: Any) -> Any:
        """The next message. Raises ConnectionError unless it is of the type `kind`."""
        with reading_message():
            data = self.receive(payload_size(self.receive(HEADER.size)))
            return msgspec.msgpack.decode(data, type=kind)

    def wait_for_peer(self) -> None:
        """Wait, whatever the deadline, until the peer speaks or has gone. See `sockets.tune` for a bound."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        poller.poll()

    def send(self, data: bytes | bytearray | memoryview) -> None:
        """Send all these bytes, with no frame round them."""
        self._move(memoryview(data), socket.SO_SNDTIMEO, self._send_some)

    def fill(self, view: memoryview) -> None:
        """Receive exactly as many bytes as `view` holds, straight into it."""
        self._move(view, socket.SO_RCVTIMEO, self._receive_some)

    def receive(self, size: int) -> bytes:
        """Exactly `size` bytes."""
        buffer = bytearray(size)
        self.fill(memoryview(buffer))
        return bytes(buffer)

    def _send_some(self, view: memoryview) -> int:
        return self.socket.send(view, socket.MSG_NOSIGNAL)

    def _receive_some(self, view: memoryview) -> int:
        return self.socket.recv_into(view, 0, socket.MSG_WAITALL)

    def _move(self, view: memoryview, timeout_option: int, move_some: Callable[[memoryview], int]) -> None:
        """Call `move_some` until all of `view` has crossed, with the time left as the kernel's timeout."""
        while len(view):
            left = self.deadline - time.monotonic()
            if left <= 0:
                raise TimeoutError("timed out")
            # Rounded up, because a timeout of 0 would mean none.
            microseconds = math.ceil(1e6 * min(left, _LONGEST_WAIT_SECONDS))
            timeout = _TIMEVAL.pack(*divmod(microseconds, 1_000_000))
            self.socket.setsockopt(socket.SOL_SOCKET, timeout_option, timeout)
            try:
                size = move_some(view)
            except BlockingIOError:  # The kernel's timeout has passed.
                continue
            if not size:
                raise ConnectionError(f"the peer went away in the middle of {self.purpose}")
            view = view[size:]
            self.count += size
