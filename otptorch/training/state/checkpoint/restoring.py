"""Resuming from the newest checkpoint that is whole. No byte of one is loaded until all have been checked."""

import io
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch.distributed.checkpoint as dcp

from otptorch.journal.events import CheckpointSkipped
from otptorch.runtime.link import current_link
from otptorch.training.rank.ranks import Ranks
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import folder
from otptorch.training.state.checkpoint.disks import Disk, disk_for
from otptorch.training.state.checkpoint.folder import Damaged, Manifest, Unusable

T = TypeVar("T")


class Checkpoint(NamedTuple):
    """One that has passed its checks, and this rank's way to it."""

    path: Path
    manifest: Manifest
    disk: Disk


def newest_whole(settings: RankSettings, ranks: Ranks) -> Checkpoint | None:
    """All ranks call this, and get one answer. None means that there has never been a checkpoint.

    Raises Unusable if all are damaged or out of this host's sight, or if the newest whole one is not for
    this job.
    """
    target = settings.save_folder
    if target is None:
        return None
    disk = disk_for(settings, settings.timeouts.startup)
    damaged: dict[Path, Damaged] = {}
    for step, path in ranks.from_leader(_list(disk, target, settings) if ranks.is_leader else []):
        try:
            manifest = _check(disk, path, step, settings, ranks)
        except Damaged as error:
            damaged[path] = error
            if ranks.is_leader:
                current_link().send(CheckpointSkipped(step, str(path), str(error)))
            continue
        # Not sooner: had all been set aside, running the job again would quietly start it from step 0.
        if ranks.is_leader:
            for each in damaged:
                disk.call(folder.set_aside, each)
        return Checkpoint(path, manifest, disk)
    for path, damage in damaged.items():
        raise Unusable(
            f"every checkpoint in {target} is damaged. In {path.name}, {damage}. "
            "Put a good copy there or, to start again from step 0, use an empty folder"
        )
    if settings.expects_checkpoint:
        raise Unusable(
            f"the controller sees a checkpoint in {target}, and this host sees none. "
            "Copy that folder to one that all hosts mount, and give the job the copy"
        )
    return None


def _list(disk: Disk, target: Path, settings: RankSettings) -> list[tuple[int, Path]]:
    """The steps and paths to try, newest first."""
    if not disk.call(Path.is_dir, target):
        return []
    # The ranks of a controller that was killed a moment ago may still be saving.
    with disk.rescue_lock(target, settings.shutdown):
        return disk.call(folder.candidates, target)


def _on_all_ranks(ranks: Ranks, check: Callable[[], T]) -> T:
    """If any rank finds something wrong, all of them raise it."""
    problem = None
    try:
        result = check()
    except (Damaged, Unusable) as error:
        problem = error
    for each in ranks.gather(problem):
        if each:
            raise each
    return result


def _check(disk: Disk, path: Path, step: int, settings: RankSettings, ranks: Ranks) -> Manifest:
    """Raises Damaged or Unusable on all ranks alike. They share out the reading of the files."""
    manifest = _on_all_ranks(ranks, lambda: disk.call(folder.read_manifest, path))
    if manifest.job not in (None, settings.job):
        raise Unusable(
            f"{path} belongs to the job {manifest.job!r}, and this one is {settings.job!r}. "
            f"Give this job a folder of its own or, to carry that one on, name it {manifest.job!r}"
        )
    if manifest.step != step:
        raise Damaged(f"it holds step {manifest.step}")
    _on_all_ranks(ranks, lambda: check_files(disk, path, manifest, slice(ranks.rank, None, ranks.size)))
    if manifest.v == 1 and (manifest.replicas, manifest.ranks) != (settings.replicas, ranks.size):
        raise Unusable(
            f"{path} is of format 1, and resumes only with its own {manifest.replicas} replicas of "
            f"{manifest.ranks} ranks. Run that job once more: what it then saves resumes at any size"
        )
    return manifest


def check_files(disk: Disk, path: Path, manifest: Manifest, share: slice = slice(None)) -> None:
    """Raises Damaged. Several ranks can each read a `share`."""
    if manifest.v == 1:
        _check_format_1(path, share)
    else:
        disk.call(folder.check_checksums, path, manifest, share)


def _check_format_1(path: Path, share: slice) -> None:
    """Format 1 has no checksums of its own. But torch stores each item as a zip archive, which has them."""
    try:
        items = list(dcp.FileSystemReader(path).read_metadata().storage_data.values())
        for item in items[share]:
            with (path / item.relative_path).open("rb") as file:
                file.seek(item.offset)
                archive = zipfile.ZipFile(io.BytesIO(file.read(item.length)))
            if archive.testzip():
                raise ValueError(f"{item.relative_path} does not match its checksum")
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # A damaged pickle or archive can raise nearly anything.
        raise Damaged(f"it cannot be read: {error}") from None
