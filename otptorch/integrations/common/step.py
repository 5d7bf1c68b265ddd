"""One optimizer step of a framework's loop: this replica's microbatches, their weights, and the update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch

from otptorch.integrations.common import randomness
from otptorch.integrations.common.feed import Dealt
from otptorch.training.loop.data.seeds import derive, seed_all
from otptorch.training.loop.framework import FrameworkReplica


def seed_batch(replica: FrameworkReplica, dealt: Dealt) -> None:
    """Seeds the random numbers with which a batch is computed, such as those of dropout.

    It goes by the batch's epoch and number. The job's own count of microbatches would not do, since that
    starts anew when the framework resumes from a checkpoint of its own.
    """
    seed_all(derive(replica.state.progress.seed, "compute", dealt.epoch, dealt.number))


class CountUnit:
    """About how many tokens a microbatch has. It is the same on all replicas, and is healed.

    A loss that is multiplied by its count could overflow float16. So it is divided by this as well, and the
    mean gradient is multiplied by it. As a power of two, it changes no rounding.
    """

    def __init__(self) -> None:
        # A guess, for the first step.
        self.value = 4096

    def follow(self, mean_count: float) -> None:
        """Takes the next power of two above the last step's mean count, for the next step."""
        self.value = 1 << int(mean_count).bit_length()

    def state_dict(self) -> dict[str, int]:
        return {"value": self.value}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.value = state["value"]


class FrameworkStep:
    """Call `take` until it returns False, with one backward pass after each True. Then call `update`.

    `rows` is how many batches the framework would have accumulated, and `size` how many microbatches all
    replicas compute. `factor_of` gives what the loss of a batch is multiplied by, from its number.
    `unit` is None unless there is a GradScaler.
    """

    def __init__(
        self,
        replica: FrameworkReplica,
        microbatches: Iterator[Dealt],
        rows: int,
        size: int,
        factor_of: Callable[[int], float],
        unit: CountUnit | None,
    ) -> None:
        self.rows = rows
        self.size = size
        # The microbatch that has been taken and is being computed.
        self.dealt: Dealt | None = None
        self._replica = replica
        self._microbatches = microbatches
        self._factor_of = factor_of
        self._unit = unit
        self._hidden: dict[torch.nn.Parameter, torch.Tensor] = {}
        # Between steps, the script's random numbers go on as if the steps had drawn none.
        self._random_state = randomness.capture()
        # A framework may clear the last step's gradients only after the next forward pass.
        self._replica.state.drop_gradients()

    @property
    def has_more(self) -> bool:
        """Whether `take` has a microbatch at hand. If not, it averages, which may yet bring more."""
        return self._replica.has_microbatch_waiting

    def take(self) -> bool:
        """Go on to the next microbatch. False once the gradients are the mean over the whole step."""
        self.show_gradients()
        self.dealt = next(self._microbatches, None)
        self.seed()
        if self.dealt is None:
            self._restore_scale()
        return self.dealt is not None

    @cached_property
    def means(self) -> dict[str, float]:
        """Of what the step has logged, once `take` has returned False."""
        return self._replica.step_means()

    def _restore_scale(self) -> None:
        """Multiplies the mean gradient by the unit that the losses were divided by, at most once a step."""
        unit = self._unit
        self._unit = None
        # A replica that has computed no microbatch learns only from the others that the losses had counts.
        if unit is None or "count" not in self.means:
            return
        for parameter in self._replica.state.trained:
            if parameter.grad is not None:
                parameter.grad.mul_(unit.value)
        unit.follow(self.means["count"])

    def seed(self) -> None:
        """Seeds the present microbatch. Call it again if other code has drawn numbers since `take`."""
        if self.dealt:
            seed_batch(self._replica, self.dealt)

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
        return loss * factor

    def weigh_by_count(self, loss: torch.Tensor, count: int | torch.Tensor) -> torch.Tensor:
        """The same for a mean over `count` tokens, which is to be a mean over all of the step's."""
        self._replica.log(loss=loss.detach().mean())
        if self._unit is None:
            return self._replica.weigh(loss, count)
        self._replica.record(count=int(count))
        return self._replica.weigh(loss / self._unit.value, count)

    def hide_gradients(self) -> None:
        """Takes the gradients off the parameters until `show_gradients`.

        The script's own code comes next. It may clear or clip them, not knowing that the step is not over.
        """
        for parameter in self._replica.state.trained:
            if parameter.grad is not None:
                self._hidden.setdefault(parameter, parameter.grad)
                parameter.grad = None

    def show_gradients(self) -> None:
        while self._hidden:
            parameter, gradient = self._hidden.popitem()
            parameter.grad = gradient

    def update(self) -> bool:
        """Steps the optimizers, unless training is over or the step is skipped. Returns whether it did."""
        self.show_gradients()
        is_taken = not self._replica.is_over and self._replica.step()
        randomness.restore(self._random_state)
        return is_taken
