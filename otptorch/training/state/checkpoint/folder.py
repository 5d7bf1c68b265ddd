"""A folder of checkpoints: their names, their manifests and checksums, and its locks. It imports no torch.

    step-00000500/      a whole checkpoint
    step-00000500.old/  one that was being replaced when its writer died. It is as good as any.
    partial-500-*/      one that is being written or removed
    damaged-step-*/     one that failed its checksums, and was passed over
    .otptorch/          locks

Invariants:

1. A checkpoint takes its name only when all of it is on the disk, and loses it before any of it is removed.
2. Its manifest has a checksum of each of its files, and one of itself.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import msgspec

FORMAT_VERSION = 2
MANIFEST = "otptorch.json"
LOCKS = ".otptorch"
# How often `rescue_lock` tries again. A lock that blocks could have no deadline.
_POLL_SECONDS = 0.02


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


class Unusable(Exception):
    """A checkpoint is whole, but this job may not or cannot resume from it. The message has the cure."""


class Manifest(msgspec.Struct, frozen=True):
    """What a checkpoint says of itself. `v` is its format, and `ranks` is how many each replica had."""

    v: int
    step: int
    replicas: int
    ranks: int
    # Format 1 has none of the following.
    job: str | None = None
    # A rescue cannot call the model's `state_dict`, and stores parameters and buffers by their own names.
    model: Literal["state_dict", "parameters"] = "state_dict"
    # The SHA-256 of each other file.
    files: dict[str, str] = {}

    @property
    def is_rescue(self) -> bool:
        return self.model == "parameters"


def _with_checksum(fields: dict[str, Any]) -> bytes:
    """A manifest's text. Every later format must keep this scheme, or a newer manifest would look damaged."""
    checksum = hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
    return json.dumps({**fields, "checksum": checksum}, sort_keys=True, indent=1).encode() + b"\n"


@contextmanager
def bad_sectors_are_damage(name: str) -> Iterator[None]:
    """Turn an I/O error on the file `name` into Damaged, so that an earlier checkpoint is tried.

    A disk, or a file system with checksums of its own, refuses to read a damaged file.
    """
    try:
        yield
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        raise Damaged(f"{name} cannot be read: {error.strerror}") from None


def read_manifest(checkpoint: Path) -> Manifest:
    """Raises Damaged or Unusable."""
    try:
        with bad_sectors_are_damage(MANIFEST):
            text = (checkpoint / MANIFEST).read_bytes()
        fields = msgspec.json.decode(text, type=dict[str, Any])
        is_format_1 = fields.get("v") == 1 and fields.keys() == {"v", "step", "replicas", "ranks"}
        fields.pop("checksum", None)
        if not is_format_1 and text != _with_checksum(fields):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        if fields.get("v", 0) > FORMAT_VERSION:
            raise Unusable(f"{checkpoint} was written by a newer otptorch. Upgrade, or use another folder")
        return msgspec.convert(fields, Manifest)
    except FileNotFoundError:
        raise Damaged(f"it has no {MANIFEST}") from None
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise Damaged(f"{MANIFEST} cannot be read: {error}") from None


