"""Stepping the optimizers, through a GradScaler if there is one, and letting nobody else step them."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from otptorch.training.compat import torch_scaler
from otptorch.training.protocol.progress import Optimizers, chosen
from otptorch.training.protocol.sync import UnfitLoop
from otptorch.training.state.optimizers import parameters_of
from otptorch.training.state.state import State
from otptorch.training.state.tensors import local

# In the scaler's count of good steps, this says that the step under way has had an overflow. Being there, it
# is healed and saved with the rest.
_OVERFLOWED = -1
_LARGEST_SCALE = torch.finfo(torch.float32).max


class Updater:
    """Steps the managed optimizers, and keeps a GradScaler's scale the same on all replicas.

    `steppers` need only a `step` method. There is one for each of the state's optimizers.
    """

    def __init__(self, state: State, steppers: Sequence[Any]) -> None:
        self._state = state
        self._steppers = steppers
        scalers = [each for each in state.stateful.values() if isinstance(each, torch.amp.GradScaler)]
        scalers = [each for each in scalers if each.is_enabled()]
        if len(scalers) > 1:
            raise ValueError("manage() takes one GradScaler. Use the same for all losses and optimizers.")
        self._scaler: Any = scalers[0] if scalers else None
        if self._scaler:  # It sets itself up at its first use, which a hot spare would never come to.
            self._scaler.scale(torch.ones((), device=local(state.trained[0]).device))

    @property
    def is_scaled(self) -> bool:
        return self._scaler is not None

    @property
    def expects_overflows(self) -> bool:
        """Whether a lower scale may yet cure gradients that are not finite."""
        return self.is_scaled and self._scaler.get_scale() > 1

    def update(self, optimizers: Optimizers | None, *, is_taken: bool, has_overflowed: bool) -> None:
        """Step these optimizers if the update `is_taken`. None stands for all of them, and ends the step."""
        if self._scaler:
            self._update_scaled(optimizers, is_taken, has_overflowed)
        elif is_taken:
            for stepper in chosen(optimizers, self._steppers):
                stepper.step()

    def _update_scaled(self, optimizers: Optimizers | None, is_taken: bool, has_overflowed: bool) -> None:
        """Step through the scaler. Its scale changes only at the end of a step, by all of its updates."""
        scaler = self._scaler
        for optimizer in self._state.optimizers_in(optimizers):
            if is_taken and any(each.grad is not None for each in parameters_of(optimizer)):
                scaler.step(optimizer)
            # Even finite gradients can overflow in their sum, which every replica then finds alike.
            has_overflowed |= torch_scaler.forget(scaler, optimizer) and is_taken
        # The scaler's own `update` would go by what this replica has seen, and not by what all have.
        counts = scaler.state_dict()
        good_steps = _OVERFLOWED if has_overflowed else counts["_growth_tracker"]
        scale = counts["scale"]
        if optimizers is None and good_steps == _OVERFLOWED:
            scale *= counts["backoff_factor"]
            good_steps = 0
        elif optimizers is None:
            good_steps = (good_steps + 1) % counts["growth_interval"]
            if not good_steps and scale * counts["growth_factor"] <= _LARGEST_SCALE:
                scale *= counts["growth_factor"]
        scaler.load_state_dict(counts | {"scale": scale, "_growth_tracker": good_steps})


def forbid_other_steps(
    state: State, is_loops_turn: Callable[[], bool], has_mean: Callable[[], bool | None]
) -> None:
    """While `is_loops_turn`, an optimizer that would change the model on this replica alone raises UnfitLoop.

    The loop may step one that `manage` was given as a keyword, once `has_mean` says that the gradients are
    those that all replicas step on. That is None before the average, and False in a step that is skipped.
    """
    model = set(state.parameters)

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if threading.current_thread() is not threading.main_thread() or not is_loops_turn():
            return
        if model.isdisjoint(parameters_of(optimizer)):
            return
        if not any(group.get("lr", 1) for group in optimizer.param_groups):
            return  # torch's `get_state_dict` takes such a step, to have an optimizer make its state.
        if any(optimizer is each for each in state.optimizers):
            raise UnfitLoop(
                "it calls optimizer.step() itself, so the replicas would differ. Call replica.step(loss) in "
                "its place, and in that of scaler.step(optimizer) and scaler.update()"
            )
        if has_mean() is None or not any(optimizer is each for each in state.stateful.values()):
            raise UnfitLoop(
                f"it steps a {type(optimizer).__name__} that is not managed, so the replicas would differ. "
                "Call replica.manage(model, [optimizer, other]), and then replica.step(loss) for both, or "
                "replica.step(loss, optimizer=other) for one"
            )
        if not has_mean():
            optimizer.zero_grad()

    register_optimizer_step_pre_hook(check)
