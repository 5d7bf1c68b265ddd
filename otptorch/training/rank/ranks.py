"""Keeping the ranks of one replica in step with each other."""

import torch
import torch.distributed as dist


class Ranks:
    def __init__(self, size: int) -> None:
        self._size = size
        self._group = dist.new_group(backend="gloo") if size > 1 else None

    def vote(self, *numbers: float) -> list[float]:
        """Sums over this replica's ranks, so that all of them act alike."""
        if self._group is None:
            return list(numbers)
        dist.all_reduce(tally := torch.tensor(numbers, dtype=torch.float64, device="cpu"), group=self._group)
        return tally.tolist()

    def all(self, *claims: bool) -> list[bool]:
        return [count == self._size for count in self.vote(*claims)]

    def agree_on(self, *numbers: int) -> bool:
        return self.all(self.vote(*numbers) == [number * self._size for number in numbers])[0]