def checksums(files: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each file, by its name."""
    found = {}
    for path in files:
        with path.open("rb") as file:
            found[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def check_checksums(checkpoint: Path, manifest: Manifest, share: slice) -> None:
    """Raises Damaged unless that `share` of its files is as the manifest says."""
    for name in sorted(manifest.files)[share]:
        if not (checkpoint / name).is_file():
            raise Damaged(f"{name} is missing")
        with bad_sectors_are_damage(name):
            found = checksums([checkpoint / name])[name]
        if found != manifest.files[name]:
            raise Damaged(f"{name} does not match its checksum")


def checksums_of_rank(partial: Path, rank: int) -> dict[str, str]:
    """Of the files that one rank has written. torch names them after it, and has rank 0 write the index."""
    files = list(partial.glob(f"__{rank}_*"))
    if rank == 0:
        files.append(partial / ".metadata")
    return checksums(files)


def candidates(folder: Path) -> list[tuple[int, Path]]:
    """All that have a checkpoint's name, damaged or not, each with its step. The newest come first."""
    found = []
    for path in folder.glob("step-*"):
        match = re.fullmatch(r"step-(\d{8,})(\.old)?", path.name)
        # An empty folder is what a tool leaves that removes only files. Nothing in it can be damaged.
        if match and any(path.glob("*")):
            found.append((int(match[1]), path))
    return sorted(found, key=lambda each: (-each[0], each[1].name))


def complete(folder: Path) -> dict[int, Path]:
    """The checkpoints that have a manifest, by step, oldest first. Their checksums are not checked."""
    return {step: path for step, path in reversed(candidates(folder)) if (path / MANIFEST).exists()}


def new_partial(folder: Path, step: int) -> Path:
    """A path that nobody else has, for a checkpoint that is being written. The folder itself is not made."""
    return folder / f"partial-{step}-{uuid.uuid4().hex[:12]}"


def sync(path: Path) -> None:
    """Wait until that file, or that folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot sync a folder, and need not.
        sync(folder)


def publish(partial: Path, manifest: Manifest) -> Path:
    """Give a checkpoint its manifest and its name. Its other files must be on the disk already."""
    folder = partial.parent
    (partial / MANIFEST).write_bytes(_with_checksum(msgspec.structs.asdict(manifest)))
    sync(partial / MANIFEST)
    _sync_names(partial)
    final = folder / f"step-{manifest.step:08}"
    old = final.with_suffix(".old")
    # No rename replaces a folder that has files. So the old one steps aside, and stays whole meanwhile.
    if final.exists():
        _remove(old, manifest.step)
        final.rename(old)
    partial.rename(final)
    _sync_names(folder)
    _sync_names(folder.parent)
    _remove(old, manifest.step)
    return final


def _remove(checkpoint: Path, step: int) -> None:
    """Remove a checkpoint. It is renamed first, so that what a death leaves of it is not taken for a whole
    one.
    """
    nameless = new_partial(checkpoint.parent, step)
    with suppress(OSError):
        checkpoint.rename(nameless)
        shutil.rmtree(nameless)


def prune(folder: Path, step: int, keep: int | None, *, is_last: bool) -> None:
    """After a save of `step`, remove what it has made needless.

    A rescue is not counted among those to keep, or a spate of failures would push out all older checkpoints.
    A job that has gone back to a snapshot may end before it is as far as its rescue, which must then go.
    """
    kept = 0
    for other, path in candidates(folder):
        if other > step and not is_last:
            continue
        with suppress(OSError, Damaged, Unusable):  # We remove nothing that we do not understand.
            is_rescue = read_manifest(path).is_rescue
            kept += other <= step and not is_rescue
            is_surplus = other < step and keep is not None and kept > keep
            if other != step and (is_rescue or is_surplus):
                _remove(path, other)


def remove_partials(folder: Path, before: int) -> None:
    """Remove what writers that died have left of steps before this one."""
    for path in list(folder.glob("partial-*")):
        match = re.fullmatch(r"partial-(\d+)-[0-9a-f-]+", path.name)
        if match and int(match[1]) < before:
            shutil.rmtree(path, ignore_errors=True)


def set_aside(checkpoint: Path) -> None:
    """Keep a damaged checkpoint for its owner to look at, where it cannot pass for the newest."""
    name = f"damaged-{checkpoint.name}"
    if checkpoint.with_name(name).exists():
        name += f"-{uuid.uuid4().hex[:6]}"
    with suppress(OSError):
        checkpoint.rename(checkpoint.with_name(name))


@contextmanager
def rescue_lock(folder: Path, seconds: float) -> Iterator[None]:
    """Wait until no other replica is writing a rescue, and keep them out meanwhile.

    It only spares needless work. So after `seconds`, or on a file system without locks, we go on without it.
    """
    deadline = time.monotonic() + seconds
    with ExitStack() as stack:
        with suppress(OSError):
            (folder / LOCKS).mkdir(parents=True, exist_ok=True)
            file = stack.enter_context((folder / LOCKS / "rescue").open("a"))
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing is not enough, since a DataLoader may have forked a worker with a copy.
                    stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
                    break
                time.sleep(_POLL_SECONDS)
        yield
