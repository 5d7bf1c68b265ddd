"""Reading a checkpoint of format 1, which only a job of its own size can.

model.NAME          the model's `state_dict`, with the names of any wrappers in it
rankN.skeleton      a pickle of rank N's progress, optimizer and objects, without their tensors
rankN.0, ...        those tensors, each as rank N's own shard
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from otptorch.training.protocol.place import Place, Plan, Position, Shard
from otptorch.training.protocol.progress import Progress
from otptorch.training.state.checkpoint.folder import Manifest
from otptorch.training.state.state import State
from otptorch.training.state.tensors import TensorSpec, empty, unflatten


def read_objects(
    state: State, manifest: Manifest, rank: int, read: Callable[[dict[str, Any]], None]
) -> Progress:
    """Load all but the model. `read` fills in the items that it is given."""
    skeleton = {f"rank{rank}.skeleton": b""}
    read(skeleton)

    def read_tensors(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
        tensors = {f"rank{rank}.{place}": empty(spec) for place, spec in enumerate(specs)}
        read(tensors)
        return [tensor.to(device) for tensor, (*_, device) in zip(tensors.values(), specs, strict=True)]

    rest = unflatten(skeleton[f"rank{rank}.skeleton"], read_tensors)
    state.load_objects(rest["objects"])
    step = rest["progress"]["step"]
    positions = rest["progress"]["positions"]
    place = Place(
        step,
        Plan("own", manifest.ranks, rank, shards=manifest.replicas),
        per_step=manifest.replicas,
        batches={replica: each["batches"] for replica, each in positions.items()},
        shards={replica: Shard(each["batches"]) for replica, each in positions.items()},
        positions={replica: _position(**each) for replica, each in positions.items()},
        is_format_1=True,
    )
    return Progress(step=step, synced_step=step, round=rest["progress"]["round"], place=place)


def _position(batches: int, snapshot: bytes) -> Position:
    """Format 1's place in one replica's own data, in today's form."""
    if not snapshot:
        return Position(batches)
    epoch, count, state = pickle.loads(snapshot)
    return Position(batches, bookmarks=pickle.dumps([(epoch, count, (), pickle.dumps(state))]))
