"""What a heal copies. It comes in two parts, in every sync mode.

The *bulk* is the last synced state, which stands still until the next sync, with the frozen parameters and
the optimizer's tensors. The *rest* is small, and is taken last: the progress, the buffers and the user's
other objects. So under LocalSGD and DiLoCo, where the donor trains on, the joiner starts at the step that the
donor has reached by then, and ends the round with the same learning rate.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_map, tree_map_with_path

from otptorch.training.protocol.actions import Loaded
from otptorch.training.rank.devices import wait_for_gpu
from otptorch.training.state.heal.destination import Destination
from otptorch.training.state.state import OUTER, State
from otptorch.training.state.tensors import checksum, copy_of, fill, local, mark_of, spec_of


@dataclass(frozen=True)
class _InBulk:
    """In the rest, this stands for a tensor of the optimizer that has come with the bulk."""

    name: str


class DonatedState:
    """The donor's side of one heal. Make it, and call `rest`, on the main thread.

    A donor that `trains_on` steps its optimizer while the bulk is sent, so whatever its steps change is
    copied first. Any other donor sends its tensors from where they lie. That includes one that `lends`, which
    computes forward and backward passes meanwhile, but makes no update.
    """

    def __init__(self, state: State, *, trains_on: bool, lends: bool = False) -> None:
        self._state = state
        self._trains_on = trains_on
        self._fixed = _fixed_tensors(state)
        self._optimizer = _optimizer_tensors(state.export_object("optimizer"))
        wait_for_gpu()
        # The loop's own code may change these before the rest is taken, and they are then sent again.
        self._watched = {
            "frozen": state.frozen if trains_on or lends else [],
            "synced": state.trained if lends else [],
        }
        self._marks = {part: [*map(self._mark, watched)] for part, watched in self._watched.items()}

    def _mark(self, parameter: torch.Tensor) -> object:
        """A value that changes when the parameter does.

        Only a checksum shows every change. A donor that lends goes without one, because all the other
        replicas would wait for it at the end of the step.
        """
        if self._trains_on:
            return mark_of(parameter), checksum(local(parameter))
        return mark_of(parameter)

    def bulk(self) -> dict[str, Any]:
        """The first part. Any thread may call this, but it must have returned by the optimizer's next step.

        Otherwise the donor's ranks would copy different steps, and those of the joiner's ranks that hold the
        same weights would drift apart.
        """
        tensors = self._optimizer
        devices = {name: tensor.device.type for name, tensor in tensors.items()}
        if self._trains_on:
            tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
        return {"bulk": {**self._fixed, "optimizer": tensors, "devices": devices}}

    def rest(
        self, *, trains_on: bool, repeats_turn: bool = False, is_mid_turn: bool = False
    ) -> dict[str, Any]:
        """The second part.

        With `repeats_turn`, the donor's loop has not finished the turn of its last step, so the joiner is
        told the step before and runs that turn too. `is_mid_turn` says that the loop's own code may have
        changed the state in that turn already.
        """

        def unless_sent(path: Any, leaf: Any) -> Any:
            name = keystr(path)
            return _InBulk(name) if name in self._optimizer else leaf

        wait_for_gpu()
        rest = _small_parts(self._state)
        objects = rest["objects"]
        objects["optimizer"] = tree_map_with_path(unless_sent, objects["optimizer"])
        if trains_on:
            rest = tree_map(copy_of, rest)
        changed = {part: self._changed_in(part) for part in self._watched}
        wait_for_gpu()
        progress = replace(self._state.progress, step=self._state.progress.step - repeats_turn)
        return {"rest": {**rest, **changed, "loaded": Loaded(progress, trains_on, is_mid_turn)}}

    def _changed_in(self, part: str) -> dict[int, torch.Tensor]:
        """Copies of the parameters that have changed since the bulk was taken, by their places in that part.

        A frozen parameter can change too, such as a moving average of the model that no optimizer trains.
        """
        changed = {}
        for place, parameter in enumerate(self._watched[part]):
            if self._mark(parameter) != self._marks[part][place]:
                changed[place] = local(parameter).to("cpu", copy=True)
        return changed


def _fixed_tensors(state: State) -> dict[str, list[torch.Tensor]]:
    """The tensors that no inner step changes, so that they can be sent while the donor trains."""
    return {"synced": state.algorithm.last_synced(), "frozen": [local(each) for each in state.frozen]}


def _optimizer_tensors(optimizer_state: object) -> dict[str, torch.Tensor]:
    """The tensors in an optimizer's state dict, by their paths in it."""
    leaves, _ = tree_flatten_with_path(optimizer_state)
    tensors = {keystr(path): leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    # A learning rate may be a tensor too, and must be as new as the scheduler.
    return {name: tensor for name, tensor in tensors.items() if "param_groups" not in name}


def _small_parts(state: State) -> dict[str, Any]:
    """What is sent in the rest: the buffers, and the state dict of each managed object."""
    objects = state.export_objects()
    objects.pop(OUTER, None)  # It is in the bulk.
    return {"objects": objects, "buffers": [local(each) for _, each in state.settled_buffers]}


def destination_in(state: State) -> Destination:
    """The joiner's own tensors, under the names that the donor's have in the two parts."""
    bulk = {**_fixed_tensors(state), "optimizer": _optimizer_tensors(state.export_object("optimizer"))}
    rest = _small_parts(state)
    del rest["objects"]["optimizer"]
    wait_for_gpu()  # A kernel that is still queued would overwrite what arrives.
    return Destination({"bulk": bulk, "rest": rest})


def update_bulk(bulk: dict[str, Any], rest: dict[str, Any]) -> None:
    """Put the parameters that were sent again where their first copies arrived."""
    for part in ("frozen", "synced"):
        fill([bulk[part][place] for place in rest[part]], [*rest[part].values()])


def load(state: State, bulk: dict[str, Any], rest: dict[str, Any]) -> Loaded:
    """The joiner's side. It leaves `state.progress` alone, since another rank's load may yet fail."""
    state.reshard()
    ours = _fixed_tensors(state)
    for part in ours:
        fill(ours[part], bulk[part])
    state.algorithm.resume()

    # TorchTitan's optimizers make a state of their own before they load one, so we use its memory.
    room = _optimizer_tensors(state.export_object("optimizer"))

    def from_bulk(leaf: Any) -> Any:
        if not isinstance(leaf, _InBulk):
            return leaf
        tensor, device = bulk["optimizer"][leaf.name], bulk["devices"][leaf.name]
        if leaf.name in room and spec_of(room[leaf.name]) == (*spec_of(tensor)[:2], device):
            return room[leaf.name].detach().copy_(tensor)
        return tensor.to(device)

    objects = rest["objects"]
    objects["optimizer"] = tree_map(from_bulk, objects["optimizer"])
    if OUTER in state.stateful:
        objects[OUTER] = state.export_object(OUTER)
    state.load_objects(objects)
    fill(state.buffers, rest["buffers"])
    loaded: Loaded = rest["loaded"]
    return loaded
