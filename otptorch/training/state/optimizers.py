"""Several optimizers as one part of the state."""

from collections.abc import Sequence
from typing import Any

# The key under which a state_dict lists those of the single optimizers.
EACH = "each"


class OptimizerList:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = list(optimizers)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {EACH: [optimizer.state_dict() for optimizer in self.optimizers]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for optimizer, its_state in zip(self.optimizers, state[EACH], strict=True):
            optimizer.load_state_dict(its_state)


def parameters_of(optimizer: Any) -> set[Any]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}
