"""Optimizers as a part of the state: several as one, and loading one without changing its arithmetic."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from otptorch.training.state.tensors import is_plain

# The key under which a state_dict lists those of the single optimizers.
EACH = "each"


class OptimizerList:
    """The optimizers that `manage` was given in a list, saved and loaded as one."""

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


def torch_optimizers(optimizer: Any) -> list[Any]:
    """The single optimizers within it. An `OptimizerList` is a container of them, and so is TorchTitan's."""
    if isinstance(getattr(optimizer, "optimizers", None), list):
        return [inner for each in optimizer.optimizers for inner in torch_optimizers(each)]
    return [optimizer]


@contextmanager
def loading_unchanged(optimizer: Any) -> Iterator[None]:
    """Put right what `load_state_dict` does to an optimizer's tensors within this block.

    torch casts them to their parameter's dtype, although some are meant to be wider, as Adafactor's are
    beside bfloat16 weights. And they arrive contiguous, although a fused kernel takes them to be laid out as
    their parameter is. Either would make this replica compute something else than its donor.
    """
    given: list[tuple[Any, dict[str, Any]]] = []
    with ExitStack() as hooks:
        for each in torch_optimizers(optimizer):
            # Some wrappers derive from torch's Optimizer without having been set up as one.
            if hasattr(each, "_optimizer_load_state_dict_pre_hooks"):
                hooks.enter_context(each.register_load_state_dict_pre_hook(lambda *pair: given.append(pair)))
        yield
    for each, state_dict in given:
        names = [name for group in state_dict["param_groups"] for name in group["params"]]
        parameters = [parameter for group in each.param_groups for parameter in group["params"]]
        for name, parameter in zip(names, parameters, strict=True):
            for key, tensor in state_dict["state"].get(name, {}).items():
                loaded = each.state[parameter].get(key)
                if isinstance(tensor, torch.Tensor) and isinstance(loaded, torch.Tensor) and key != "step":
                    each.state[parameter][key] = _as_given(loaded, tensor, parameter.detach())


def _as_given(loaded: torch.Tensor, given: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    """What torch has `loaded`, with the dtype that was `given`, and laid out as its parameter is."""
    if loaded.dtype != given.dtype:
        loaded = given.to(loaded.device)
    is_like_parameter = is_plain(loaded) and is_plain(parameter) and loaded.shape == parameter.shape
    if is_like_parameter and loaded.stride() != parameter.stride():
        return torch.empty_like(parameter, dtype=loaded.dtype, device=loaded.device).copy_(loaded)
    return loaded
