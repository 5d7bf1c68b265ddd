"""The user's files on a host that does not share them: a private copy, under their own absolute paths."""

import hashlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from otptorch.runtime import wire

# It tells a host's processes which folder has the copy.
MIRROR_VARIABLE = "OTPTORCH_MIRROR"
_MARK = ".otptorch-folder"
_PART_BYTES = 4 << 20


def shipped(path: str | os.PathLike[str]) -> Path:
    """Where this host has a file of the controller's.

    A host that does not share the controller's files gets a copy of those in `ship=`, under another folder.
    Relative paths work unchanged there, so only absolute ones need this.

    Args:
        path: The file's or folder's path on the controller's host.

    Returns:
        The path of the copy if there is one, and otherwise `path`.

    Example:
        ```python
        config = shipped("/home/ada/configs/llama.yaml").read_text()
        ```
    """
    mirror = os.environ.get(MIRROR_VARIABLE)
    if mirror and Path(path).is_absolute():
        copy = Path(mirror + os.fspath(path))
        if copy.exists():
            return copy
    return Path(path)


def digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def differing(roots: Mapping[str, Mapping[str, bytes]]) -> list[str]:
    """The roots that this host lacks or has in another version. Each comes with its files' digests."""

    def is_same(root: str) -> bool:
        try:
            files = roots[root].items()
            return Path(root).exists() and all(digest(Path(file)) == wanted for file, wanted in files)
        except OSError:
            return False

    return [root for root in roots if not is_same(root)]


def _is_here(file: wire.File) -> bool:
    """Whether this host has the same file at the same path."""
    with suppress(OSError):
        return Path(file.path).read_bytes() == file.data
    return False


def unpack(mirror: str, order: wire.CopyFiles) -> None:
    """Write the files of `order` beneath the folder `mirror`.

    A folder is copied only if something in it differs from what the host has. Everything else that the host
    has in a copied folder appears there as a symbolic link.
    """
    changed = [Path(file.path) for file in order.files if not _is_here(file)]
    roots = [Path(folder) for folder in order.folders]
    copied = {*roots, *(parent for path in [*changed, *roots] for parent in path.parents)}
    for folder in copied:
        Path(mirror + str(folder)).mkdir(parents=True, exist_ok=True)
    for file in order.files:
        if Path(file.path).parent in copied:
            copy = Path(mirror + file.path)
            copy.write_bytes(file.data)
            copy.chmod(0o700 if file.is_executable else 0o600)
    for folder in copied:
        # This folder is above the copied roots, and exists only as a part of their paths.
        if not any(folder.is_relative_to(root) for root in roots):
            continue
        with suppress(OSError):
            for entry in folder.iterdir():
                with suppress(FileExistsError):
                    Path(mirror + str(entry)).symlink_to(entry)


class Mirror:
    """The private copy on this host. It knows which of its files the job has written."""

    def __init__(self, order: wire.CopyFiles) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="otptorch-", ignore_cleanup_errors=True)
        self.path = self._folder.name
        unpack(self.path, order)
        self._as_shipped = dict(self._files())
        self._parts = self._written_parts()

    def _files(self) -> Iterator[tuple[str, tuple[int, int]]]:
        """Each file with its size and time. What lies behind a link is the host's own, and stays there."""
        for folder, subfolders, names in os.walk(self.path):
            subfolders[:] = [name for name in subfolders if name != "__pycache__"]
            for path in (Path(folder, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.lstat()
                    if stat.S_ISREG(status.st_mode):
                        yield str(path), (status.st_size, status.st_mtime_ns)

    def _written_parts(self) -> Iterator[wire.WrittenPart]:
        """Each new or changed file, in parts. The last part has no path, and tells of any error."""
        error = ""
        for path, (size, modified_at) in self._files():
            if (size, modified_at) == self._as_shipped.get(path):
                continue
            original = os.fsencode(path.removeprefix(self.path))
            try:
                with Path(path).open("rb") as file:
                    for _ in range(0, max(1, size), _PART_BYTES):  # An empty file is one part.
                        yield wire.WrittenPart(0, original, file.read(_PART_BYTES))
            except OSError as failure:  # The other files are still worth having.
                error = str(failure)
        yield wire.WrittenPart(0, error=error)

    def next_written_part(self) -> wire.WrittenPart:
        return next(self._parts, wire.WrittenPart(0))

    def remove(self) -> None:
        self._folder.cleanup()


def mark(folder: str) -> str:
    """Read the folder's random mark, writing one if it has none. Hosts that share it read the same."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError), Path(folder, _MARK).open("x") as file:
        file.write(secrets.token_hex(8))
    return Path(folder, _MARK).read_text()
