"""torch 2.11 to 2.16: a checkpoint's reader and writer take no file system as an argument.

They do all their I/O through their attribute `fs`, which torch's own fsspec classes replace. So do we, for a
folder that only the controller can reach.
"""

import io
import os
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import FileSystem

from otptorch.training.state.checkpoint.disks import ControllerDisk, Disk

_AnyPath = str | os.PathLike[str]


class _ControllerFileSystem(FileSystem):
    def __init__(self, disk: ControllerDisk) -> None:
        self._disk = disk

    @contextmanager
    def create_stream(self, path: _AnyPath, mode: str) -> Generator[io.IOBase, None, None]:
        with self._disk.open(Path(path), mode) as stream:
            yield stream

    def rename(self, path: _AnyPath, new_path: _AnyPath) -> None:
        self._disk.call(os.rename, path, new_path)

    def mkdir(self, path: _AnyPath) -> None:
        self._disk.call(os.makedirs, path, exist_ok=True)

    def exists(self, path: _AnyPath) -> bool:
        return self._disk.call(os.path.exists, path)

    def rm_file(self, path: _AnyPath) -> None:
        self._disk.call(os.unlink, path)


def writer_for(disk: Disk, path: Path) -> dcp.FileSystemWriter:
    """Its files are on the disk by the time that the save returns."""
    # Copying ahead would wait for the GPU, on which a collective may be stuck.
    writer = dcp.FileSystemWriter(path, sync_files=True, per_thread_copy_ahead=0)
    if isinstance(disk, ControllerDisk):
        writer.fs = _ControllerFileSystem(disk)
        # That disk syncs each file itself. Finding no descriptor, torch would sync all of this host's disks.
        writer.sync_files = False
    return writer


def reader_for(disk: Disk, path: Path) -> dcp.FileSystemReader:
    reader = dcp.FileSystemReader(path)
    if isinstance(disk, ControllerDisk):
        reader.fs = _ControllerFileSystem(disk)
    return reader
