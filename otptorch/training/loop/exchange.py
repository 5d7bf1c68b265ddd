"""One sync's traffic between replicas. It works on copies, so a failed one can simply be done again."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import torch
from torch.distributed import ReduceOp

from otptorch.net.tensors import raw_bytes
from otptorch.training.script.manager import Manager


@dataclass(frozen=True)
class Row:
    """What a replica tells the others at each sync."""

    step: int
    # Whether it has work of its own to put into the average.
    contributes: int = 0
    leaves: int = 0
    stops: int = 0
    finishes: int = 0
    has_saved: int = 0
    # How many batches it has read, or -1 if it has not begun in this attempt.
    batches: int = -1
    snapshot_bytes: int = 0
    present: int = 1


class Exchange:
    """After a failure these return garbage, and the Manager refuses to commit."""

    def __init__(self, manager: Manager, device: torch.device, replica: int, replicas: int) -> None:
        self._manager = manager
        self._device = device
        self._replica = replica
        self._replicas = replicas

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel():
            self._manager.allreduce(tensor, reduce_op=ReduceOp.SUM).wait()
        return tensor

    def rows(self, ours: Row) -> dict[int, Row]:
        table = torch.zeros(self._replicas, len(fields(Row)), dtype=torch.int64, device="cpu")
        table[self._replica] = torch.tensor(astuple(ours), device="cpu")
        rows = [Row(*numbers) for numbers in self._sum(table.to(self._device)).tolist()]
        # An aborted collective leaves any numbers at all, and the sizes that follow must not come from those.
        if self._manager.errored() or self._manager._pg.errored():
            return {}
        return {replica: row for replica, row in enumerate(rows) if row.present}

    def snapshots(self, rows: dict[int, Row], ours: bytes) -> dict[int, bytes]:
        sizes = {replica: row.snapshot_bytes for replica, row in rows.items() if row.snapshot_bytes}
        if not sizes:
            return {}
        mine = b"".join(ours if replica == self._replica else bytes(size) for replica, size in sizes.items())
        shared = self._sum(torch.frombuffer(bytearray(mine), dtype=torch.uint8).to(self._device)).cpu()
        return {
            replica: part.numpy().tobytes()
            for replica, part in zip(sizes, shared.split([*sizes.values()]), strict=True)
        }

    def mean(
        self, tensors: Sequence[torch.Tensor], *, contribute: bool, contributors: int
    ) -> list[torch.Tensor]:
        by_dtype = defaultdict(list)
        for place, tensor in enumerate(tensors):  # Half precision would lose the small differences.
            by_dtype[torch.promote_types(tensor.dtype, torch.float32)].append(place)
        means = {}
        for dtype, places in by_dtype.items():
            sizes = [tensors[place].numel() for place in places]
            flat = torch.zeros(sum(sizes), dtype=dtype, device=self._device)
            for place, part in zip(places, flat.split(sizes), strict=True):
                means[place] = part.view(tensors[place].shape)
                if contribute:
                    means[place].copy_(tensors[place])
            self._sum(flat).div_(contributors)
        return [means[place] for place in range(len(tensors))]

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int) -> list[torch.Tensor]:
        """As a sum of bytes with zeros, which is exact for every dtype."""
        if not tensors:
            return []
        parts = [raw_bytes(tensor).to(self._device) for tensor in tensors]
        flat = torch.cat(parts)
        received = self._sum(flat if source == self._replica else flat.zero_()).split(
            [len(part) for part in parts]
        )
        return [
            part.clone().view(like.dtype).view(like.shape)
            for part, like in zip(received, tensors, strict=True)
        ]
