"""What a keeper's clients ask of it, and how a block's bytes cross between the two."""

import time
from typing import Annotated

import msgspec

from otptorch.net.blocking import BlockingStream
from otptorch.runtime import wire

LABEL_BYTES = 64
NO_LABEL = bytes(LABEL_BYTES)
# A proof of the job's key covers this, so that a proof made for another service is of no use here.
PURPOSE = b"keeper"
_REQUEST_SECONDS = 10.0
_SLOWEST_BYTES_A_SECOND = 20 << 20

_Size = Annotated[int, msgspec.Meta(gt=LABEL_BYTES, lt=1 << 60)]


class MapBlocks(wire.Message):
    """Have these blocks, of at least `size` bytes each. The answer is a refusal, or "" and their files."""

    names: Annotated[list[str], msgspec.Meta(min_length=1, max_length=16)]
    size: _Size
    generation: int


class PutBlock(wire.Message):
    """Hold a copy of a block. The answer is a refusal or "", after which its contents and label are sent."""

    name: str
    size: _Size
    generation: int


class GetBlock(wire.Message):
    """Read a block. The answer is whether it exists, and then its file, or its contents and its label."""

    name: str
    size: _Size


class FreeBlocks(wire.Message):
    """Free these blocks. The answer is True, once they can no longer be found."""

    names: list[str]


def seconds_to_move(size: int) -> float:
    """How long so many bytes take on the slowest network that is worth waiting for."""
    return size / _SLOWEST_BYTES_A_SECOND


def deadline_for(size: int) -> float:
    """By when a request about so many bytes must be done."""
    return time.monotonic() + _REQUEST_SECONDS + seconds_to_move(size)


def move_bytes(stream: BlockingStream, key: bytes, view: memoryview, *, sends: bool) -> None:
    """Send or fill a block's contents, by the best way that the two ends have."""
    # Most agents never move a block, and are spared these imports.
    from otptorch.net.bulk import Bulk
    from otptorch.net.memory import Memory
    from otptorch.net.rdma_path import SMALLEST

    bulk = Bulk(stream, key)
    series, move = (bulk.sending, bulk.send) if sends else (bulk.receiving, bulk.receive)
    with series(None, has_large=len(view) >= SMALLEST):
        move(Memory(view))


def send_block(stream: BlockingStream, key: bytes, block: memoryview) -> None:
    """Send a block's contents and then its label, or an empty label if a writer has begun meanwhile."""
    label = bytes(block[:LABEL_BYTES])
    move_bytes(stream, key, block[LABEL_BYTES:], sends=True)
    stream.send(label if label == block[:LABEL_BYTES] else NO_LABEL)


def receive_block(stream: BlockingStream, key: bytes, block: memoryview) -> None:
    """The other end of `send_block`. If this raises, the block has no label."""
    block[:LABEL_BYTES] = NO_LABEL
    move_bytes(stream, key, block[LABEL_BYTES:], sends=False)
    block[:LABEL_BYTES] = stream.receive(LABEL_BYTES)
