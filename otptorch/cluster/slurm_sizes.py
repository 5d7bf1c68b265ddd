"""The CPUs and memory that a Slurm job asks for, where its settings leave them open.

Slurm's own default is one CPU for each task, and a memory that a site sets with small jobs in mind. Neither
feeds a GPU, so a job asks for its GPUs' share of a node.
"""

import math
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.cluster.slurm_commands import SlurmUnavailable, run
from otptorch.tree.node import Shared

Fields = dict[str, str]


@dataclass(frozen=True)
class UserChoices:
    """What the user has already asked for, through sbatch's options or its variables."""

    cpus: bool
    memory: bool
    whole_nodes: bool

    @classmethod
    def of(cls, options: Sequence[str]) -> "UserChoices":
        words = list(options)
        for name, value in os.environ.items():
            if name.startswith("SBATCH_"):
                flag = name.removeprefix("SBATCH_").lower().replace("_", "-")
                words.append(f"--{flag}={value}")

        def has(pattern: str) -> bool:
            return any(re.match(pattern, word) for word in words)

        return cls(
            cpus=has(r"--cpus-per-|-c"),
            memory=has(r"--mem=|--mem-per-"),
            whole_nodes=has(r"--exclusive(?!=(user|mcs|topo))"),
        )


@dataclass(frozen=True)
class Share:
    """The CPUs and memory to ask for with each GPU. None leaves that choice to the site."""

    cpus: int | None = None
    megabytes: int | None = None


def share_of_a_gpu(config: str, partitions: str, nodes: str, wanted: Collection[str]) -> Share | None:
    """The most that every GPU node of the `wanted` partitions, or of the default one, has for each GPU.

    The first three arguments are what `scontrol --oneliner show` prints. Where a site has set a default for
    each GPU, that stands. None if there is no such node.
    """
    chosen = [each for each in _records(partitions) if _is_wanted(each, wanted)]
    gpu_nodes = [node for node in _records(nodes) if _gpus(node)]
    shares = []
    for partition in chosen:
        for node in gpu_nodes:
            if partition.get("PartitionName") in node.get("Partitions", "").split(","):
                shares.append(_share_of_node(node, partition))
    if not shares:
        return None
    defaults = " ".join([config, *(each.get("JobDefaults", "") for each in chosen)])
    cpus = None
    megabytes = None
    if not re.search(r"DefCpuPerGPU\s*=\s*[1-9]", defaults):
        cpus = max(min(its_cpus for its_cpus, _ in shares), 1)
    if not re.search(r"DefMemPerGPU\s*=\s*[1-9]", defaults):
        # A node whose memory was never configured has 1 MB, so this comes to none.
        megabytes = min(its_megabytes for _, its_megabytes in shares) or None
    return Share(cpus, megabytes)


def _records(text: str) -> list[Fields]:
    """The NAME=VALUE pairs on each line of scontrol's output."""
    return [dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in text.splitlines()]


def _is_wanted(partition: Fields, wanted: Collection[str]) -> bool:
    if wanted:
        return partition.get("PartitionName") in wanted
    return partition.get("Default") == "YES"


def _gpus(node: Fields) -> int:
    """How many GPUs a node has, from a list such as gpu:h100:4(S:0),gpu:a100:2,shard:16."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)", node.get("Gres", ""))))


def _number(record: Fields, name: str, otherwise: float) -> float:
    """A field's number, or `otherwise` if it is absent or UNLIMITED."""
    if record.get(name, "").isdigit():
        return int(record[name])
    return otherwise


def _share_of_node(node: Fields, partition: Fields) -> tuple[int, int]:
    """Its CPUs and megabytes for each GPU, less what is kept for the system or barred by the partition."""
    cpus = _number(node, "CPUEfctv", _number(node, "CPUTot", 1))
    cpus = min(cpus, _number(partition, "MaxCPUsPerNode", math.inf))
    cpus_each = int(cpus) // _gpus(node)
    megabytes = _number(node, "RealMemory", 1) - _number(node, "MemSpecLimit", 0)
    if megabytes <= 1:
        return cpus_each, 0
    megabytes = min(
        megabytes,
        _number(partition, "MaxMemPerNode", math.inf),
        _number(partition, "MaxMemPerCPU", math.inf) * max(cpus_each, 1) * _gpus(node),
    )
    return cpus_each, int(megabytes) // _gpus(node)


class Shares:
    """A service of the tree, so that Slurm is asked once for all replicas."""

    def __init__(self, shared: Shared) -> None:
        self._known: dict[tuple[str, ...], Share | None] = {}
        self._asking = trio.Lock()

    async def of(self, partitions: Sequence[str]) -> Share | None:
        """The share of a GPU in these partitions, or None if Slurm does not tell. Raises SlurmUnavailable."""
        key = tuple(partitions)
        async with self._asking:
            if key not in self._known:
                self._known[key] = await self._ask(partitions)
        return self._known[key]

    async def _ask(self, wanted: Sequence[str]) -> Share | None:
        try:
            config, partitions, nodes = [
                await run("scontrol", "--all", "--oneliner", "show", what)
                for what in ("config", "partition", "node")
            ]
        except SlurmUnavailable:
            raise
        except AllocationError:  # A site may keep these private.
            return None
        return share_of_a_gpu(config, partitions, nodes, wanted)
