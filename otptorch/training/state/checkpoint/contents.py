"""What one rank puts into a checkpoint, and how it takes that out again, on torch.distributed.checkpoint.

model.NAME          the model, which can be loaded into any sharding
rankN.model.NAME    rank N's own value of a tensor that is not sharded, and yet differs between ranks
rankN.skeleton      a pickle of the progress, the optimizer and the user's objects, without their tensors
rankN.0, ...        those tensors
"""

import copy
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from otptorch.net.tensors import raw_bytes
from otptorch.training.protocol.progress import Position, Progress
from otptorch.training.rank.ranks import Ranks
from otptorch.training.state.checkpoint.folder import Manifest
from otptorch.training.state.state import OUTER, State
from otptorch.training.state.tensors import TensorSpec, empty, flatten, spec_of, unflatten


@dataclass(frozen=True)
class RankContents:
    """All that one rank saves."""

    step: int
    is_rescue: bool
    model: dict[str, Any]
    skeleton: bytes
    tensors: list[torch.Tensor]

    def on_host(self) -> "RankContents":
        """A copy in host memory, which stays as it is while training goes on."""
        model = {name: _to_host(value) for name, value in self.model.items()}
        return replace(self, model=model, tensors=[_to_host(each) for each in self.tensors])


def _model_of(state: State, *, is_rescue: bool) -> dict[str, Any]:
    """A rescue runs beside the main thread, where the hooks of `state_dict` could start a collective."""
    if is_rescue:
        return {
            name: each.detach() for name, each in [*state.named_parameters.items(), *state.settled_buffers]
        }
    return {name: value for part in state.parts for name, value in part.state_dict().items()}


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def collect(state: State, progress: Progress, owed_steps: Mapping[str, int] | None = None) -> RankContents:
    """The tensors are not copied.

    `owed_steps` makes it a rescue. It says which schedulers the loop had yet to step, and how often.
    """
    is_rescue = owed_steps is not None
    positions = {replica: asdict(position) for replica, position in progress.positions.items()}
    numbers = {"step": progress.step, "synced_step": progress.synced_step, "round": progress.round}
    skeleton, tensors = flatten(
        {
            "progress": {**numbers, "positions": positions},
            "objects": state.export_objects(),
            "owed_steps": dict(owed_steps or {}),
        }
    )
    return RankContents(progress.step, is_rescue, _model_of(state, is_rescue=is_rescue), skeleton, tensors)


def _where(ranks: Ranks) -> dict[str, Any]:
    # torch gives this warning even when it is told that there is only one rank.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    if ranks.group is None:
        return {"no_dist": True}
    return {"process_group": ranks.group}


def _split_model(model: dict[str, Any], ranks: Ranks) -> tuple[dict[str, Any], dict[str, Any]]:
    """What this rank stores under the common names, and what under its own.

    torch keeps a single copy of a tensor that is not a DTensor. Yet those can differ between ranks, as the
    statistics of batch norm do.
    """
    if ranks.size == 1:
        return model, {}
    ours = {
        name: (spec_of(value), zlib.crc32(raw_bytes(value).cpu().numpy().data))
        for name, value in model.items()
        if type(value) is torch.Tensor and value.layout == torch.strided
    }
    first: dict[str, object] = {}
    for theirs in ranks.gather(ours):
        first = theirs | first
    own = {name: model[name] for name in ours if ours[name] != first[name]}
    return {name: value for name, value in model.items() if name not in own}, own


def write(ours: RankContents, path: Path, ranks: Ranks) -> None:
    """All ranks call this. When it returns, their files are on the disk."""
    key = f"rank{ranks.rank}"
    common, own = _split_model(ours.model, ranks)
    contents: dict[str, Any] = {"model": common, f"{key}.skeleton": ours.skeleton}
    contents |= {f"{key}.model.{name}": tensor for name, tensor in own.items()}
    contents |= {f"{key}.{place}": tensor for place, tensor in enumerate(ours.tensors)}
    # Copying ahead would wait for the GPU, on which a collective may be stuck.
    writer = dcp.FileSystemWriter(path, sync_files=True, per_thread_copy_ahead=0)
    dcp.save(contents, storage_writer=writer, **_where(ranks))


def read(state: State, path: Path, manifest: Manifest, ranks: Ranks) -> Progress:
    """All ranks call this. It loads the checkpoint into `state`, and returns its progress."""
    key = f"rank{ranks.rank}"
    state.reshard()
    model = _model_of(state, is_rescue=manifest.is_rescue)
    stored = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    own = {name: value for name, value in model.items() if f"{key}.model.{name}" in stored}
    common = {name: value for name, value in model.items() if name not in own}
    contents: dict[str, Any] = {"model": common, f"{key}.skeleton": b""}
    contents |= {f"{key}.model.{name}": tensor for name, tensor in own.items()}
    dcp.load(contents, checkpoint_id=path, **_where(ranks))
    if not manifest.is_rescue:  # A rescue has been read straight into the parameters and buffers.
        for part in state.parts:
            part.load_state_dict(common | own, strict=len(state.parts) == 1)

    def read_tensors(specs: Sequence[TensorSpec]) -> list[torch.Tensor]:
        tensors = {f"{key}.{place}": empty(spec) for place, spec in enumerate(specs)}
        dcp.load(tensors, checkpoint_id=path, **_where(ranks))
        return [tensor.to(device) for tensor, (*_, device) in zip(tensors.values(), specs, strict=True)]

    rest = unflatten(contents[f"{key}.skeleton"], read_tensors)
    if OUTER not in state.stateful:
        state.algorithm.reset()
    state.load_objects(rest["objects"])
    with warnings.catch_warnings(action="ignore"):  # torch expects the optimizer to step first.
        for name, steps in rest.get("owed_steps", {}).items():
            for _ in range(steps):
                state.stateful[name].step()
    return _progress_from(rest["progress"])


def _progress_from(saved: dict[str, Any]) -> Progress:
    step = saved["step"]
    return Progress(
        step=step,
        synced_step=saved.get("synced_step", step),  # Format 1 was saved only at a sync.
        round=saved["round"],
        saved_step=step,
        positions={replica: Position(**where) for replica, where in saved["positions"].items()},
    )
