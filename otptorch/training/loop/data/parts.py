"""Which ranks of a replica read different data. Those that split one layer between them need the same."""

import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.rank.ranks import Ranks
from otptorch.training.state.tensors import checksum, is_plain


class DataPart(NamedTuple):
    """This rank reads part `number` of `total`."""

    number: int
    total: int


def part_in(mesh: DeviceMesh) -> DataPart:
    """This rank's part, by a mesh of the data-parallel dimensions that the user has named."""
    return DataPart(mesh.mesh.flatten().tolist().index(dist.get_rank()), mesh.size())


def _has_fsdp(model: torch.nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())


def tensor_parallel_ranks(modules: Sequence[torch.nn.Module], parameters: Sequence[torch.Tensor]) -> set[int]:
    """The ranks with which this one shares its layers, itself among them."""
    has_fsdp = any(map(_has_fsdp, modules))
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


def _fingerprint(model: torch.nn.Module, names: Mapping[torch.nn.Parameter, str]) -> int:
    """A number that is equal on ranks that train the same layers on different samples.

    The stages of a pipeline may have the same names and shapes. They then differ in their weights or, if FSDP
    has sharded those, in the ranks that hold the shards.
    """
    shapes = sorted((name, tuple(each.shape)) for each, name in names.items())
    weights = sum(checksum(each) for each in names if is_plain(each.detach()))
    holders = set()
    if _has_fsdp(model):
        for mesh in {each.device_mesh for each in names if isinstance(each, DTensor)}:
            holders.update(mesh.mesh.flatten().tolist())
    return zlib.crc32(repr((shapes, weights, sorted(holders))).encode())


class DefaultPart:
    """Gives this rank's part where the user names no `data_mesh`. That depends on how the model is split."""

    def __init__(self, rank: int, size: int) -> None:
        self._part = DataPart(rank, size)
        self._was_used = False
        self._has_stages = False

    def __call__(self) -> DataPart:
        self._was_used = True
        self._refuse_stages()
        return self._part

    def learn(self, model: torch.nn.Module, names: Mapping[torch.nn.Parameter, str], ranks: Ranks) -> None:
        """All ranks call this, with the model that `manage` was given and its parameters' names."""
        first = min(tensor_parallel_ranks([model], list(names)))
        everyone = ranks.gather((first, _fingerprint(model, names)))
        # Each group of ranks that share their layers is known by its first rank.
        groups = sorted({its_first for its_first, _ in everyone})
        self._has_stages = len({everyone[rank][1] for rank in groups}) > 1
        if self._was_used:
            self._refuse_stages()
            if len(groups) < ranks.size:
                raise ValueError(
                    "manage(): the model is tensor-parallel, which changes the length of a loader that has "
                    "been measured already. Give replica.loader the data-parallel ranks as data_mesh=."
                )
        self._part = DataPart(groups.index(first), len(groups))

    def _refuse_stages(self) -> None:
        """Otherwise a pipeline's last stage would get labels that do not belong to the first's inputs."""
        if self._has_stages:
            raise UnfitLoop(
                "this replica's ranks hold different weights, so it is not clear which of them need the same "
                "samples. For a pipeline, give replica.loader or replica.stream the data-parallel ranks as "
                "data_mesh=. If the ranks should hold one model, wrap it in DDP or FSDP"
            )
