"""Packing a value for another process. That makes a copy, which later changes to the value do not reach.

The bytes are a bare pickle or, if the value holds tensors or arrays, a table of sizes followed by the
pickle and each buffer, aligned. They are the same in shared memory and on a socket.
"""

import io
import pickle
import struct
import sys
from typing import Any, NamedTuple

import cloudpickle

from otptorch.net import segments

Payload = bytes | memoryview

# From this size on, a value goes into shared memory.
_SHARE_FROM = 128 << 10
# Each buffer begins at a multiple of this, as the memory that torch allocates does.
_ALIGNMENT = 64
# A buffer stays in its message only if it is at least this share of it, since it keeps all of that alive.
_IN_PLACE_SHARE = 1 / 3
# A table begins with a zero byte, which no pickle does, and then the number of parts.
_TABLE = struct.Struct("!xI")
# What `_is_plain` allows: these types, in tuples and dicts of at most so many items.
_ATOMS = frozenset([type(None), bool, int, float, str])
_MOST_PLAIN_ITEMS = 16


class PackedValue(NamedTuple):
    """A value that is ready to send. Its `size` bytes are in `data`, or else in `shared` memory."""

    size: int = 0
    data: bytes = b""
    shared: segments.SharedCopy | None = None


EMPTY = PackedValue()


class HoldsKey:
    """A value that holds a tree's key, which must not cross a network that others may read."""

    key: bytes

    def without_key(self) -> tuple[Any, ...]:
        """How to pickle it for a process of that same tree."""
        raise NotImplementedError


class _TooLarge(Exception):
    """Its argument is the number of bytes that the value would have taken."""


class _MessagePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes tensors out of band, and leaves the tree's `key` out of handles."""

    limit: int
    key: bytes
    tensor_bytes = 0

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, HoldsKey) and value.key == self.key:
            return value.without_key()
        # A process that has not imported torch has no tensors, and should not pay for importing it.
        torch = sys.modules.get("torch")
        if isinstance(value, getattr(torch, "Tensor", ())):
            from otptorch.actors.transport import tensors

            tensor: Any = value
            if tensors.is_dense(tensor):
                # We count before we copy, since an expanded view can be larger than all memory.
                self.tensor_bytes += tensor.numel() * tensor.element_size()
                if self.tensor_bytes > self.limit:
                    raise _TooLarge(self.tensor_bytes)
                return tensors.reduce(tensor)
        return super().reducer_override(value)


def _is_plain(value: Any, depth: int = 2) -> bool:
    """Whether `value` is a few numbers and words, which need no cloudpickler. One is slow to make."""
    kind = type(value)
    if kind in _ATOMS:
        return kind is not str or len(value) < _SHARE_FROM
    if not depth or kind not in (tuple, dict) or len(value) > _MOST_PLAIN_ITEMS:
        return False
    if kind is dict and value:
        value = (*value, *value.values())
    # Every message passes here, and `all` with a generator is slower.
    for item in value:  # noqa: SIM110
        if not _is_plain(item, depth - 1):
            return False
    return True


def pack(value: object, what: str, *, limit: int, key: bytes = b"") -> PackedValue:
    """Packs `value`, which `what` names in an error. A large one goes into shared memory, even for TCP.

    The receiver has `key` already, so handles that hold it are sent without it. Raises ValueError for a value
    of more than `limit` bytes, and TypeError for one that cannot be pickled.
    """
    if _is_plain(value):
        data = pickle.dumps(value)
        if len(data) <= limit:
            return PackedValue(len(data), data)
    buffers: list[pickle.PickleBuffer] = []
    file = io.BytesIO()
    pickler = _MessagePickler(file, protocol=5, buffer_callback=buffers.append)
    pickler.limit = limit
    pickler.key = key
    try:
        pickler.dump(value)
        chunks = _lay_out(file, buffers)
        size = sum(map(len, chunks))
        if size > limit:
            raise _TooLarge(size)
    except _TooLarge as error:
        raise ValueError(
            f"Cannot send {what}: {error.args[0]:,} bytes are over the mesh's limit of {limit:,}. "
            "Send it in parts, or raise message_limit= on the Mesh."
        ) from None
    except Exception as error:
        raise TypeError(
            f"Cannot send {what} to another process ({type(error).__name__}: {error}). Pass data, tensors, "
            "functions or mesh handles; make locks, files and connections where they are used."
        ) from None
    if size >= _SHARE_FROM:
        shared = segments.share(chunks, size)
        if shared:
            return PackedValue(size, shared=shared)
    return PackedValue(size, b"".join(chunks))


def _lay_out(file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> list[Payload]:
    """The pieces that, joined, are the packed bytes of the pickle in `file` and its buffers."""
    if not buffers:
        return [file.getvalue()]
    parts = [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
    chunks: list[Payload] = [_TABLE.pack(len(parts)) + struct.pack(f"!{len(parts)}Q", *map(len, parts))]
    for part in parts:
        padding = bytes(-len(chunks[-1]) % _ALIGNMENT)
        chunks += [padding, part]
    return chunks


def unpack(payload: Payload) -> Any:
    """The value again. Its largest tensors and arrays use the payload's memory, which must be ours alone."""
    is_bare_pickle = payload[0] != 0
    if is_bare_pickle:
        return pickle.loads(payload)
    if isinstance(payload, bytes):
        # Tensors and arrays must be writable, and bytes are not.
        payload = memoryview(bytearray(payload))
    (count,) = _TABLE.unpack_from(payload)
    parts = []
    offset = _TABLE.size + 8 * count
    for size in struct.unpack_from(f"!{count}Q", payload, _TABLE.size):
        offset += -offset % _ALIGNMENT
        parts.append(payload[offset : offset + size])
        offset += size
    least = _IN_PLACE_SHARE * len(payload)
    buffers = (part if len(part) >= least else segments.private_copy(part) for part in parts[1:])
    return pickle.loads(parts[0], buffers=buffers)
