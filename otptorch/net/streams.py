"""A socket, plain or TLS, under Trio. A write that fits goes out at once, with no task woken.

Trio's own streams take several turns of the loop for each message, and a controller may have a thousand.
"""

import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import trio

from otptorch.net.frames import HEADER, framed, payload_size, reading_message
from otptorch.net.proof import Handshake

T = TypeVar("T")

_READ_BYTES = 1 << 16
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Stream:
    """A connection for Trio tasks. It owns the socket. Threads use `BlockingStream` instead."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        if sock.family != socket.AF_UNIX:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock

    async def start_tls(self, context: ssl.SSLContext, *, server_side: bool) -> None:
        """Shake hands, after which all is encrypted. Raises ssl.SSLError if the two do not agree."""
        self.socket = context.wrap_socket(self.socket, server_side, do_handshake_on_connect=False)
        await self._when_ready(self.socket.do_handshake)

    async def _when_ready(self, operation: Callable[[], T]) -> T:
        """Try `operation` until it does not block. TLS may need to write in order to read."""
        while True:
            try:
                return operation()
            except ssl.SSLWantWriteError:
                await trio.lowlevel.wait_writable(self.socket)
            except _WOULD_BLOCK:
                await trio.lowlevel.wait_readable(self.socket)

    async def receive(self, most: int = _READ_BYTES) -> bytes:
        """Up to `most` bytes, or none once the stream has ended or broken."""
        is_tls = isinstance(self.socket, ssl.SSLSocket)
        if isinstance(self.socket, ssl.SSLSocket) and self.socket.pending():
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_readable(self.socket)
        data = b""
        with suppress(OSError):
            data = await self._when_ready(lambda: self.socket.recv(most))
            # TLS gives one record a call. At one for each turn of a busy loop, a backlog would never clear.
            while is_tls and 0 < len(data) < most:
                more = self.socket.recv(most - len(data))
                if not more:
                    break
                data += more
        return data

    async def receive_exactly(self, size: int) -> bytes:
        """Raises ConnectionResetError if the stream ends before `size` bytes have come."""
        data = b""
        while len(data) < size:
            more = await self.receive(size - len(data))
            if not more:
                raise ConnectionResetError("the connection was closed")
            data += more
        return data

    def send_now(self, data: bytes | memoryview) -> int:
        """Send what fits, and return how many bytes that is. TLS needs the rest to be offered next."""
        try:
            return self.socket.send(data)
        except _WOULD_BLOCK:
            return 0

    async def send(self, data: bytes) -> None:
        """Send all of `data`. It is a checkpoint only if it has to wait."""
        view = memoryview(data)
        while True:
            view = view[self.send_now(view) :]
            if not view:
                return
            await trio.lowlevel.wait_writable(self.socket)

    async def prove(self, key: bytes, purpose: bytes, *, dialled: bool) -> None:
        """Exchange proofs of `key`. Raises PermissionError if the other end has another key or purpose."""
        handshake = Handshake(key, purpose, dialled=dialled)
        await self.send(handshake.challenge)
        while not handshake.is_proven:
            reply = handshake.feed(await self.receive(handshake.missing))
            if reply:
                await self.send(reply)

    async def tell(self, message: object) -> None:
        """Send anything that msgspec can encode."""
        await self.send(framed(msgspec.msgpack.encode(message)))

    async def hear(self, kind: Any) -> Any:
        """The next message. Raises ConnectionError unless it is of the type `kind`."""
        with reading_message():
            size = payload_size(await self.receive_exactly(HEADER.size))
            return msgspec.msgpack.decode(await self.receive_exactly(size), type=kind)

    def close(self) -> None:
        """Tasks that are waiting on the stream get trio.ClosedResourceError."""
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()
