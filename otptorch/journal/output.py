"""The files that hold what each attempt of each process wrote."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from otptorch.journal.journal import Output

# A file may have its process's share of this, within the two limits. Then it replaces its `.old` file.
RUN_BYTES = 1 << 30
LEAST_FILE_BYTES, MOST_FILE_BYTES = 128 << 10, 64 << 20
_CHUNK_BYTES = 1 << 16


def output_file(folder: Path, run_id: str, path: str, attempt: int) -> Path:
    return folder / "output" / run_id / f"{path}.{attempt}.log"


def _old(file: Path) -> Path:
    return file.with_name(f"{file.name}.old")


class OutputFiles:
    def __init__(self, folder: Path, run_id: str) -> None:
        self._folder, self._run_id = folder, run_id
        self._writers: set[str] = set()

    def append(self, output: Output) -> None:
        self._writers.add(output.path)
        limit = min(max(RUN_BYTES // len(self._writers), LEAST_FILE_BYTES), MOST_FILE_BYTES)
        file = output_file(self._folder, self._run_id, output.path, output.attempt)
        try:
            if file.stat().st_size >= limit:
                file.replace(_old(file))
        except FileNotFoundError:
            file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(output.data)


def find_output(folder: Path, run_id: str) -> dict[tuple[str, int], Path]:
    """A run's files, by process and attempt."""
    found = {}
    # The journal's run_id is only compared, so that a journal from elsewhere cannot lead out of its folder.
    for top in (each for each in (folder / "output").glob("*") if each.name == run_id):
        for file in filter(Path.is_file, top.rglob("*.log")):
            if match := re.fullmatch(r"(.+)\.(\d+)\.log", str(file.relative_to(top)), re.DOTALL):
                found[match[1], int(match[2])] = file
    return found


class OutputTail:
    """Keeps its place in one attempt's output, across the turning over of its file."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._inode: int | None = None
        self._offset = 0

    def read(self) -> Iterator[bytes]:
        """What is new since the last call, in pieces."""
        with suppress(FileNotFoundError), self._file.open("rb") as newest:
            inode = os.fstat(newest.fileno()).st_ino
            if inode != self._inode:
                with suppress(FileNotFoundError), _old(self._file).open("rb") as old:
                    old_inode = os.fstat(old.fileno()).st_ino
                    if old_inode != inode:
                        old.seek(self._offset if old_inode == self._inode else 0)
                        yield from iter(lambda: old.read(_CHUNK_BYTES), b"")
                self._inode, self._offset = inode, 0
            newest.seek(self._offset)
            while data := newest.read(_CHUNK_BYTES):
                self._offset += len(data)
                yield data
