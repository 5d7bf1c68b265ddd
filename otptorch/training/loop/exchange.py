"""One sync's collectives between replicas. They work on copies, so a failed sync can simply be done again.

Each method raises if it fails on this rank. On a GPU, a peer's abort can also let one end without an error,
holding stale numbers. So headers carry a checksum, and all else counts only after `confirm`.
"""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from otptorch.net.tensors import raw_bytes
from otptorch.training.protocol.sync import Header
from otptorch.training.rank.peers import Peers

_STALE = "a collective between replicas was aborted, and left stale numbers"


class Exchange:
    def __init__(self, peers: Peers, replica: int) -> None:
        self._peers = peers
        self._device = peers.device
        self._replica = replica
        # The quorum's number, and how many syncs have been tried in it. No earlier sync had both.
        self._occasion = (0, 0)

    def _checksum(self, *numbers: int) -> int:
        return zlib.crc32(repr((self._occasion, numbers)).encode()) + 1

    def headers(self, ours: Header) -> dict[int, Header]:
        """Begin a sync. Returns each member's header."""
        quorum = self._peers.quorum
        number, syncs = self._occasion
        self._occasion = (quorum.number, syncs + 1 if quorum.number == number else 1)
        numbers = [int(field) for field in ours]
        table = torch.zeros(len(quorum.replicas), len(numbers) + 1, dtype=torch.int64, device="cpu")
        row = [self._checksum(self._replica, *numbers), *numbers]
        table[quorum.replicas.index(self._replica)] = torch.tensor(row, device="cpu")
        rows = self._peers.sum(table.to(self._device)).tolist()
        headers = {}
        for replica, (checksum, *fields) in zip(quorum.replicas, rows, strict=True):
            if checksum != self._checksum(replica, *fields):
                raise ConnectionError(_STALE)
            headers[replica] = Header(*fields)
        return headers

    def snapshots(self, headers: Mapping[int, Header], ours: bytes) -> dict[int, bytes]:
        """The snapshots of their loaders that the headers have announced."""
        sizes = {replica: each.snapshot_bytes for replica, each in headers.items() if each.snapshot_bytes}
        if not sizes:
            return {}
        mine = b"".join(ours if replica == self._replica else bytes(size) for replica, size in sizes.items())
        shared = self._peers.sum(torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(self._device))
        parts = shared.cpu().split([*sizes.values()])
        return {replica: part.numpy().tobytes() for replica, part in zip(sizes, parts, strict=True)}

    def mean(self, tensors: Sequence[torch.Tensor], contributors: Sequence[int]) -> list[torch.Tensor]:
        """The mean of the contributors' tensors. Anyone else's give only the shapes."""
        by_dtype = defaultdict(list)
        for place, tensor in enumerate(tensors):  # Half precision would lose the small differences.
            by_dtype[torch.promote_types(tensor.dtype, torch.float32)].append(place)
        means = {}
        for dtype, places in by_dtype.items():
            sizes = [tensors[place].numel() for place in places]
            flat = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
            for place, part in zip(places, flat.split(sizes), strict=True):
                means[place] = part.view(tensors[place].shape)
                if self._replica in contributors:
                    means[place].copy_(tensors[place])
            self._peers.sum(flat).div_(len(contributors))
        return [means[place] for place in range(len(tensors))]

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
