"""Length-prefixed frames on a byte stream."""

import struct

HEADER = struct.Struct("!I")
FRAME_LIMIT = 256 << 20


class FrameError(ValueError):
    pass


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes | bytearray) -> list[bytes]:
        """The frames that `data` completes."""
        self._buffer += data
        frames = []
        while len(self._buffer) >= HEADER.size:
            (size,) = HEADER.unpack_from(self._buffer)
            if size > FRAME_LIMIT:
                raise FrameError(f"a frame of {size} bytes is over the limit of {FRAME_LIMIT}")
            if len(self._buffer) < (end := HEADER.size + size):
                break
            frames.append(bytes(self._buffer[HEADER.size : end]))
            del self._buffer[:end]
        return frames
