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

from otptorch.training.rank.algorithms import OuterOptimizer, Weights
from otptorch.training.rank.landing import Landing
from otptorch.training.rank.state import OUTER, State, fill
from otptorch.training.rank.tensors import local

OCCASION = b"loan"


@dataclass(frozen=True)
class _InBulk:
    name: str


class Loan:
    """The donor's side. Make it, and call `rest`, only between steps."""

    def __init__(self, state: State, algorithm: Weights | OuterOptimizer) -> None:
        self._state = state
        self._fixed = _fixed(state, algorithm)
        self._versions = [each._version for each in state.frozen]
        leaves, _ = tree_flatten_with_path(state.export(weights=False)["objects"]["optimizer"])
        tensors = {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
        # A learning rate may be a tensor too.
        self._inner = {name: tensor for name, tensor in tensors.items() if "param_groups" not in name}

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

        state = self._state.export(weights=False)
        objects = state["objects"]
        objects.pop(OUTER, None)
        objects["optimizer"] = tree_map_with_path(unless_sent, objects["optimizer"])
        # Such as a moving average of the model, which no optimizer trains.
        changed = {
            place: local(each)
            for place, each in enumerate(self._state.frozen)
            if each._version != self._versions[place]
        }
        rest = {"state": state, "buffers": self._state.buffers, "frozen": changed}
        return tree_map(_copy, rest)  # type: ignore[no-any-return]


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
    inner = {name: tensor.to(device) for name, (tensor, device) in bulk["inner"].items()}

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
