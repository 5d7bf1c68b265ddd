"""`weigh`, for Accelerate and Lightning: a step's loss as the mean over all of its tokens."""

from collections.abc import Iterable

import torch
import torch.distributed as dist

Count = int | torch.Tensor


class CountedMean:
    """Holds what `weigh` was told until the backward pass.

    In a job, the Replica does the weighing. The other methods do the same without one, so that the script
    trains the same model under plain Python.
    """

    def __init__(self) -> None:
        self._count: Count | None = None
        # Of the counts in this step, as means over the ranks: the first that was not 0, and their sum.
        self._unit = 0.0
        self._total = 0.0

    def note(self, count: Count) -> None:
        if int(count) != count or count < 0:
            raise ValueError(f"weigh(): the count is {count}. Use a whole number, 0 or more.")
        self._count = count

    def take_count(self) -> Count | None:
        """The count for this backward pass, or None if the script has given none. It is given only once."""
        count = self._count
        self._count = None
        return count

    def weigh(self, loss: torch.Tensor) -> torch.Tensor:
        """What to call backward on: the loss times its count, in units of the step's first count.

        The step's total is not known yet, and the count alone could overflow float16. `end_step` does the
        rest.
        """
        count = self.take_count()
        if count is None:
            return loss
        total = torch.tensor(int(count), device=loss.device)
        ranks = 1
        if dist.is_initialized():
            dist.all_reduce(total)
            ranks = dist.get_world_size()
        self._unit = self._unit or int(total) / ranks
        self._total += int(total) / ranks
        return loss * (int(count) / (self._unit or 1))

    def end_step(self, parameters: Iterable[torch.Tensor], accumulation: int) -> None:
        """Turns the gradients into the mean over all tokens, after the step's last backward pass.

        The framework has divided each loss by `accumulation`, which this undoes.
        """
        if self._total:
            for parameter in set(parameters):  # Models may share one, which must be scaled only once.
                if parameter.grad is not None:
                    parameter.grad.mul_(accumulation * self._unit / self._total)
        self._unit = 0.0
        self._total = 0.0
