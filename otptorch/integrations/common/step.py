"""One optimizer step of a framework's loop: this replica's microbatches, their weights, and the update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from otptorch.integrations.common import randomness
from otptorch.integrations.common.feed import Dealt
from otptorch.training.loop.data.seeds import derive, seed_all
from otptorch.training.loop.replica import Replica


class FrameworkStep:
    """Call `take` until it returns False, with one backward pass after each True. Then call `update`.

    `rows` is how many batches the framework would have accumulated, and `size` how many microbatches all
    replicas compute. `factor_of` gives what the loss of a batch is multiplied by, from its number.

    Weights make a loss larger than the framework would have it, which could overflow float16. So each loss is
    divided by `unit` as well, and the mean gradient is multiplied by it.
    """

    def __init__(
        self,
        replica: Replica,
        microbatches: Iterator[Dealt],
        rows: int,
        size: int,
        factor_of: Callable[[int], float],
        unit: int,
    ) -> None:
        self.rows = rows
        self.size = size
        # The microbatch that has been taken and is being computed.
        self.dealt: Dealt | None = None
        self._replica = replica
        self._driver = replica._driver
        self._microbatches = microbatches
        self._factor_of = factor_of
        self._unit = unit
        self._hidden: dict[torch.nn.Parameter, torch.Tensor] = {}
        # Between steps, the script's random numbers go on as if the steps had drawn none.
        self._random_state = randomness.capture()
        # A framework may clear the last step's gradients only after the next forward pass.
        self._driver.state.drop_gradients()

    @property
    def has_more(self) -> bool:
        """Whether `take` has a microbatch at hand. If not, it averages, which may yet bring more."""
        return bool(self._driver.hand.waiting)

    def take(self) -> bool:
        """Go on to the next microbatch. False once the gradients are the mean over the whole step."""
        self.show_gradients()
        self.dealt = next(self._microbatches, None)
        self.seed()
        if self.dealt is None:
            self._restore_scale()
        return self.dealt is not None

    def _restore_scale(self) -> None:
        unit, self._unit = self._unit, 1
        for parameter in self._driver.state.trained if unit > 1 else ():
            if parameter.grad is not None:
                parameter.grad.mul_(unit)

    def seed(self) -> None:
        """By the batch and not by the job's count of them, which a framework's own resume starts anew."""
        if self.dealt:
            seed_all(derive(self._driver.state.progress.seed, "compute", self.dealt.epoch, self.dealt.number))

    @contextmanager
    def interrupted(self) -> Iterator[None]:
        """For an evaluation in the middle of the step, which draws from the script's own random numbers."""
        randomness.restore(self._random_state)
        yield
        self._random_state = randomness.capture()

    def weigh(self, loss: torch.Tensor, divisor: int) -> torch.Tensor:
        """What to call backward on, for a loss that the framework divides by `divisor` to accumulate it."""
        assert self.dealt is not None
        factor = self._factor_of(self.dealt.number)
        self._replica.log(loss=loss.detach().mean() * (factor * divisor / self.rows))
        return loss * (factor / self._unit)

    def weigh_by_count(self, loss: torch.Tensor, count: int) -> torch.Tensor:
        """The same for a mean over `count` tokens, which is to be a mean over all of the step's."""
        self._replica.log(loss=loss.detach().mean())
        return self._replica.weigh(loss, count) / self._unit

    def hide_gradients(self) -> None:
        """The script's own code comes next, which may clear or clip them, not knowing that more will come."""
        for parameter in self._driver.state.trained:
            if parameter.grad is not None:
                self._hidden.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def show_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient

    def add_up(self, **numbers: float) -> None:
        """In a microbatch: record these, as means that give each microbatch the same weight."""
        log = self._driver.numbers
        log.add(self._replica.steps_done + 1, log.check(numbers))

    def update(self) -> bool:
        """Returns whether the optimizers were stepped."""
        self.show_gradients()
        is_taken = not self._driver.is_over and self._replica.step()
        randomness.restore(self._random_state)
        return is_taken
