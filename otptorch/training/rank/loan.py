"""What a joiner copies from a donor that is in its inner steps. It comes in two parts.

The bulk is the last synced state, which stands still until the next sync, and a snapshot of the inner
optimizer. The rest is small and is taken last, so the joiner starts at the step that the donor has reached,
and ends the round with the same learning rate.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map, tree_map_with_path

from otptorch.training.loop.algorithms import OuterOptimizer, Weights
from otptorch.training.rank.devices import wait_for_gpu
from otptorch.training.state.landing import Landing
from otptorch.training.state.state import OUTER, State, fill
from otptorch.training.state.tensors import checksum, local, sample, spec_of

OCCASION = b"loan"


@dataclass(frozen=True)
class _InBulk:
    name: str


class Loan:
    """The donor's side. Make it, and call `rest`, only between steps."""

    def __init__(self, state: State, algorithm: Weights | OuterOptimizer) -> None:
        self._state = state
        self._fixed = _fixed(state, algorithm)
        self._inner = _inner_tensors(state.export(weights=False)["objects"]["optimizer"])
        wait_for_gpu()
        self._marks = [*map(_mark, state.frozen)]

    def bulk(self) -> dict[str, Any]:
        """Safe on any thread until the optimizer's next step."""
        inner = {
            name: (tensor.detach().to("cpu", copy=True), tensor.device.type)
            for name, tensor in self._inner.items()
        }
        return self._fixed | {"inner": inner}

    def rest(self) -> dict[str, Any]:
        def unless_sent(path: Any, leaf: Any) -> Any:
            return _InBulk(name) if (name := keystr(path)) in self._inner else leaf

        wait_for_gpu()
        state = self._state.export(weights=False)
        objects = state["objects"]
        objects.pop(OUTER, None)
        objects["optimizer"] = tree_map_with_path(unless_sent, objects["optimizer"])
        # Such as a moving average of the model, which no optimizer trains.
        changed = {
            place: local(each).to("cpu", copy=True)
            for place, each in enumerate(self._state.frozen)
            if _mark(each) != self._marks[place]
        }
        copies = tree_map(_copy, {"state": state, "buffers": self._state.buffers})
        wait_for_gpu()
        return {**copies, "frozen": changed}


def _mark(parameter: torch.Tensor) -> tuple[int, int, bytes]:
    """A write through `.data` leaves the version as it was."""
    return parameter._version, checksum(local(parameter)), sample(local(parameter))


def _inner_tensors(optimizer_state: object) -> dict[str, torch.Tensor]:
    leaves, _ = tree_flatten_with_path(optimizer_state)
    tensors = {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    # A learning rate may be a tensor too.
    return {name: tensor for name, tensor in tensors.items() if "param_groups" not in name}


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)


def _fixed(state: State, algorithm: Weights | OuterOptimizer) -> dict[str, Any]:
    return {"synced": algorithm.last_synced(), "frozen": [*map(local, state.frozen)]}


def landing_for(state: State, algorithm: Weights | OuterOptimizer) -> Landing:
    return Landing(_fixed(state, algorithm))


def load_bulk(
    state: State, algorithm: Weights | OuterOptimizer, bulk: dict[str, Any]
) -> Callable[[dict[str, Any]], None]:
    """The joiner's side. It returns what loads the rest."""
    ours = _fixed(state, algorithm)
    for part in ours:
        fill(ours[part], bulk[part])
    algorithm.resume()
    # TorchTitan's optimizers make a state of their own before they load one, so use its room.
    room, inner = _inner_tensors(state.export_object("optimizer")), {}
    for name, (tensor, device) in bulk["inner"].items():
        fits = name in room and spec_of(room[name]) == (*spec_of(tensor)[:2], device)
        inner[name] = room[name].copy_(tensor) if fits else tensor.to(device)

    def load_rest(rest: dict[str, Any]) -> None:
        objects = rest["state"]["objects"]
        objects["optimizer"] = tree_map(
            lambda leaf: inner[leaf.name] if isinstance(leaf, _InBulk) else leaf, objects["optimizer"]
        )
        if OUTER in state.stateful:
            objects[OUTER] = state.stateful[OUTER].state_dict()
        state.load(rest["state"])
        fill(state.buffers, rest["buffers"])
        fill([ours["frozen"][place] for place in rest["frozen"]], [*rest["frozen"].values()])

    return load_rest
