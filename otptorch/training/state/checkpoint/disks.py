"""How a rank reaches the folder that it saves to: directly, or through the controller. It imports no torch.

A job without `checkpoints` saves to the run folder, which a cluster's hosts need not mount. A rank on such a
host has the controller do each operation on that folder for it. So the code that saves and restores is the
same either way: it passes whatever touches the folder to `Disk.call`.

Each rank chooses its own way, since both lead to the same folder. A thread has one call open at a time, and a
call carries at most `_PART_BYTES` of a file, so no queue on the way grows with the size of the state.
"""

import io
import itertools
import os
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, ParamSpec, TypeVar

from otptorch.journal.reader import EVENTS_FILE
from otptorch.runtime.link import current_link
from otptorch.training.settings import RankSettings
from otptorch.training.state.checkpoint import folder

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# A rank's pulses share its link with these parts, and wait while one is being sent.
_PART_BYTES = 1 << 20
# A controller that takes over has not heard the calls that are open, so they are repeated, at doubling
# intervals that begin with this.
_REPEAT_SECONDS = 5.0


@dataclass(frozen=True)
class DiskCall:
    """From a rank: call `work` on the controller's machine. The answer is a `DiskAnswer` of that number."""

    # These are large and many, so the agent must not keep them for a later controller.
    topic: ClassVar[str] = ""
    number: int
    work: Callable[[], object]


@dataclass(frozen=True)
class DiskAnswer:
    """What the work of a `DiskCall` has returned or raised."""

    topic: ClassVar[str] = ""
    number: int
    result: object = None
    error: Exception | None = None


class _OpenCalls:
    """This process's calls that await the controller's answer. Any thread may make one."""

    def __init__(self) -> None:
        self._link = current_link()
        self._numbers = itertools.count()
        self._answers: dict[int, futures.Future[DiskAnswer]] = {}
        self._is_lost = futures.Future[Any]()
        self._link.on(DiskAnswer, self._hear)

    def _hear(self, answer: DiskAnswer) -> None:
        awaited = self._answers.pop(answer.number, None)
        if awaited:  # Otherwise its caller has given up, or it answers a repeat of the call.
            awaited.set_result(answer)

    def fail_all(self) -> None:
        self._is_lost.set_result(None)

    def ask(self, work: Callable[[], object], deadline: float) -> DiskAnswer | None:
        """Returns None if no answer has come by `deadline`. Raises ConnectionError if none can come."""
        call = DiskCall(next(self._numbers), work)
        awaited = self._answers[call.number] = futures.Future[DiskAnswer]()
        patience = _REPEAT_SECONDS
        try:
            while time.monotonic() < deadline:
                self._link.send(call)
                seconds = min(patience, deadline - time.monotonic())
                futures.wait([awaited, self._is_lost], seconds, futures.FIRST_COMPLETED)
                if awaited.done():
                    return awaited.result()
                if self._is_lost.done():
                    raise ConnectionError("this host cannot see the run folder, and the controller is gone")
                patience *= 2
            return None
        finally:
            self._answers.pop(call.number, None)


@cache
def _open_calls() -> _OpenCalls:
    return _OpenCalls()


def controller_is_lost() -> None:
    """Fail all calls through the controller at once, now and later, so that this process can exit."""
    _open_calls().fail_all()


class Disk:
    """The way to a folder that this host mounts."""

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        """Call a function that works on the folder. It must be picklable, and must not need torch."""
        return function(*args, **kwargs)

    @contextmanager
    def rescue_lock(self, target: Path, seconds: float) -> Iterator[None]:
        """As `folder.rescue_lock`."""
        with folder.rescue_lock(target, seconds):
            yield


class ControllerDisk(Disk):
    """The way to the run folder from a host that does not mount it. Its calls get `seconds` in all."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        answer = _open_calls().ask(partial(function, *args, **kwargs), self._deadline)
        if answer is None:
            raise TimeoutError(
                f"this host cannot see the run folder, and going through the controller took over "
                f"{self._seconds:g} s. Give the job checkpoints=Checkpoints(FOLDER), with a folder that all "
                "hosts mount."
            )
        if answer.error:
            raise answer.error
        return answer.result  # type: ignore[return-value]

    @contextmanager
    def rescue_lock(self, target: Path, seconds: float) -> Iterator[None]:
        """The lock is for ranks that have lost their controller, and those cannot save this way."""
        yield

    @contextmanager
    def open(self, path: Path, mode: str) -> Iterator[io.IOBase]:
        """A file to read with "rb", or a new one to write with "wb", which is synced when the block ends."""
        if mode == "rb":
            with io.BufferedReader(_RemoteReader(self, path)) as reader:
                yield reader
            return
        writer = _RemoteWriter(self, path)
        with io.BufferedWriter(writer, _PART_BYTES) as buffered:
            yield buffered
        if writer.error:
            raise writer.error
        self.call(folder.sync, path)


def disk_for(settings: RankSettings, seconds: float) -> Disk:
    """This rank's way to `settings.save_folder`. If it leads through the controller, it lasts `seconds`."""
    rescue = settings.rescue_folder
    # An empty folder of the same name does not show that the host mounts the run folder. The journal does.
    if settings.checkpoints or rescue is None or (rescue.parent / EVENTS_FILE).exists():
        return Disk()
    return ControllerDisk(seconds)


def _read_part(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        return os.pread(file.fileno(), size, offset)


def _write_part(path: Path, offset: int, data: bytes) -> None:
    """It writes at an offset, and does not append, so a call that is repeated does no harm."""
    path.touch()
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


class _RemoteFile(io.RawIOBase):
    """A position in a file on the controller's machine, where nothing stays open between two calls."""

    def __init__(self, disk: Disk, path: Path) -> None:
        self._disk = disk
        self._path = path
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self._position
        elif whence == os.SEEK_END:
            offset += self._disk.call(Path.stat, self._path).st_size
        self._position = offset
        return offset


class _RemoteReader(_RemoteFile):
    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._disk.call(_read_part, self._path, self._position, min(len(buffer), _PART_BYTES))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _RemoteWriter(_RemoteFile):
    """After a failure it discards what it is given, and keeps the `error` for its owner to raise.

    Raised from within `torch.save`, the error would be replaced by one about the archive, which names no
    cure.
    """

    error: OSError | None = None

    def writable(self) -> bool:
        return True

    def write(self, buffer: Any) -> int:
        part = buffer[:_PART_BYTES]
        if self.error is None:
            try:
                self._disk.call(_write_part, self._path, self._position, bytes(part))
            except OSError as error:
                self.error = error
        self._position += len(part)
        return len(part)
