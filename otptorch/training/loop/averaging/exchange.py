"""A sync's small collectives between replicas: headers, buffers and the confirmation.

Each method raises if it fails on this rank. On a GPU, a peer's abort can also let one end without an error,
holding stale numbers. So headers carry a checksum, and all else counts only after `confirm`.
"""

import itertools
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from otptorch.net.tensors import raw_bytes
from otptorch.training.protocol.sync import Header
from otptorch.training.rank.peers import Peers

_STALE = "a collective between replicas was aborted, and left stale numbers"
_PREFIX = struct.Struct("<qqq")
# So many bytes of a message go with its prefix, in one collective. Most headers need no second one.
_INLINE = 232
_DECODER = msgspec.msgpack.Decoder(Header)


class _Prefix(NamedTuple):
    """What comes before a message. Its size has a checksum of its own, since memory is allocated by it."""

    size: int
    size_checksum: int
    checksum: int


class Exchange:
    """Checksums depend on the quorum, the sync and the collective, so stale bytes never pass for new ones."""

    def __init__(self, peers: Peers, replica: int) -> None:
        self._peers = peers
        self._device = peers.device
        self._replica = replica
        # The quorum's number, and how many syncs have been tried in it. No earlier sync had both.
        self._occasion = (0, 0)
        # How often `share` has been called in this sync.
        self._shares = 0

    def _checksum(self, *parts: object) -> int:
        return zlib.crc32(repr((self._occasion, self._shares, parts)).encode()) + 1

    def headers(self, ours: Header) -> dict[int, Header]:
        """Begin a sync. Returns each member's header."""
        quorum = self._peers.quorum
        number, syncs = self._occasion
        self._occasion = (quorum.number, syncs + 1 if quorum.number == number else 1)
        self._shares = 0
        shared = self.share(msgspec.msgpack.encode(ours))
        return {replica: _DECODER.decode(theirs) for replica, theirs in shared.items()}

    def share(self, packed: bytes) -> dict[int, bytes]:
        """Each member's bytes, of any length. They carry a checksum, so they can be used at once."""
        quorum = self._peers.quorum
        self._shares += 1
        size_checksum = self._checksum(self._replica, len(packed))
        ours = _PREFIX.pack(len(packed), size_checksum, self._checksum_of_message(packed))
        rows = self._gather(ours + packed[:_INLINE], dict.fromkeys(quorum.replicas, _PREFIX.size + _INLINE))
        prefixes = {replica: _Prefix(*_PREFIX.unpack_from(row)) for replica, row in rows.items()}
        for replica, prefix in prefixes.items():
            if prefix.size_checksum != self._checksum(replica, prefix.size):
                raise ConnectionError(_STALE)
        # Only a long header, as with the state of a loader, takes a second collective.
        overhangs = {replica: max(0, prefix.size - _INLINE) for replica, prefix in prefixes.items()}
        rests = self._gather(packed[_INLINE:], overhangs)
        shared = {}
        for replica, prefix in prefixes.items():
            theirs = (rows[replica][_PREFIX.size :] + rests[replica])[: prefix.size]
            if prefix.checksum != self._checksum_of_message(theirs):
                raise ConnectionError(_STALE)
            shared[replica] = theirs
        return shared

    def _checksum_of_message(self, packed: bytes) -> int:
        return zlib.crc32(packed, self._checksum())

    def _gather(self, ours: bytes, sizes: Mapping[int, int]) -> dict[int, bytes]:
        """Each member's bytes, padded to its size. It is a sum, of tables in which each fills its own row."""
        padded = (
            (ours if replica == self._replica else b"").ljust(size, b"\0") for replica, size in sizes.items()
        )
        table = b"".join(padded)
        if table:
            flat = torch.frombuffer(bytearray(table), dtype=torch.uint8).to(self._device)
            table = self._peers.sum(flat).cpu().numpy().tobytes()
        ends = itertools.accumulate(sizes.values())
        return {each: table[end - sizes[each] : end] for each, end in zip(sizes, ends, strict=True)}

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> list[torch.Tensor]:
        """That replica's tensors. They travel as a sum of bytes with zeros, which is exact for any dtype."""
        if not tensors:
            return []
        parts = [raw_bytes(tensor).to(self._device) for tensor in tensors]
        flat = torch.cat(parts)
        if source != self._replica:
            flat.zero_()
        received = self._peers.sum(flat).split([len(part) for part in parts])
        return [
            part.clone().view(like.dtype).view(like.shape)
            for part, like in zip(received, tensors, strict=True)
        ]

    def confirm(self) -> None:
        """A rank comes here only if it saw no error, so the right sum shows that no member aborted."""
        token = self._checksum()
        total = self._peers.sum(torch.tensor([token], dtype=torch.int64, device=self._device))
        if total.item() != token * len(self._peers.quorum.replicas):
            raise ConnectionError(_STALE)
