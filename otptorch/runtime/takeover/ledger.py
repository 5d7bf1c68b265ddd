"""What the controllers of a detached run leave for each other, in a folder that only their user can read.

The journal says what has happened. The ledger has what a controller must know besides, and the journal must
not show: keys, tokens, and where the agents listen. An entry is a file, which is replaced whole.
"""

import errno
import hashlib
import os
import secrets
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

T = TypeVar("T", bound=msgspec.Struct)

_FOLDER = "takeover"
_SETTLED = "settled"
_TERMS = "terms"


class Ledger:
    """The folder of one run's entries. Each is known by its class and a key. Writing raises OSError."""

    def __init__(self, run_folder: Path) -> None:
        self.folder = run_folder / _FOLDER

    def create(self) -> None:
        """Make the folder, if there is none. Another user's is refused, since it could name any command to
        run.
        """
        self.folder.mkdir(mode=0o700, exist_ok=True)
        if self.folder.stat().st_uid != os.geteuid():
            raise PermissionError(errno.EPERM, "it belongs to another user", str(self.folder))
        (self.folder / _TERMS).mkdir(exist_ok=True)

    def newest_term(self) -> int:
        """The highest term that has been claimed, or 0. Raises OSError."""
        # We list the folder, because a network file system may remember that a name did not exist.
        names = (file.name for file in (self.folder / _TERMS).iterdir())
        return max((int(name) for name in names if name.isdecimal()), default=0)

    def claim_term(self, number: int) -> bool:
        """Whether that term is now ours. Only one caller gets it."""
        try:
            (self.folder / _TERMS / str(number)).touch(exist_ok=False)
        except FileExistsError:
            return False
        return self.newest_term() == number

    def _file(self, kind: type, key: str) -> Path:
        # A key is often a path in the tree, which may be too long for a file's name.
        return self.folder / f"{kind.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:32]}.entry"

    def write(self, entry: msgspec.Struct, key: str = "") -> None:
        replace_file(self._file(type(entry), key), msgspec.msgpack.encode(entry))

    def read(self, kind: type[T], key: str = "") -> T | None:
        """The entry, or None if there is none that can be read."""
        return _read(self._file(kind, key), kind)

    def read_all(self, kind: type[T]) -> list[T]:
        entries = (_read(file, kind) for file in sorted(self.folder.glob(f"{kind.__name__}-*.entry")))
        return [entry for entry in entries if entry is not None]

    def remove(self, kind: type, key: str = "") -> None:
        with suppress(OSError):
            self._file(kind, key).unlink()

    def clear(self, *, but: type | None = None) -> None:
        """Delete all entries, except the one of the class `but`. Claimed terms stay."""
        for file in self.folder.glob("*.entry"):
            if not (but and file == self._file(but, "")):
                file.unlink(missing_ok=True)

    def settle(self, term: int, *, is_last: bool = False) -> None:
        """The controller of this term has all the agents that it will ever adopt. Any other must end.

        With `is_last`, the run is over, so its own agents must end too.
        """
        if is_last:
            term += 1
        replace_file(self.folder / _SETTLED, str(term).encode())


def settled_term(folder: str) -> int:
    """The lowest term whose agents may live on, as `Ledger.settle` has written it. 0 if unknown."""
    with suppress(OSError, ValueError):
        return int(Path(folder, _SETTLED).read_bytes())
    return 0


def _read(file: Path, kind: type[T]) -> T | None:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError, msgspec.DecodeError):
        return msgspec.msgpack.decode(file.read_bytes(), type=kind)
    return None


def replace_file(file: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file so that a reader finds the old content or the new, even if this process dies meanwhile."""
    draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
    try:
        with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, mode)) as stream:
            stream.write(data)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
