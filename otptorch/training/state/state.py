"""A rank's share of the training state: what a heal copies and a checkpoint saves."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map

from otptorch.training.protocol.place import Reading
from otptorch.training.protocol.progress import Optimizers, Progress, chosen
from otptorch.training.settings import EveryStep, Sync
from otptorch.training.state.algorithms import OuterOptimizer, algorithm_for
from otptorch.training.state.names import PlainNames
from otptorch.training.state.optimizers import OptimizerList, loading_unchanged, parameters_of
from otptorch.training.state.tensors import fill, local

# DiLoCo's outer optimizer is saved under this name, beside the user's objects.
OUTER = "outer optimizer"


def _layout(tensor: DTensor) -> str:
    """How it is sharded, such as "dp,tp:S0,R". Checkpoints hold this, and torch's spelling may change."""
    placements = (
        "R" if each.is_replicate() else f"S{getattr(each, 'dim', '?')}" for each in tensor.placements
    )
    return f"{','.join(tensor.device_mesh.mesh_dim_names or ())}:{','.join(placements)}"


class State:
    """The model, the optimizer and the user's objects on one rank, with the progress that they stand for.

    `parts` are the model's modules on this rank, of which a pipeline may have several. `stateful` has the
    optimizer, as "optimizer", and the user's objects. Only the main thread changes any of it: see guard.py.
    """

    def __init__(self, parts: Sequence[torch.nn.Module], stateful: Mapping[str, Any], sync: Sync) -> None:
        self.parts = parts
        # This describes the tensors as they are. In the middle of a step, the state machine's progress may be
        # ahead.
        self.progress = Progress()
        self.stateful = dict(stateful)
        self.reshard()
        # These are taken now, and not through state_dict(), whose hooks may run collectives. FSDP also
        # swaps a module's parameters while it computes.
        self.named_parameters = {
            name: each for part in parts for name, each in part.named_parameters(remove_duplicate=False)
        }
        self.plain_name = PlainNames(parts)
        # A parameter that is tied to others goes by the first of its names.
        self.name_of = {each: self.plain_name(name) for name, each in reversed(self.named_parameters.items())}
        self.parameters = list(dict.fromkeys(parameter for part in parts for parameter in part.parameters()))
        optimizer = stateful["optimizer"]
        self.optimizers = optimizer.optimizers if isinstance(optimizer, OptimizerList) else [optimizer]
        self.optimized = parameters_of(optimizer)
        if not self.optimized <= set(self.parameters):
            raise ValueError(
                "manage(): the optimizer has parameters outside the model, which would not be synced. "
                "Put everything that is trained into one torch.nn.ModuleDict."
            )
        # Frozen parameters that the optimizer knows may be unfrozen later.
        self.trained = [each for each in self.parameters if each.requires_grad or each in self.optimized]
        trained = set(self.trained)
        self.frozen = [each for each in self.parameters if each not in trained]
        # A parameter for each way in which any is sharded.
        self.layouts = {_layout(each): each for each in self.parameters if isinstance(each, DTensor)}
        self.has_rounds = not isinstance(sync, EveryStep)
        self.algorithm = algorithm_for(sync, self.trained)
        if isinstance(self.algorithm, OuterOptimizer):
            self.stateful[OUTER] = self.algorithm
        # While a step is being computed: copies of the buffers from before its forward pass.
        self._buffers_before_step: list[tuple[str, torch.Tensor]] | None = None
        # In the middle of a round: the data that our weights have been trained on since the last sync.
        self._unsynced: Reading | None = None
        # How many updates, syncs and heals have ended. It is the same on all ranks that are equally far.
        self.changes = 0

    def optimizers_in(self, optimizers: Optimizers | None) -> list[Any]:
        """With None, all of them."""
        return chosen(optimizers, self.optimizers)

    def places_of(self, optimizers: Optimizers | None) -> Sequence[int]:
        """The places, among the trained parameters, of those that these optimizers train."""
        if optimizers is None:
            return range(len(self.trained))
        theirs = set().union(*map(parameters_of, self.optimizers_in(optimizers)))
        return [place for place, each in enumerate(self.trained) if each in theirs]

    @property
    def object_names(self) -> list[str]:
        """The names of the objects that `manage` was given as keywords."""
        return [name for name in self.stateful if name not in ("optimizer", OUTER)]

    def reshard(self) -> None:
        """Have FSDP drop the weights that it keeps gathered after a forward pass. No heal or sync reaches
        those.
        """
        for module in (module for part in self.parts for module in part.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()

    def forget_warm_up(self) -> None:
        """Undo what a forward and backward pass in the user's set-up has left behind."""
        self.reshard()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def complete_gradients(self) -> None:
        """Tensor parallelism can leave a gradient as partial sums. Give each the layout of its parameter."""
        for each in self.trained:
            gradient = each.grad
            if not (isinstance(each, DTensor) and isinstance(gradient, DTensor)):
                continue
            if gradient.placements != each.placements:
                each.grad = gradient.redistribute(placements=each.placements)

    def _named_buffers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The buffers that a state_dict would have. They are looked up each time, as a module may replace
        them.
        """
        for part in self.parts:
            for path, module in part.named_modules():
                for name, buffer in module.named_buffers(recurse=False):
                    if name not in module._non_persistent_buffers_set:
                        yield f"{path}.{name}".removeprefix("."), buffer

    @property
    def buffers(self) -> list[torch.Tensor]:
        return [local(buffer) for _, buffer in self._named_buffers()]

    @property
    def settled_buffers(self) -> list[tuple[str, torch.Tensor]]:
        """The buffers by name as of the last whole step, whatever a forward pass is doing to them now."""
        if self._buffers_before_step is None:
            return list(self._named_buffers())
        return self._buffers_before_step

    def begin_step(self) -> None:
        """Copy the buffers, so that they can be saved or set back if this step is never taken."""
        self._buffers_before_step = [(name, each.detach().clone()) for name, each in self._named_buffers()]

    def undo_forward_pass(self) -> None:
        """Set the buffers back, such as running statistics, for a step that does not count."""
        fill(self.buffers, [local(each) for _, each in self.settled_buffers])

    def settle(self, progress: Progress, unsynced: Reading | None = None) -> None:
        """An update, a sync or a heal has ended, and has brought the state to `progress`.

        In the middle of a round, `unsynced` is the data that has been trained on since the last sync.
        """
        self._buffers_before_step = None
        self._unsynced = unsynced
        self.changes += 1
        self.progress = progress

    def progress_to_save(self, replica: int) -> Progress:
        """The progress that goes with our own weights.

        In the middle of a round, those have been trained on more data than the last sync has counted.
        """
        progress = self.progress
        if self._unsynced is None:
            return progress
        place = progress.place.after({replica: self._unsynced}, progress.step, is_every_step=False)
        return replace(progress, place=place)

    def check_gradients(self) -> None:
        """Raise ValueError if the loop has begun to train a parameter that is not being synced."""
        if any(each.grad is not None for each in self.frozen):
            raise ValueError(
                "A parameter that was frozen at manage() has a gradient, and would not be synced. "
                "Give it to the optimizer from the start."
            )

    def state_dicts(self) -> dict[str, Any]:
        """The state of each object. Tensors are not copied."""
        return {name: each.state_dict() for name, each in self.stateful.items()}

    def export_objects(self) -> dict[str, Any]:
        """Like `state_dicts`, but with each DTensor unwrapped, so that another replica can load it."""
        return {name: tree_map(self.unwrap, each) for name, each in self.state_dicts().items()}

    def layout_of(self, value: object) -> str:
        """How a DTensor is sharded, if some parameter is sharded so too. For anything else it is ""."""
        if isinstance(value, DTensor) and _layout(value) in self.layouts:
            return _layout(value)
        return ""

    def export_object(self, name: str) -> Any:
        return tree_map(self.unwrap, self.stateful[name].state_dict())

    def load_objects(self, objects: Mapping[str, Any]) -> None:
        """The reverse of `export_objects`. Raises ValueError if they are not the objects that we have."""
        if objects.keys() != self.stateful.keys():
            raise ValueError(
                f"The state to load has {sorted(objects)}, and ours has {sorted(self.stateful)}. "
                "Give manage() the same objects, and the job the same sync, as when it was made."
            )
        for name in self.stateful:
            self.load_object(name, objects[name])

    def load_object(self, name: str, exported: Any) -> None:
        with loading_unchanged(self.stateful[name]):
            self.stateful[name].load_state_dict(tree_map(self.wrap, exported, is_leaf=_is_shard))

    def unwrap(self, value: Any) -> Any:
        """A DTensor as a dict with this rank's shard and its layout. Anything else stays as it is.

        The DTensor itself would bring its device mesh along, which is of its own replica's process groups.
        """
        if self.layout_of(value):
            return {
                "shard": local(value),
                "layout": _layout(value),
                "shape": [*value.shape],
                "stride": value.stride(),
            }
        return value

    def wrap(self, value: Any) -> Any:
        """The reverse of `unwrap`. The DTensor is on our own device mesh."""
        if not _is_shard(value):
            return value
        like = self.layouts.get(value["layout"])
        if like is None:
            raise ValueError(f"The state to load is sharded as {value['layout']}. Use the same parallelism.")
        return DTensor.from_local(
            value["shard"],
            like.device_mesh,
            like.placements,
            shape=torch.Size(value["shape"]),
            stride=value["stride"],
        )


def _is_shard(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"shard", "layout", "shape", "stride"}
