"""A run folder's lock. It keeps a second controller out, and tells a view that the run is live.

A controller holds it exclusively for as long as it runs, and the kernel frees it if the controller dies.
Everyone else takes it shared, and briefly. On a file system without locks, no run looks live.
"""

import fcntl
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_FILE = "lock"
_TRIES = 5


def is_held(folder: Path) -> bool:
    """Whether a live controller has this folder. A copy of a live run's folder is not held."""
    with suppress(OSError), (folder / _FILE).open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def break_open(folder: Path) -> None:
    """Free the folder from a controller that is frozen or out of reach, and that can no longer act."""
    with suppress(OSError):
        (folder / _FILE).unlink()


@contextmanager
def keep_controllers_out(folder: Path) -> Iterator[bool]:
    """While this lasts, no controller can take the folder. It yields whether the file system has locks.

    Raises BlockingIOError if a controller has the folder.
    """
    with (folder / _FILE).open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            has_locks = True
        except BlockingIOError:
            raise
        except OSError:
            has_locks = False
        yield has_locks


@contextmanager
def hold(folder: Path) -> Iterator[None]:
    """Holds the folder as its controller. Raises BlockingIOError if another controller has it."""
    with (folder / _FILE).open("a") as lock:
        try:
            _take(lock)
        except BlockingIOError:
            raise
        except OSError as error:  # Some cluster file systems are mounted without locks.
            warnings.warn(f"Cannot lock {folder} ({error.strerror}). Run only one job in it.", stacklevel=1)
        try:
            yield
        finally:
            # Closing is not enough: a fork of this process, such as a DataLoader's worker, would keep it.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)


def _take(lock: IO[str]) -> None:
    """Tries a few times, because `is_held` has the lock for an instant."""
    for _ in range(_TRIES - 1):
        with suppress(BlockingIOError):
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(0.02)
    return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
