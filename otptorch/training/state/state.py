"""A rank's share of the training state: what a heal copies and a checkpoint saves."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from otptorch.training.state.tensors import local

OUTER = "outer optimizer"


@dataclass
class Position:
    """How far one replica has read: `batches` in all, and a snapshot of its loader from some time before."""

    batches: int = 0
    snapshot: bytes = b""


@dataclass
class Progress:
    step: int = 0
    round: int = 0
    saved_step: int = 0
    # Set by the sync at which the replicas agreed to end: "finished" or "stopped".
    ending: str = ""
    # Set until the first step, while replicas take their initial weights from the founder.
    is_fresh: bool = True
    positions: dict[int, Position] = field(default_factory=dict)


def _layout(tensor: DTensor) -> str:
    """Spelt out here, because checkpoints hold it and torch's own spelling may change."""
    placements = (
        "R" if each.is_replicate() else f"S{getattr(each, 'dim', '?')}" for each in tensor.placements
    )
    return f"{','.join(tensor.device_mesh.mesh_dim_names or ())}:{','.join(placements)}"


def fill(ours: Sequence[torch.Tensor], theirs: Sequence[torch.Tensor]) -> None:
    if [tensor.shape for tensor in ours] != [tensor.shape for tensor in theirs]:
        raise ValueError("The donor's model has other shapes than ours. Build the same in each.")
    for tensor, value in zip(ours, theirs, strict=True):
        tensor.copy_(value)


class State:
    def __init__(self, parts: Sequence[torch.nn.Module], stateful: Mapping[str, Any]) -> None:
        self.parts = parts
        self.progress = Progress()
        self.stateful = dict(stateful)
        self.reshard()
        # Taken now, and not through state_dict(): its hooks may run collectives, which would deadlock when
        # a replica's ranks donate to different joiners, and FSDP swaps parameters while it computes.
        self.parameters = list(dict.fromkeys(parameter for part in parts for parameter in part.parameters()))
        optimized = {each for group in stateful["optimizer"].param_groups for each in group["params"]}
        if not optimized <= set(self.parameters):
            raise ValueError(
                "manage(): the optimizer has parameters outside the model, which would not be synced. "
                "Put everything that is trained into one torch.nn.ModuleDict."
            )
        # Frozen parameters that the optimizer knows may be unfrozen later.
        self.trained = [each for each in self.parameters if each.requires_grad or each in optimized]
        trained = set(self.trained)
        self.frozen = [each for each in self.parameters if each not in trained]
        self._layouts = {_layout(each): each for each in self.parameters if isinstance(each, DTensor)}

    def reshard(self) -> None:
        """After a forward pass alone, FSDP keeps gathered weights, which no heal or sync would reach."""
        for module in (module for part in self.parts for module in part.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()

    def forget_warm_up(self) -> None:
        self.reshard()
        for parameter in self.parameters:
            parameter.grad = None

    @property
    def buffers(self) -> list[torch.Tensor]:
        modules = (module for part in self.parts for module in part.modules())
        return [
            local(buffer)
            for module in modules
            for name, buffer in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]

    def copy_buffers(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in self.buffers]

    def check_gradients(self) -> None:
        if any(each.grad is not None for each in self.frozen):
            raise ValueError(
                "A parameter that was frozen at manage() has a gradient, and would not be synced. "
                "Give it to the optimizer from the start."
            )

    def export(self, *, weights: bool = True) -> dict[str, Any]:
        """Plain containers only, since checkpoints outlive this code. Tensors are not copied."""
        objects = {name: self.export_object(name) for name in self.stateful}
        state = {"progress": asdict(self.progress), "objects": objects}
        return state | ({"weights": [*map(local, self.parameters), *self.buffers]} if weights else {})

    def export_object(self, name: str) -> Any:
        return tree_map(self._unwrap, self.stateful[name].state_dict())

    def load(self, state: dict[str, Any]) -> None:
        if state["objects"].keys() != self.stateful.keys():
            raise ValueError(
                f"The state to load has {sorted(state['objects'])}, and ours has {sorted(self.stateful)}. "
                "Give manage() the same objects, and the job the same sync, as when it was made."
            )
        self.reshard()
        if "weights" in state:
            fill([*map(local, self.parameters), *self.buffers], state["weights"])
        for name, each in self.stateful.items():
            each.load_state_dict(tree_map(self._wrap, state["objects"][name], is_leaf=_is_shard))
        positions = {replica: Position(**where) for replica, where in state["progress"]["positions"].items()}
        self.progress = Progress(**state["progress"] | {"positions": positions})

    def _unwrap(self, value: Any) -> Any:
        if isinstance(value, DTensor) and _layout(value) in self._layouts:
            return {
                "shard": local(value),
                "layout": _layout(value),
                "shape": [*value.shape],
                "stride": value.stride(),
            }
        return value

    def _wrap(self, value: Any) -> Any:
        if not _is_shard(value):
            return value
        if (like := self._layouts.get(value["layout"])) is None:
            raise ValueError(f"The state to load is sharded as {value['layout']}. Use the same parallelism.")
        shape, stride = torch.Size(value["shape"]), value["stride"]
        return DTensor.from_local(
            value["shard"], like.device_mesh, like.placements, shape=shape, stride=stride
        )


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shard", "layout", "shape", "stride"}
