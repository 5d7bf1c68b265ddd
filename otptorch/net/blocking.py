"""The socket beside an RDMA connection: it sets the connection up, and carries the bytes when RDMA cannot."""

import hmac
import secrets
import socket
import time
from typing import Any

import msgspec

from otptorch.net.frames import HEADER, FrameError, framed, payload_size

_NONCE_BYTES = _PROOF_BYTES = 32


class BlockingStream:
    """Blocking, until `deadline` on time.monotonic's clock. `count` is the bytes moved, either way."""

    purpose = "a transfer"

    def __init__(self, sock: socket.socket, deadline: float) -> None:
        self.count = 0
        self.deadline = deadline
        self.socket = sock

    def _bound(self) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self.socket.settimeout(left)

    def send(self, data: bytes | memoryview) -> None:
        self._bound()
        self.socket.sendall(data, socket.MSG_NOSIGNAL)
        self.count += len(data)

    def receive(self, size: int) -> bytes:
        self.fill(memoryview(buffer := bytearray(size)))
        return bytes(buffer)

    def fill(self, view: memoryview) -> None:
        while len(view):
            self._bound()
            if not (size := self.socket.recv_into(view)):
                raise ConnectionError(f"the peer went away in the middle of {self.purpose}")
            view, self.count = view[size:], self.count + size

    def tell(self, message: object) -> None:
        self.send(framed(msgspec.msgpack.encode(message)))

    def hear(self, kind: Any) -> Any:
        """The next message, which must be of this type."""
        try:
            data = self.receive(payload_size(self.receive(HEADER.size)))
            return msgspec.msgpack.decode(data, type=kind)
        except (FrameError, msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ConnectionError(f"the peer seems to run another version of otptorch ({error})") from None

    def is_trusted(self, secret: bytes, *, ours: bytes, theirs: bytes) -> bool:
        """Exchange proofs of the secret. The two roles differ, so that a proof cannot be reflected."""
        self.send(challenge := secrets.token_bytes(_NONCE_BYTES))
        self.send(hmac.digest(secret, b"%b %b" % (ours, self.receive(_NONCE_BYTES)), "sha256"))
        expected = hmac.digest(secret, b"%b %b" % (theirs, challenge), "sha256")
        return hmac.compare_digest(self.receive(_PROOF_BYTES), expected)
