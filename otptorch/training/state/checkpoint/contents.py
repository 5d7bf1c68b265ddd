"""What one rank puts into a checkpoint, and how it takes that out again, on torch.distributed.checkpoint.

    model.NAME          the model, by names that no wrapper changes
    optimizer.*, ...    the tensors of the optimizer and of the user's objects: see objects.py
    rankN.KEY           rank N's own value of any of those that is not sharded, and yet differs between ranks
    rankN.outline       the optimizer and the objects, without their tensors
    rankN.progress      the step, the place in the data and the rank's seed, in MessagePack

A job with another number of ranks loads the tensors into its own sharding, and takes the rest from rank 0.
"""

import copy
import re
import warnings
import zlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import torch
import torch.distributed.checkpoint as dcp

from otptorch.net.tensors import host_view, raw_bytes
from otptorch.training.compat import dcp_files
from otptorch.training.protocol.place import Place, Position
from otptorch.training.protocol.progress import Progress
from otptorch.training.rank.ranks import Ranks
from otptorch.training.state.checkpoint import format_1, objects
from otptorch.training.state.checkpoint.disks import Disk
from otptorch.training.state.checkpoint.folder import Manifest, Unusable
from otptorch.training.state.checkpoint.restoring import Checkpoint
from otptorch.training.state.state import OUTER, State
from otptorch.training.state.tensors import is_plain, spec_of

# Fills in the items that it is given. All ranks call it alike.
_Read = Callable[[dict[str, Any]], None]


class _SavedProgress(msgspec.Struct):
    """A `Progress` as a checkpoint stores it.

    Later releases may add fields with defaults, here and at the end of those in `Place`, but change no more.
    """

    step: int
    synced_step: int
    round: int
    seed: int
    place: Place
    # Which schedulers the loop had yet to step, and how often.
    owed_steps: dict[str, int]
    updates: tuple[int, ...] = ()


@dataclass(frozen=True)
class RankContents:
    """All that one rank saves."""

    step: int
    is_rescue: bool
    # By their keys in the checkpoint. All but a model's extra state are tensors.
    items: dict[str, Any]
    outline: bytes
    progress: bytes

    def on_host(self) -> "RankContents":
        """A copy in host memory, which stays as it is while training goes on."""
        return replace(self, items={key: _to_host(value) for key, value in self.items.items()})


def _model_of(state: State, *, is_rescue: bool) -> dict[str, Any]:
    """The model's entries, uncopied.

    A rescue runs beside the main thread, where the hooks of `state_dict` could start a collective. So it
    takes the parameters and buffers themselves.
    """
    if is_rescue:
        return {
            name: each.detach() for name, each in [*state.named_parameters.items(), *state.settled_buffers]
        }
    return {name: value for part in state.parts for name, value in part.state_dict().items()}


def _to_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    return copy.deepcopy(value)


def collect(
    state: State, progress: Progress, owed_steps: Mapping[str, int], *, is_rescue: bool = False
) -> RankContents:
    """What this rank is to save, uncopied. `owed_steps` says how often the loop has yet to step each
    scheduler.
    """
    outline, tensors = objects.take_apart(state, objects.by_name(state))
    model = _model_of(state, is_rescue=is_rescue)
    items = {f"model.{state.plain_name(name)}": value for name, value in model.items()} | tensors
    # A job that resumes may be given more epochs, and finds out again where its data ends.
    shards = {number: shard._replace(has_ended=False) for number, shard in progress.place.shards.items()}
    # That job will also have other hosts, whose speed is not known yet.
    place = replace(progress.place, shards=shards, slowness={})
    saved = _SavedProgress(
        progress.step,
        progress.synced_step,
        progress.round,
        progress.seed,
        place,
        dict(owed_steps),
        progress.updates,
    )
    return RankContents(progress.step, is_rescue, items, outline, msgspec.msgpack.encode(saved))


def _where(ranks: Ranks) -> dict[str, Any]:
    """The arguments that tell torch which ranks save or load together."""
    # torch gives this warning even when it is told that there is only one rank.
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    if ranks.group is None:
        return {"no_dist": True}
    return {"process_group": ranks.group}


def _differing(items: dict[str, Any], ranks: Ranks) -> set[str]:
    """The keys that this rank must store as its own.

    torch keeps a single copy of a tensor that is not a DTensor. Yet those can differ between ranks, as the
    statistics of batch norm do.
    """
    if ranks.size == 1:
        return set()
    ours = {
        key: (spec_of(value), zlib.crc32(host_view(raw_bytes(value).cpu())))
        for key, value in items.items()
        if is_plain(value)
    }
    # For each key, the value of the lowest rank that has one. That is the copy which all can share.
    first: dict[str, object] = {}
    for theirs in ranks.gather(ours):
        first = theirs | first
    return {key for key in ours if ours[key] != first[key]}


