"""The optimizer and the user's objects in a checkpoint, in a form that any sharding can load.

Their tensors are stored whole, under names that say what they are:

    optimizer.state.PARAMETER.KEY    as `torch.distributed.checkpoint.state_dict` lays an optimizer out
    optimizer.each.N.state...        the same for each of several
    outer.synced.PARAMETER, ...      DiLoCo's outer optimizer
    objects.NAME.PATH                a tensor in the `state_dict` of the object that `manage` got as NAME

The rest is a pickle, the *outline*, in which those names stand for the tensors.
"""

import io
import pickle
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.distributed.tensor import DTensor

from otptorch.training.state.checkpoint.folder import Unusable
from otptorch.training.state.optimizers import EACH, OptimizerList
from otptorch.training.state.state import OUTER, State
from otptorch.training.state.tensors import TensorUnpickler, identity, is_plain, local, spec_of

# Containers that are nested deeper than this give their tensors no names, only numbers.
_DEEPEST = 16


class StoredTensor(NamedTuple):
    """What the outline says of one tensor. It is stored as a plain tuple, since checkpoints outlive this
    code.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str
    # How it was sharded, in the words of `State.layout_of`, or nothing.
    layout: str


def _is_by_index(state_dict: Any) -> bool:
    """Whether it has the shape of a torch optimizer's. TorchTitan's is by name already."""
    return isinstance(state_dict, dict) and {"state", "param_groups"} <= state_dict.keys()


def _group_names(state: State, optimizer: Any) -> list[list[str]]:
    return [[state.name_of[each] for each in group["params"]] for group in optimizer.param_groups]


def _for_each_optimizer(state: State, convert: Callable[[State, Any, Any], Any], state_dict: Any) -> Any:
    """Convert each optimizer's part of `state_dict`. The result has the shape that our optimizer needs."""

    def converted(optimizer: Any, its_state: Any) -> Any:
        return convert(state, optimizer, its_state) if _is_by_index(its_state) else its_state

    is_list = isinstance(state.stateful["optimizer"], OptimizerList)
    states = state_dict.get(EACH, [state_dict])
    if len(states) != len(state.optimizers):
        raise Unusable(f"it has {len(states)} optimizers. Give manage() as many, in the same order")
    results = [converted(*pair) for pair in zip(state.optimizers, states, strict=True)]
    return {EACH: results} if is_list else results[0]


def _optimizer_by_name(state: State, optimizer: Any, by_index: dict[str, Any]) -> dict[str, Any]:
    """torch numbers an optimizer's parameters as this rank has them. A name means the same on any rank."""
    groups = list(zip(by_index["param_groups"], _group_names(state, optimizer), strict=True))
    names = {index: name for group, ours in groups for index, name in zip(group["params"], ours, strict=True)}
    return by_index | {
        "state": {names.get(index, index): each for index, each in by_index["state"].items()},
        "param_groups": [group | {"params": ours} for group, ours in groups],
    }


