"""A value, packed for another process. A parcel is a copy: later changes to the value do not reach it.

Its bytes are a bare pickle, or, if the value holds tensors or arrays, a table of sizes followed by the
pickle and each buffer, aligned. Those bytes are the same in shared memory and on a socket.
"""

import io
import pickle
import struct
import sys
from typing import Any, NamedTuple

import cloudpickle

from otptorch.net import segments

Payload = bytes | memoryview

_SHARE_FROM = 128 << 10
_ALIGNMENT = 64
# A zero byte, which no pickle begins with, and the number of parts.
_TABLE = struct.Struct("!xI")
_ATOMS = frozenset([type(None), bool, int, float, str])
_FEW = 16


class Parcel(NamedTuple):
    size: int = 0
    data: bytes = b""
    shared: segments.SharedCopy | None = None


EMPTY = Parcel()


class Keyed:
    """A value that holds a tree's key, which must not cross a network that others may read."""

    key: bytes

    def without_key(self) -> tuple[Any, ...]:
        """How to pickle it for a process of that same tree."""
        raise NotImplementedError


class _TooLarge(Exception):
    pass


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    limit: int
    key: bytes
    tensor_bytes = 0

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Keyed) and value.key == self.key:
            return value.without_key()
        torch = sys.modules.get("torch")
        if isinstance(value, getattr(torch, "Tensor", ())):
            from otptorch.actors import tensors

            tensor: Any = value
            if tensors.is_dense(tensor):
                # Counted first: an expanded view can be larger than all memory.
                self.tensor_bytes += tensor.numel() * tensor.element_size()
                if self.tensor_bytes > self.limit:
                    raise _TooLarge(self.tensor_bytes)
                return tensors.reduce(tensor)
        return super().reducer_override(value)


def _is_plain(value: Any, depth: int = 2) -> bool:
    """A few numbers and words, as in most messages, need no cloudpickler, which is slow to make."""
    if (kind := type(value)) in _ATOMS:
        return kind is not str or len(value) < _SHARE_FROM
    if not depth or kind not in (tuple, dict) or len(value) > _FEW:
        return False
    items = (*value, *value.values()) if kind is dict else value
    return not items or all(_is_plain(item, depth - 1) for item in items)


def pack(value: object, what: str, *, limit: int, key: bytes = b"") -> Parcel:
    """`what` names the value in an error. A large one goes into shared memory, even on its way to TCP.

    The receiver has `key` already, so handles that hold it are sent without it.
    """
    if _is_plain(value) and len(data := pickle.dumps(value)) <= limit:
        return Parcel(len(data), data)
    buffers: list[pickle.PickleBuffer] = []
    pickler = _Pickler(file := io.BytesIO(), protocol=5, buffer_callback=buffers.append)
    pickler.limit, pickler.key = limit, key
    try:
        pickler.dump(value)
        chunks = _lay_out(file.getbuffer(), buffers) if buffers else [file.getvalue()]
        if (size := sum(map(len, chunks))) > limit:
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
    if size >= _SHARE_FROM and (shared := segments.share(chunks, size)):
        return Parcel(size, shared=shared)
    return Parcel(size, b"".join(chunks))


def _lay_out(body: memoryview, buffers: list[pickle.PickleBuffer]) -> list[Payload]:
    parts = [body, *(buffer.raw() for buffer in buffers)]
    chunks: list[Payload] = [_TABLE.pack(len(parts)) + struct.pack(f"!{len(parts)}Q", *map(len, parts))]
    for part in parts:
        chunks += (bytes(-len(chunks[-1]) % _ALIGNMENT), part)
    return chunks


def unpack(payload: Payload) -> Any:
    """Tensors and arrays use the payload's memory, which must be the receiver's own."""
    if payload[0]:
        return pickle.loads(payload)
    view = memoryview(bytearray(payload)) if isinstance(payload, bytes) else payload
    (count,) = _TABLE.unpack_from(view)
    parts, offset = [], _TABLE.size + 8 * count
    for size in struct.unpack_from(f"!{count}Q", view, _TABLE.size):
        offset += -offset % _ALIGNMENT
        parts.append(view[offset : offset + size])
        offset += size
    return pickle.loads(parts[0], buffers=parts[1:])