def write(ours: RankContents, disk: Disk, path: Path, ranks: Ranks) -> None:
    """All ranks call this. When it returns, their files are on the disk."""
    rank = f"rank{ranks.rank}"
    own = _differing(ours.items, ranks)
    contents = {f"{rank}.{key}" if key in own else key: value for key, value in ours.items.items()}
    contents |= {f"{rank}.outline": ours.outline, f"{rank}.progress": ours.progress}
    dcp.save(contents, storage_writer=dcp_files.writer_for(disk, path), **_where(ranks))


def read(state: State, checkpoint: Checkpoint, ranks: Ranks, own_seed: int) -> Progress:
    """All ranks call this. It loads the checkpoint into `state`, and returns its progress.

    `own_seed` is for a rank that the checkpoint has no seed for. Raises Unusable.
    """
    path, manifest, disk = checkpoint
    stored = dcp_files.reader_for(disk, path).read_metadata().state_dict_metadata
    is_resized = manifest.ranks != ranks.size
    if is_resized:
        _check_resizable(state, stored, manifest)
    rank = "rank0" if is_resized else f"rank{ranks.rank}"

    def is_own(key: str) -> bool:
        return f"{rank}.{key}" in stored

    def read_items(items: dict[str, Any]) -> None:
        keys = {key: f"{rank}.{key}" if is_own(key) else key for key in items}
        contents = {keys[key]: value for key, value in items.items()}
        dcp.load(contents, storage_reader=dcp_files.reader_for(disk, path), **_where(ranks))
        items.update({key: contents[keys[key]] for key in items})

    _read_model(state, manifest, read_items)
    if OUTER not in state.stateful:
        # DiLoCo's synced weights are in the checkpoint. LocalSGD's begin as the weights just read.
        state.algorithm.reset()
    if manifest.v == 1:
        progress = format_1.read_objects(state, manifest, ranks.rank, read_items)
        _follow_new_dtype(state, stored)
        return replace(progress, saved_step=progress.step, seed=own_seed)

    own: dict[str, Any] = {"outline": b"", "progress": b""}
    read_items(own)
    objects.load(state, objects.put_together(state, own["outline"], is_own, read_items))
    _follow_new_dtype(state, stored)
    saved = msgspec.msgpack.decode(own["progress"], type=_SavedProgress)
    with warnings.catch_warnings(action="ignore"):  # torch expects the optimizer to step first.
        for name, steps in saved.owed_steps.items():
            for _ in range(steps):
                state.stateful[name].step()
    place = saved.place
    if place.plan and place.plan.kind == "stream":
        place = replace(place, positions=_all_positions(manifest, ranks, read_items))
    seed = own_seed if is_resized else saved.seed
    return Progress(
        step=saved.step,
        synced_step=saved.synced_step,
        round=saved.round,
        saved_step=saved.step,
        place=place,
        seed=seed,
        updates=saved.updates,
    )


def _follow_new_dtype(state: State, stored: Mapping[str, Any]) -> None:
    """If the model was saved in another dtype than it has now, let torch cast the optimizer's tensors too."""
    for name, parameter in state.named_parameters.items():
        saved = stored.get(f"model.{state.plain_name(name)}")
        if isinstance(saved, dcp.TensorStorageMetadata) and saved.properties.dtype != parameter.dtype:
            optimizer = state.stateful["optimizer"]
            optimizer.load_state_dict(optimizer.state_dict())
            return


def _check_resizable(state: State, stored: Collection[str], manifest: Manifest) -> None:
    """Raise Unusable if ranks had trained tensors of their own, which another number of ranks cannot share
    out.
    """
    parameters = {f"model.{name}" for name in state.name_of.values()}
    for key in stored:
        match = re.fullmatch(r"rank\d+\.(.+)", key)
        if match and (match[1] in parameters or match[1].startswith(("optimizer.", "outer."))):
            raise Unusable(
                f"its ranks each had a {match[1]} of their own that is no DTensor, so it cannot be sharded "
                f"anew. Give each replica {manifest.ranks} ranks"
            )


def _read_model(state: State, manifest: Manifest, read_items: _Read) -> None:
    state.reshard()
    model = _model_of(state, is_rescue=manifest.is_rescue)
    keys = {name: f"model.{name if manifest.v == 1 else state.plain_name(name)}" for name in model}
    items = {keys[name]: value for name, value in model.items()}
    read_items(items)
    if not manifest.is_rescue:  # A rescue has been read straight into the parameters and buffers.
        for part in state.parts:
            part.load_state_dict({name: items[keys[name]] for name in model}, strict=len(state.parts) == 1)


def _all_positions(manifest: Manifest, ranks: Ranks, read_items: _Read) -> dict[int, Position]:
    """The positions of all ranks' shards, since which rank reads which may have changed."""
    items: dict[str, Any] = {
        f"rank{rank}.progress": b"" for rank in range(ranks.rank, manifest.ranks, ranks.size)
    }
    read_items(items)
    ours = [msgspec.msgpack.decode(each, type=_SavedProgress).place.positions for each in items.values()]
    everyone = [each for theirs in ranks.gather(ours) for positions in theirs for each in positions.items()]
    # A rank may still have an old position in a shard that has gone to another.
    return dict(sorted(everyone, key=lambda each: each[1].batches))