def _optimizer_by_index(state: State, optimizer: Any, by_name: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `_optimizer_by_name`. Raises Unusable if our groups have other parameters."""
    ours = _group_names(state, optimizer)
    if [set(group["params"]) for group in by_name["param_groups"]] != [set(names) for names in ours]:
        raise Unusable(
            "its optimizer has other parameters, or other groups of them, than this rank's. Build the same "
            "optimizer and, if ranks hold different layers, keep the number of ranks"
        )
    indices = {name: index for index, name in enumerate(name for names in ours for name in names)}
    groups = zip(by_name["param_groups"], ours, strict=True)
    return by_name | {
        "state": {indices.get(name, name): each for name, each in by_name["state"].items()},
        "param_groups": [group | {"params": [indices[name] for name in names]} for group, names in groups],
    }


def _sharded_like(parameter: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
    """Wrap our shard of a tensor that goes with a parameter, so that it is saved as a part of the whole."""
    if not isinstance(parameter, DTensor):
        return shard
    # `DTensor.from_local` would move a shard that is in host memory to the GPU.
    sharded: Any = torch.empty_like(parameter.detach(), dtype=shard.dtype, device=shard.device)
    sharded._local_tensor = shard
    return cast(torch.Tensor, sharded)


def _outer_by_name(state: State, shards: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """One of the outer optimizer's lists, which has a tensor for each trained parameter."""
    pairs = zip(state.trained, shards, strict=True)
    return {state.name_of[parameter]: _sharded_like(parameter, shard) for parameter, shard in pairs}


def by_name(state: State) -> dict[str, Any]:
    """The state of each object, with parameters known by their names. Tensors are not copied."""
    objects = state.state_dicts()
    optimizer = objects.pop("optimizer")
    outer = objects.pop(OUTER, None)
    named = {"optimizer": _for_each_optimizer(state, _optimizer_by_name, optimizer)}
    if outer:
        named["outer"] = {kind: _outer_by_name(state, shards) for kind, shards in outer.items()}
    return named | {"objects": objects}


def load(state: State, named: dict[str, Any]) -> None:
    """The reverse of `by_name`: load the optimizer and the objects."""
    objects = {"optimizer": _for_each_optimizer(state, _optimizer_by_index, named["optimizer"])}
    if "outer" in named:
        objects[OUTER] = {
            kind: [local(tensors[state.name_of[parameter]]) for parameter in state.trained]
            for kind, tensors in named["outer"].items()
        }
    state.load_objects(objects | named["objects"])


def _paths(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor in nested containers, with the dotted path that becomes its name in the checkpoint."""
    if isinstance(value, torch.Tensor):
        yield path.removeprefix("."), value
    elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(item, torch.Tensor | Mapping | list | tuple):
                yield from _paths(item, f"{path}.{key}", depth + 1)


def _key(tensor: torch.Tensor) -> Hashable:
    # A shard may be empty on one rank, and all ranks must find the same names.
    return id(tensor) if isinstance(tensor, DTensor) else identity(tensor)


class _OutlinePickler(pickle.Pickler):
    """Writes each tensor's name in place of the tensor, which it adds to `tensors`."""

    def __init__(self, file: io.BytesIO, state: State, named: dict[str, Any]) -> None:
        super().__init__(file, protocol=5)
        self.tensors: dict[str, torch.Tensor] = {}
        self._state = state
        # A tensor that has several paths goes by the first.
        self._paths = {_key(each): path for path, each in reversed([*_paths(named)]) if self._is_stored(each)}
        self._names: dict[Hashable, str] = {}

    def _is_stored(self, value: object) -> bool:
        """Whether the checkpoint holds it as a tensor. Any other kind pickles itself around plain ones."""
        return is_plain(value) or bool(self._state.layout_of(value))

    def persistent_id(self, value: Any) -> str | None:
        if not self._is_stored(value):
            return None
        key = _key(value)
        if key not in self._names:
            name = self._paths.get(key)
            if name is None or name in self.tensors:
                name = f"unnamed.{len(self.tensors)}"
            self._names[key] = name
            self.tensors[name] = value
        return self._names[key]


def take_apart(state: State, named: dict[str, Any]) -> tuple[bytes, dict[str, torch.Tensor]]:
    """The outline and the tensors of what `by_name` gave."""
    body = io.BytesIO()
    pickler = _OutlinePickler(body, state, named)
    pickler.dump(named)
    stored = []
    for name, tensor in pickler.tensors.items():
        stored.append(tuple(StoredTensor(name, *spec_of(tensor), state.layout_of(tensor))))
    return pickle.dumps((stored, body.getvalue()), protocol=5), pickler.tensors


def put_together(
    state: State, outline: bytes, is_ranks_own: Callable[[str], bool], read: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """The reverse of `take_apart`.

    `read` fills the tensors that it is given, each of which is sharded as we need it now. `is_ranks_own`
    tells by its name whether a tensor was stored for this rank alone.
    """
    stored, body = pickle.loads(outline)
    ours = dict(_paths(by_name(state)))
    owners = ["optimizer", *(f"optimizer.{EACH}.{number}" for number in range(len(state.optimizers)))]
    parameters = {f"{owner}.state.{name}": each for owner in owners for each, name in state.name_of.items()}
    tensors = {}
    for each in map(StoredTensor._make, stored):
        # An optimizer that has not stepped has no tensors yet. They will be sharded as their parameters are.
        like = ours.get(each.name, parameters.get(each.name.rpartition(".")[0]))
        if like is not None and like.shape != each.shape:
            like = None
        tensors[each.name] = _room_for(each, None if is_ranks_own(each.name) else like, state)
    read(tensors)
    named: dict[str, Any] = TensorUnpickler(body, tensors).load()
    return named


def _room_for(stored: StoredTensor, like: torch.Tensor | None, state: State) -> torch.Tensor:
    """An empty tensor to read into. It is sharded as `like` is, or without that as it was when saved."""
    dtype = getattr(torch, stored.dtype)
    if isinstance(like, DTensor):
        return torch.empty_like(like.detach(), dtype=dtype)
    sharded = state.layouts.get(stored.layout)
    if like is None and sharded is not None:
        return torch.distributed.tensor.empty(
            stored.shape, dtype=dtype, device_mesh=sharded.device_mesh, placements=sharded.placements
        )
    device = stored.device if torch.cuda.is_available() else "cpu"
    return torch.empty(stored.shape, dtype=dtype, device=device)
