"""Steps whose numbers are not finite: finding them, and giving up when they keep coming."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from otptorch.tree.budget import Budget

_LIMIT = 5


class NonFinite(FloatingPointError):
    pass


class Streak:
    def __init__(self) -> None:
        self._budget = Budget(allowed=_LIMIT - 1)

    def count(self, *, is_bad: bool) -> None:
        if not is_bad:
            self._budget.refill()
        elif not self._budget.spend():
            raise NonFinite(f"The loss or the gradients were not finite {_LIMIT} steps in a row.")


def is_finite(tensors: Sequence[torch.Tensor]) -> bool:
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(
            tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)).real.float()
        )
    return all(torch.stack(sums).isfinite().all() for sums in by_device.values())
