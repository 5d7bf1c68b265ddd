"""The files that hold what each attempt of each process wrote."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from otptorch.journal.journal import Output

# A file may have its process's share of this, within the two limits. Then it replaces its `.old` file.
RUN_BYTES = 1 << 30
LEAST_FILE_BYTES = 128 << 10
MOST_FILE_BYTES = 64 << 20
_CHUNK_BYTES = 1 << 16


def output_file(folder: Path, run_id: str, path: str, attempt: int) -> Path:
    """The file for one attempt of the process at `path`."""
    return folder / "output" / run_id / f"{path}.{attempt}.log"


def _old(file: Path) -> Path:
    return file.with_name(f"{file.name}.old")


class OutputFiles:
    """Appends to the files of one run, and rotates each one that is full."""

    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder = folder
        self._run_id = run_id
        self._writers: set[str] = set()
        # For each process whose file ends in the middle of a line: the attempt and the stream that began it.
        self._open_lines: dict[str, tuple[int, int]] = {}

    def append(self, output: Output) -> None:
        """Raises OSError if the disk refuses the data."""
        self._writers.add(output.path)
        limit = min(max(RUN_BYTES // len(self._writers), LEAST_FILE_BYTES), MOST_FILE_BYTES)
        file = output_file(self._folder, self._run_id, output.path, output.attempt)
        try:
            if file.stat().st_size >= limit:
                file.replace(_old(file))
        except FileNotFoundError:
            file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(self._on_its_own_line(output))

    def _on_its_own_line(self, output: Output) -> bytes:
        """The data, after a newline if it would otherwise continue a line of the process's other stream.

        Standard output and standard error share the file, but arrive through two pipes, in any order. With
        PYTHONUNBUFFERED set, even one `print` is several writes, so the other stream can come between them.
        """
        attempt, fd = self._open_lines.pop(output.path, (output.attempt, output.fd))
        if not output.data.endswith(b"\n"):
            self._open_lines[output.path] = (output.attempt, output.fd)
        if attempt == output.attempt and fd != output.fd and not output.data.startswith(b"\n"):
            return b"\n" + output.data
        return output.data


def find_output(folder: Path, run_id: str) -> dict[tuple[str, int], Path]:
    """A run's files, by process and attempt."""
    found = {}
    # The journal's run_id is only compared, so that a journal from elsewhere cannot lead out of its folder.
    for top in (folder / "output").glob("*"):
        if top.name != run_id:
            continue
        for file in filter(Path.is_file, top.rglob("*.log")):
            match = re.fullmatch(r"(.+)\.(\d+)\.log", str(file.relative_to(top)), re.DOTALL)
            if match:
                found[match[1], int(match[2])] = file
    return found


class OutputTail:
    """Keeps its place in one attempt's output, even when its file is rotated."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._inode: int | None = None
        self._offset = 0

    def read(self) -> Iterator[bytes]:
        """What is new since the last call, in pieces."""
        with suppress(FileNotFoundError), self._file.open("rb") as newest:
            inode = os.fstat(newest.fileno()).st_ino
            if inode != self._inode:
                yield from self._read_old(inode)
                self._inode = inode
                self._offset = 0
            newest.seek(self._offset)
            for data in _chunks(newest):
                self._offset += len(data)
                yield data

    def _read_old(self, newest_inode: int) -> Iterator[bytes]:
        """What we have not read of the `.old` file, which may be the one that we were reading last time."""
        with suppress(FileNotFoundError), _old(self._file).open("rb") as old:
            inode = os.fstat(old.fileno()).st_ino
            if inode == newest_inode:
                # The file was rotated just after our caller opened it, and the caller will read it.
                return
            if inode == self._inode:
                old.seek(self._offset)
            yield from _chunks(old)


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(partial(file.read, _CHUNK_BYTES), b"")
