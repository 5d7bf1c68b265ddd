"""One pass over a framework's held-out loader, shared out among the replicas."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from otptorch.integrations.common.batches import EpochBatches
from otptorch.training.loop.data.seeds import derive, seed_all
from otptorch.training.loop.framework import FrameworkReplica
from otptorch.training.loop.shared.evaluation import cut_into_parts, evaluating
from otptorch.training.rank.vitals import vitals


def share_pass(
    replica: FrameworkReplica,
    purpose: str,
    batches: EpochBatches,
    count: int,
    function: Callable[[int, Any], Any],
) -> list[list[Any]]:
    """For each rank, `function(number, batch)` for each of its first `count` batches, whoever computes it.

    The results pass through the controller, so they should be small. Their tensors arrive on the CPU.
    """
    counts, marks = zip(*replica.gather_ranks((count, batches.mark)), strict=True)
    parts = cut_into_parts(max(counts), replica.lanes)

    def work(part: int) -> list[list[Any]]:
        numbers = range(parts[part].start, min(count, parts[part].stop))
        results = []
        for number in numbers:
            batch = batches.read(number, derive("evaluate"), range(number, numbers.stop))
            seed_all(derive("evaluate", number))
            results.append(function(number, batch))
            vitals.progress += 1
        on_cpu = tree_map_only(torch.Tensor, lambda each: each.detach().cpu(), results)
        return replica.gather_ranks(on_cpu)

    # Replicas that have shuffled the loader differently must not share, or some samples would count twice.
    with evaluating([]):
        done = replica.share(f"{purpose}, in order {derive(marks)}", len(parts), work)
    by_rank: list[list[Any]] = [[] for _ in range(replica.size)]
    for part in done:
        for rank, results in enumerate(part):
            by_rank[rank] += results
    return by_rank
