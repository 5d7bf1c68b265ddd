"""Which ranks of a replica read different data. Those that split one layer between them need the same."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor


class DataPart(NamedTuple):
    """This rank reads part `number` of `total`."""

    number: int
    total: int


def part_in(mesh: DeviceMesh) -> DataPart:
    """This rank's part, by a mesh of the data-parallel dimensions that the user has named."""
    return DataPart(mesh.mesh.flatten().tolist().index(dist.get_rank()), mesh.size())


def tensor_parallel_ranks(modules: Sequence[torch.nn.Module], parameters: Sequence[torch.Tensor]) -> set[int]:
    """The ranks with which this one shares its layers, itself among them."""
    has_fsdp = any(isinstance(module, FSDPModule) for part in modules for module in part.modules())
    ranks = {dist.get_rank()}
    layouts = {(each.device_mesh, each.placements) for each in parameters if isinstance(each, DTensor)}
    for mesh, placements in layouts:
        # FSDP puts its own dimensions first: one that it shards over, after one that it replicates over.
        data_dimensions = 0
        if has_fsdp:
            data_dimensions = 2 if placements[0].is_replicate() else 1
        ours = (mesh.get_coordinate() or ())[:data_dimensions]
        ranks.update(mesh.mesh[tuple(ours)].flatten().tolist())
    return ranks
