"""A checkpoint's model as one safetensors file. Only a small part of it is in memory at a time.

The file is eight bytes with the length of a JSON header, that header, and then the tensors' bytes.
"""

import json
import math
import os
import re
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorStorageMetadata

from otptorch.net.tensors import raw_bytes
from otptorch.training.state.checkpoint import folder
from otptorch.training.state.checkpoint.disks import Disk
from otptorch.training.state.checkpoint.folder import Damaged, Manifest, Unusable
from otptorch.training.state.checkpoint.restoring import check_files
from otptorch.training.state.names import without_wrapper_attributes

# Tensors are read together up to this many bytes, since each reading parses the checkpoint's index anew.
_BATCH_BYTES = 64 << 20
# The format's name for each of torch's types.
_DTYPES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class _Item(NamedTuple):
    """One tensor to export: its `key` in the checkpoint, and its `name` in the file."""

    key: str
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Exported(NamedTuple):
    """What `export` has written, and from which checkpoint."""

    checkpoint: Path
    tensors: int
    bytes: int
    # Entries of the model's state that are not tensors, which the format cannot hold.
    left_out: list[str]
    # Tensors, such as batch norm's statistics, that differ between ranks. The file has the first rank's.
    differing: list[str]


def export(source: Path, target: Path) -> Exported:
    """Write the model in `source` to the file `target`, which is replaced only once the new one is whole.

    `source` is a checkpoint, or a folder of them, of which the newest is taken. Raises Unusable.
    """
    checkpoint = _choose(source)
    try:
        manifest = folder.read_manifest(checkpoint)
        check_files(Disk(), checkpoint, manifest)
    except Damaged as error:
        raise Unusable(f"{checkpoint} is damaged: {error}. Name an earlier checkpoint") from None
    stored = dcp.FileSystemReader(checkpoint).read_metadata().state_dict_metadata
    differing = _differing(stored)
    items, left_out = _model_in(stored, manifest)
    with tempfile.TemporaryDirectory(prefix=".export-", dir=target.parent) as scratch:
        partial = Path(scratch) / target.name
        with partial.open("wb") as file:
            _write(file, checkpoint, items, manifest.step)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    return Exported(checkpoint, len(items), sum(item.bytes for item in items), left_out, differing)


def _choose(source: Path) -> Path:
    if (source / folder.MANIFEST).exists() or (source / ".metadata").exists():
        return source
    for _, path in folder.candidates(source):
        return path
    raise Unusable(f"there is no checkpoint in {source}. Name a job's checkpoint folder, or a step-* in it")


def _differing(stored: Mapping[str, object]) -> list[str]:
    """The model's tensors of which some rank has stored its own. Raises Unusable if one is trained."""

    def names(pattern: str) -> set[str]:
        matches = (re.fullmatch(pattern, key) for key in stored)
        return {match[1] for match in matches if match}

    differing = names(r"rank\d+\.model\.(.+)")
    # The keys do not tell parameters from buffers, but only a parameter has a state in an optimizer.
    trained = differing & names(r"optimizer\.(?:each\.\d+\.)?state\.(.+)\.[^.]+")
    if trained:
        raise Unusable(
            f"its ranks each have a different {min(trained)}, and one file can hold only one. Give each "
            "rank's layers names of their own, or write the model from your loop with replica.once"
        )
    return sorted(differing)


def _model_in(stored: Mapping[str, object], manifest: Manifest) -> tuple[list[_Item], list[str]]:
    """The model's tensors in the file's order, and the names of its entries that are not tensors."""
    names = {key: key.removeprefix("model.") for key in stored if key.startswith("model.")}
    if manifest.v == 1:  # Its names are those of the wrapped model.
        names = {key: without_wrapper_attributes(name) for key, name in names.items()}
        if all(name.startswith("module.") for name in names.values()):
            names = {key: name.removeprefix("module.") for key, name in names.items()}
    items, left_out = [], []
    for key, name in names.items():
        about = stored[key]
        if isinstance(about, TensorStorageMetadata):
            items.append(_Item(key, name, tuple(about.size), about.properties.dtype))
        else:
            left_out.append(name)
    # With the widest first, every tensor begins at a multiple of its own width.
    return sorted(items, key=lambda item: (-item.dtype.itemsize, item.name)), left_out


def _header(items: list[_Item], step: int) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt", "step": str(step)}}
    offset = 0
    for item in items:
        dtype = _DTYPES.get(str(item.dtype).removeprefix("torch."))
        if dtype is None:
            raise Unusable(
                f"{item.name} is of {item.dtype}, which safetensors cannot hold. "
                "Read the checkpoint with torch.distributed.checkpoint"
            )
        fields[item.name] = {
            "dtype": dtype,
            "shape": item.shape,
            "data_offsets": [offset, offset + item.bytes],
        }
        offset += item.bytes
    text = json.dumps(fields).encode()
    # Pad it, so that the tensors begin at a multiple of 8.
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _batches(items: list[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    size = 0
    for item in items:
        if batch and size + item.bytes > _BATCH_BYTES:
            yield batch
            batch = []
            size = 0
        batch.append(item)
        size += item.bytes
    yield batch


def _write(file: BinaryIO, checkpoint: Path, items: list[_Item], step: int) -> None:
    file.write(_header(items, step))
    for batch in _batches(items):
        tensors = {item.key: torch.empty(item.shape, dtype=item.dtype) for item in batch}
        with warnings.catch_warnings(action="ignore"):  # torch warns that there is only one process.
            dcp.load(tensors, checkpoint_id=checkpoint, no_dist=True)
        for item in batch:
            file.write(raw_bytes(tensors.pop(item.key)).numpy().data)
