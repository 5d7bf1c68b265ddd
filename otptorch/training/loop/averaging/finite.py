"""Steps whose numbers are not finite: finding them, and giving up when they keep coming."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from otptorch.training.state.tensors import widened
from otptorch.tree.budget import Budget

# A replica fails at so many bad steps in a row.
_LIMIT = 5


class NonFinite(FloatingPointError):
    """Too many steps in a row have had a loss or gradients that are not finite."""


class Streak:
    """Counts the steps in a row that are not finite, and raises NonFinite at the limit."""

    def __init__(self) -> None:
        self._budget = Budget(allowed=_LIMIT - 1)

    def count(self, *, is_bad: bool) -> None:
        if not is_bad:
            self._budget.refill()
        elif not self._budget.spend():
            raise NonFinite(f"The loss or the gradients were not finite {_LIMIT} steps in a row.")


def total_of(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of its elements, left on its device. It is not finite if any of them is not."""
    total = tensor.sum(dtype=widened(tensor.dtype))
    return (total.real + total.imag if total.is_complex() else total).float()


def _by_device(totals: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """One tensor for each device, so that each is waited for only once."""
    groups = defaultdict(list)
    for total in totals:
        groups[total.device].append(total)
    return [torch.stack(group) for group in groups.values()]


def are_finite(totals: Iterable[torch.Tensor]) -> bool:
    return all(group.isfinite().all() for group in _by_device(totals))


def are_zero(totals: Iterable[torch.Tensor]) -> bool:
    return not any(group.any() for group in _by_device(totals))


def are_equal(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether the two totals of each pair are the same, even if that is NaN."""
    firsts = _by_device(first for first, _ in pairs)
    seconds = _by_device(second for _, second in pairs)
    groups = zip(firsts, seconds, strict=True)
    return all(torch.equal(first.view(torch.int32), second.view(torch.int32)) for first, second in groups)
