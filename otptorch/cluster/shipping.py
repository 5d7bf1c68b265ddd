"""Getting the user's code to hosts that do not share the controller's files.

The controller lists its code by root folder, and sends a host the digests. The host names the roots that it
lacks or that differ. Those are copied into a private folder there, which its processes use in their place.
"""

import itertools
import math
import os
import site
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.journal.events import CodeShipped
from otptorch.journal.reader import EVENTS_FILE
from otptorch.runtime import mirror, wire
from otptorch.runtime.host import Host, sys_path

# The most bytes that are shipped to one host.
SIZE_LIMIT = 64 << 20
# Besides Python files, those with these endings are shipped, if they are within the limit below.
_SETTINGS = {".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".txt", ".sh"}
_SETTINGS_LIMIT = 1 << 20
# A folder with more entries than this is taken to hold data, and is not searched for code.
_DATA_FOLDER_ENTRIES = 2000
# The search under one root ends after this many entries.
_ENTRY_LIMIT = 20_000
# These mark a folder as a virtual environment, a conda environment, a run folder or a compile cache.
_NOT_CODE = {"pyvenv.cfg", "conda-meta", EVENTS_FILE, "fxgraph"}
# Hosts that join within this time of each other share one scan of the controller's files.
_FRESH_SECONDS = 1.0
# How often a host is asked at most, while the controller's own files keep changing.
_COMPARISONS = 3


def _is_installed(entry: str) -> bool:
    """Whether this entry of sys.path belongs to the interpreter, of which each host has its own."""
    path = Path(entry).absolute()
    own = [Path(prefix, part) for prefix in (sys.prefix, sys.base_prefix) for part in ("lib", "lib64", "bin")]
    return (
        any(path.is_relative_to(root) for root in [*own, Path(site.getusersitepackages())])
        or not path.exists()
    )


def _code_under(root: Path, skipped: Sequence[str]) -> Iterator[Path]:
    """The Python files and the small files of settings, breadth first. `skipped` are paths to stay out of."""
    queue = deque([root])
    seen = 0
    while queue and seen < _ENTRY_LIMIT:
        folder = queue.popleft()
        with suppress(OSError), os.scandir(folder) as scan:
            most = _ENTRY_LIMIT if folder == root else _DATA_FOLDER_ENTRIES + 1
            entries = list(itertools.islice(scan, most))
            seen += len(entries)
            if folder != root and _holds_no_code(entries):
                continue
            for entry in entries:
                path = Path(entry.path)
                if entry.name.startswith(".") or entry.name == "__pycache__" or not entry.name.isprintable():
                    continue
                if entry.path in skipped:
                    continue
                if entry.is_dir():
                    # Of a home folder, or of /, only packages count as the job's.
                    if folder not in (Path.home(), Path("/")) or os.path.exists(path / "__init__.py"):  # noqa: PTH110
                        queue.append(path)
                elif entry.is_file() and _is_code_or_settings(entry):
                    yield path


def _holds_no_code(entries: Sequence[os.DirEntry[str]]) -> bool:
    """Whether a folder with these entries is one of data, an environment, a run folder or a cache."""
    return len(entries) > _DATA_FOLDER_ENTRIES or any(entry.name in _NOT_CODE for entry in entries)


def _is_code_or_settings(file: os.DirEntry[str]) -> bool:
    suffix = Path(file.name).suffix
    return suffix == ".py" or (suffix in _SETTINGS and file.stat().st_size <= _SETTINGS_LIMIT)


def _all_under(root: Path) -> list[Path]:
    """Every file at a path that the user has put in `ship`. Raises AllocationError if that is too much."""
    found = [root]
    if root.is_dir():
        found = list(itertools.islice(root.rglob("*"), _ENTRY_LIMIT + 1))
    files = [path for path in found if path.is_file() and "__pycache__" not in path.parts]
    if len(found) > _ENTRY_LIMIT or sum(path.stat().st_size for path in files) > SIZE_LIMIT:
        raise AllocationError(
            f"{root} is too large to ship: the limit is {_ENTRY_LIMIT} files and {SIZE_LIMIT >> 20} MiB. "
            "Put it in the hosts' image, or on a file system that they mount"
        )
    return files


@lru_cache(maxsize=4 * _ENTRY_LIMIT)
def _digest(path: Path, version: tuple[int, int]) -> bytes:
    """`version` is only part of the cache's key, so that a file is read again when it has changed."""
    return mirror.digest(path)


class CodeShipper:
    """Ships the working folder and the user's own part of sys.path, with whatever `ship` names."""

    def __init__(self, ship: Sequence[str], shared: Sequence[str]) -> None:
        self._shared = shared
        self._ship = ship
        # By root, as of the last scan: the files to ship, and the digests of those that are compared.
        self._files: dict[str, list[Path]] = {}
        self._digests: dict[str, dict[str, bytes]] = {}
        self._scanned_at = -math.inf
        self._lock = trio.Lock()

    def _scan(self) -> None:
        """List the files to ship, and take their digests. It blocks."""
        roots = {Path.cwd(), *(Path(entry).absolute() for entry in sys_path() if not _is_installed(entry))}
        roots |= {Path(named).parent for named in self._ship if named.endswith(".py")}  # It may import these.
        files: dict[str, list[Path]] = {}
        for root in roots:
            # An entry of sys.path may be a file, such as a zip archive.
            files[str(root)] = list(_code_under(root, self._shared)) if root.is_dir() else [root]
        # Settings do not count as a difference: a run may be writing some of them.
        compared = {root: [path for path in paths if path.suffix == ".py"] for root, paths in files.items()}
        for named in self._ship:
            files[named] = list({*files.get(named, ()), *_all_under(Path(named))})
            compared[named] = files[named]
        digests: dict[str, dict[str, bytes]] = {root: {} for root in files}
        for name, paths in compared.items():
            for path in paths:
                with suppress(OSError):
                    status = path.stat()
                    digests[name][str(path)] = _digest(path, (status.st_size, status.st_mtime_ns))
        self._files = files
        self._digests = digests

    def _pack(self, roots: Sequence[str], host: Host) -> list[wire.File]:
        """Read the files of these roots. It blocks. Raises AllocationError if they are too large."""
        files = []
        size = 0
        for path in sorted({path for root in roots for path in self._files.get(root, ())}):
            with suppress(OSError):
                size += path.stat().st_size
                if size > SIZE_LIMIT:
                    raise AllocationError(
                        f"{host.name} lacks {', '.join(roots)}, and the code there is over the limit of "
                        f"{SIZE_LIMIT >> 20} MiB. Start from a smaller folder, or put it in the hosts' image"
                    )
                files.append(wire.File(str(path), path.read_bytes(), os.access(path, os.X_OK)))
        return files

    async def _scan_since(self, moment: float) -> dict[str, dict[str, bytes]]:
        """The digests from a scan that ended at `moment` or later. One is made if there is none."""
        async with self._lock:
            if self._scanned_at < moment:
                await trio.to_thread.run_sync(self._scan, abandon_on_cancel=True)
                self._scanned_at = trio.current_time()
        return self._digests

    async def _missing(self, host: Host) -> list[str]:
        """The roots that the host lacks, or has in another version.

        A file that the user saves between our scan and the host's would make a folder that is shared look
        different. So a difference is believed only once a second scan has found our own files unchanged.
        """
        digests = await self._scan_since(trio.current_time() - _FRESH_SECONDS)
        for _ in range(_COMPARISONS):
            missing = (await host.ask(wire.CompareFiles(0, digests), wire.FilesDone)).paths
            if not missing:
                break
            compared = digests
            digests = await self._scan_since(trio.current_time())
            if digests == compared:
                break
        return missing

    async def deliver(self, host: Host) -> CodeShipped | None:
        """Copy to a host what it lacks, and point its working folder and sys.path at the copies.

        Returns the event to journal, or None if the host lacked nothing. Raises AllocationError or
        CannotStart.
        """
        missing = await self._missing(host)
        event = None
        if missing:
            files = await trio.to_thread.run_sync(self._pack, missing, host, abandon_on_cancel=True)
            folders = [root for root in missing if Path(root).is_dir()]
            done = await host.ask(wire.CopyFiles(0, files, folders), wire.FilesDone)
            if done.error:
                raise AllocationError(
                    f"{host.name} lacks {', '.join(missing)}, and has no room: {done.error}"
                )
            host.env[mirror.MIRROR_VARIABLE] = done.paths[0]
            host.moved = {root: done.paths[0] + root for root in missing}
            event = CodeShipped(sorted(missing), sum(len(file.data) for file in files), host=host.name)
        # The first entry is the script's place, which whoever runs a script overwrites.
        first, *rest = sys_path()
        own = [first, *(entry for entry in rest if not _is_installed(entry))]
        host.sys_path = [*(host.place(entry) for entry in own), *host.installed]
        return event
