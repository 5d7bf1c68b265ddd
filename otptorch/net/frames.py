"""Messages on a byte stream: each is its size in four bytes, and then that many bytes.

Agents, links, heals and buffers all frame their messages so. Tensors are not framed: they follow a message
that says how large they are. Only actors' calls have a header of their own, in `actors/transport/channel.py`,
because one call may hold more than 4 GiB, or lie in shared memory and have no bytes on the stream at all.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

HEADER = struct.Struct("!I")
# Without a limit, four bytes of garbage could make a reader set 4 GiB aside.
FRAME_LIMIT = 256 << 20


class FrameError(ValueError):
    """The other end announced a frame that is too large, so it is not speaking this protocol."""


def framed(payload: bytes) -> bytes:
    """The bytes to send for one message."""
    return HEADER.pack(len(payload)) + payload


def payload_size(header: bytes | bytearray, limit: int = FRAME_LIMIT) -> int:
    """How many bytes follow the header with which `header` begins. Raises FrameError if over `limit`."""
    size: int = HEADER.unpack_from(header)[0]
    if size > limit:
        raise FrameError(f"a frame of {size} bytes is over the limit of {limit}")
    return size


@contextmanager
def reading_message() -> Iterator[None]:
    """Read and decode a peer's message inside this. One that makes no sense raises ConnectionError."""
    try:
        yield
    except (FrameError, msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise ConnectionError(f"the peer seems to run another version of otptorch ({error})") from None


class Unframer:
    """Finds the messages in a stream, however its bytes are cut up."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> list[bytes]:
        """The messages that `data` completes. Raises FrameError if one is too large."""
        self._buffer += data
        frames = []
        while len(self._buffer) >= HEADER.size:
            end = HEADER.size + payload_size(self._buffer)
            if len(self._buffer) < end:
                break
            frames.append(bytes(self._buffer[HEADER.size : end]))
            del self._buffer[:end]
        return frames
