"""Means that are made in parts: over microbatches, then ranks, then replicas."""

import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

K = TypeVar("K", bound=Hashable)


class WeightedSums(dict[K, tuple[float, float]]):
    """For each key, the sum of its values times their weights, and the sum of those weights."""

    def add(self, key: K, total: float, weight: float) -> None:
        """`total` has been multiplied by its `weight` already."""
        earlier_total, earlier_weight = self.get(key, (0.0, 0.0))
        self[key] = earlier_total + total, earlier_weight + weight

    def means(self) -> dict[K, float]:
        """The mean of a key that has no weight is NaN."""
        return {key: total / weight if weight else math.nan for key, (total, weight) in self.items()}


def merged(parts: Iterable[WeightedSums[K]]) -> WeightedSums[K]:
    """They are added in the order given, so all who give the same order get the same bits."""
    whole: WeightedSums[K] = WeightedSums()
    for part in parts:
        for key, (total, weight) in part.items():
            whole.add(key, total, weight)
    return whole


def means_by_step(sums: WeightedSums[tuple[int, str]]) -> dict[int, dict[str, float]]:
    """For sums that are kept by step and name. They come in that order, without any that has no weight."""
    means: dict[int, dict[str, float]] = {}
    for (step, name), (total, weight) in sorted(sums.items()):
        if weight:
            means.setdefault(step, {})[name] = total / weight
    return means
