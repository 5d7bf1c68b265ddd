"""Running a script's loop without computing, so that a replacement's own variables come to the job's step.

The loop is the script's, and so are its counts of epochs and steps, its best metric and its patience. No heal
can copy those. So a replacement runs the loop from its start, and the models give outputs that cost nothing:
in training, the same ones again and again, and in an evaluation, those that the job had there.

It replays most of that before it joins, from the history that the controller keeps, while the others train
on. They wait only for the few steps that are left after its heal.
"""

import copy
import pickle
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_is_leaf, tree_leaves, tree_map, tree_map_only

from otptorch.integrations.accelerate.history import LoopHistory
from otptorch.integrations.common.patching import replaced
from otptorch.training.state.state import State
from otptorch.training.state.tensors import fill

# Of an evaluation's outputs, a larger tensor, such as a language model's logits, is kept as its shape alone.
_LARGEST_TENSOR = 64 << 10


class DryModels:
    """Between `begin` and `end`, the models compute as little as they can, and keep their buffers."""

    def __init__(self, models: Sequence[torch.nn.Module], state: State) -> None:
        self._models = models
        self._state = state
        # It puts the models back as they were, and is None unless they are dry.
        self._undo: ExitStack | None = None
        # By the occasion and the number of the call in it.
        self._outputs: dict[Hashable, Any] = {}
        self._occasion: Hashable = None
        self._calls = 0
        self._recorded: Iterator[Any] = iter(())

    def begin(self) -> None:
        if self._undo:
            return
        self._undo = ExitStack()
        self._undo.callback(self._state.reshard)
        buffers = [each.clone() for each in self._state.buffers]
        self._undo.callback(lambda: fill(self._state.buffers, buffers))
        for model in self._models:
            self._undo.enter_context(replaced(model, "forward", partial(self._forward, model.forward)))

    def end(self) -> None:
        if self._undo:
            self._undo.close()
        self._undo = None
        self._occasion = None

    def expect(self, occasion: Hashable, recorded: Iterable[Any] = ()) -> None:
        """The calls that follow get the `recorded` outputs, or else what they got at that `occasion` before.

        With None, they are computed.
        """
        self._occasion = occasion
        self._calls = 0
        self._recorded = iter(recorded)

    def _forward(self, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """Each call of an occasion is computed once, and the same output is given from then on."""
        # The next recorded output, if one is left.
        for output in self._recorded:
            return output
        key = self._occasion, self._calls
        self._calls += 1
        if key not in self._outputs or self._occasion is None:
            with torch.no_grad():
                self._outputs[key] = forward(*args, **kwargs)
        return tree_map_only(torch.Tensor, torch.clone, self._outputs[key])


def _kept(leaf: object) -> object:
    """What the history keeps of one part of a model's output. A large tensor becomes zeros of its shape."""
    if not isinstance(leaf, torch.Tensor):
        return leaf if isinstance(leaf, int | float | str) else None
    if leaf.nbytes > _LARGEST_TENSOR:
        return torch.zeros((), dtype=leaf.dtype, device="cpu").expand(leaf.shape)
    return leaf.detach().to("cpu", copy=True)


def recording(
    history: LoopHistory, key: Hashable, models: Sequence[torch.nn.Module], batches: Iterable[Any]
) -> Iterator[Any]:
    """Yields the batches, and keeps what the models give meanwhile, if there is room for all of it."""
    outputs: list[Any] = []
    room = history.room

    def keep(_: object, __: object, output: Any) -> None:
        nonlocal room
        if tree_is_leaf(output) and not isinstance(output, torch.Tensor):
            room = -1  # This is an object of a kind that a replay could not rebuild, so nothing is kept.
        if room >= 0:
            outputs.append(tree_map(_kept, output))
            tensors = (each for each in tree_leaves(outputs[-1]) if isinstance(each, torch.Tensor))
            room -= sum(each.untyped_storage().nbytes() for each in tensors)

    with ExitStack() as hooks:
        for model in models:
            hooks.enter_context(model.register_forward_hook(keep))
        try:
            yield from batches
        finally:
            if outputs and room >= 0:
                history.records.setdefault(key, pickle.dumps(outputs))


def recorded(record: bytes, device: torch.device) -> Iterator[Any]:
    """The outputs that `recording` has kept, in their order."""
    for output in pickle.loads(record):
        yield tree_map_only(torch.Tensor, lambda each: each.contiguous().to(device), output)


class ScriptObjects:
    """The schedulers, the optimizers' settings and the registered objects, which the script itself updates.

    A replay moves them along, and what a heal has brought must not be moved again. So that is held until
    `settle`, and is meanwhile what others get from us.
    """

    def __init__(self, objects: Sequence[Any], optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._objects = objects
        self._optimizers = optimizers
        self._held: dict[str, Any] | None = None

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        if self._held:
            return self._held
        settings = [{key: each for key, each in group.items() if key != "params"} for group in self._groups()]
        return {"objects": [each.state_dict() for each in self._objects], "settings": settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._held = copy.deepcopy(state)

    def hold(self) -> None:
        """Whatever the script does to them from now on, `settle` takes back."""
        self.load_state_dict(self.state_dict())

    def settle(self) -> None:
        """Gives the objects the state that is held, if there is one."""
        if self._held is None:
            return
        for each, state in zip(self._objects, self._held["objects"], strict=True):
            each.load_state_dict(state)
        for group, settings in zip(self._groups(), self._held["settings"], strict=True):
            group.update(settings)
        self._held = None
