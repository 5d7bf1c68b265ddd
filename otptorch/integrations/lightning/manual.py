"""One batch of a module with manual optimization, whose `training_step` makes the updates itself.

Such a `training_step` cannot be run again for another replica's batch, since it would step its optimizers
again. So the replicas keep lockstep: each computes the batch of its own lane, and all wait for one that is
away. Each `optimizer.step()` averages that optimizer's gradients, and the whole batch is one step of the job.
"""

import torch

from otptorch.integrations.common import randomness
from otptorch.integrations.common.run import FrameworkRun
from otptorch.integrations.common.step import seed_batch
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.state.optimizers import parameters_of


class ManualStep:
    """One call of `training_step`. The strategy tells it of each backward pass and each update."""

    def __init__(self, run: FrameworkRun) -> None:
        # Which of the job's steps this is, counted from 1.
        self.number = run.steps_done + 1
        self.dealt, self._factor = run.take_lane()
        self._replica = run.replica
        # Whether all gradients have been averaged, and no optimizer has stepped on them yet.
        self._is_averaged = False
        self._has_updated = False
        # Each gradient that is still this replica's own, with its version after the last backward pass.
        self._own: dict[torch.Tensor, tuple[torch.Tensor, int]] = {}
        # Between steps, the script's random numbers go on as if the steps had drawn none.
        self._random_state = randomness.capture()
        seed_batch(run.replica, self.dealt)

    def before_backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns what to call backward on."""
        if self._is_averaged and not self._replica.is_over:
            self._replica.skip_update()
        self._is_averaged = False
        if not self._factor:  # We go through the motions on another's batch, and our gradients do not count.
            return loss
        self._replica.log(loss=loss.detach().mean())
        return loss * self._factor

    def after_backward(self) -> None:
        """Notes each gradient's version, by which `average` can tell if the module has changed it since."""
        trained = self._replica.state.trained
        self._own = {each: (each.grad, each.grad._version) for each in trained if each.grad is not None}

    def average(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Averages that optimizer's gradients, or with None all of them, unless that has been done."""
        if self._is_averaged or self._replica.is_over:
            return
        parameters = set(self._own)
        if optimizer:
            parameters.intersection_update(parameters_of(optimizer))
        for parameter in parameters:
            gradient, version = self._own.pop(parameter)
            is_same = parameter.grad is gradient and gradient._version == version
            if parameter.grad is not None and not is_same:
                raise UnfitLoop(
                    "it changes gradients between manual_backward and optimizer.step(), where they are still "
                    "one replica's own. Use self.clip_gradients, or do it in on_before_optimizer_step"
                )
        self._replica.average_lanes(optimizer, has_batch=bool(self._factor))
        self._is_averaged = True

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Steps that optimizer. Call `average` first."""
        if not self._replica.is_over:
            self._replica.step(optimizer=optimizer)
        self._is_averaged = False
        self._has_updated = True

    def close(self) -> None:
        """Ends the job's step, once `training_step` has returned."""
        if not self._has_updated:
            raise UnfitLoop(
                "a training_step has stepped no optimizer, and gradients that wait for a later batch would "
                "die with their replica. Step in every batch, or accumulate with automatic optimization"
            )
        self._replica.close_step()
        randomness.restore(self._random_state)
