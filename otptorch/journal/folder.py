"""Writing a run folder: events.jsonl, and each process's output.

The tree's thread only queues a write, and a spool's thread does it. So a slow or full disk costs records,
and never holds up the job. These rules hold:

- Events are written in order, and a line is written whole or not at all.
- When room runs short, progress events (commits and log records) are dropped before any other.
- Whatever is dropped is counted, and the count is reported in an event of its own.
"""

import itertools
import math
import os
import threading
import time
from collections import Counter, deque
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from otptorch.journal import lock
from otptorch.journal.events import Event, EventsDropped, OutputDropped
from otptorch.journal.journal import Journal, Output
from otptorch.journal.output import OutputFiles
from otptorch.journal.reader import EVENTS_FILE, segments
from otptorch.journal.spool import Spool
from otptorch.journal.thinning import Thinner

# At this size, events.jsonl is renamed to events.N.jsonl and begun anew.
SEGMENT_BYTES = 256 << 20
# How much may wait for a slow disk, of events and of output each.
_BACKLOG_BYTES = 16 << 20
# At the end of a run, how long each of the two backlogs gets to reach the disk.
_FLUSH_SECONDS = 10.0
# Losses are reported at most this often, or the reports would add to the backlog that causes them.
_REPORT_SECONDS = 5.0
# How many events wait for room on a full disk.
_HELD_EVENTS = 1024


class RunFolderError(Exception):
    """The run folder cannot be used."""


def unused_path(parent: Path, name: str, taken: Container[Path] = ()) -> Path:
    """The first of NAME, NAME-2, NAME-3 and so on in `parent` that neither exists nor is `taken`."""
    names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
    paths = (parent / each for each in names)
    return next(path for path in paths if not path.exists() and path not in taken)


class _EventsFile:
    """The logger behind structlog: appends lines, and numbers the file once it is full."""

    def __init__(self, folder: Path, segment_bytes: int) -> None:
        self._path = folder / EVENTS_FILE
        self._segment_bytes = segment_bytes
        os.close(self._open())  # So that a file which can never be written is refused at the start.

    def _open(self) -> int:
        return os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)

    def append(self, line: bytes) -> None:
        """Writes the whole line, or raises OSError and leaves none of it."""
        with suppress(OSError):  # A file that is too long is better than a lost event.
            if self._path.stat().st_size >= self._segment_bytes:
                number = max(segments(self._path.parent), default=0) + 1
                self._path.rename(self._path.with_name(f"events.{number}.jsonl"))
        fd = self._open()
        try:
            size = os.fstat(fd).st_size
            # A killed controller can leave half a line; ours must not be glued to it.
            data = line + b"\n"
            if size > 0 and os.pread(fd, 1, size - 1) != b"\n":
                data = b"\n" + data
            try:
                while data:
                    written = os.write(fd, data)
                    data = data[written:]
            except OSError:
                os.ftruncate(fd, size)  # Take back the part that fitted.
                raise
        finally:
            os.close(fd)

    # structlog calls the method that is named after the event's level.
    info = append
    warning = append
    error = append


def _jsonable(value: object) -> object:
    """A stand-in for what JSON has no form for, such as a loss that is still a tensor."""
    with suppress(Exception):
        return value.item()  # type: ignore[attr-defined]
    return str(value)


def _without_surrogates(value: object) -> Any:
    """`value` without lone surrogates, which is how Python holds a file name that is not UTF-8."""
    match value:
        case str():
            return value.encode(errors="backslashreplace").decode()
        case dict():
            return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
        case list() | tuple():
            return [_without_surrogates(item) for item in value]
    return value


class _FolderWriter:
    """Subscribes to a journal's events and output. Methods named `_write...` run on the spools' threads."""

    def __init__(self, folder: Path, journal: Journal, segment_bytes: int) -> None:
        import structlog  # It imports rich, and only a controller should wait for that.

        self._files = OutputFiles(folder, journal.run_id)
        self._thinner = Thinner()
        self._journal = journal
        # The logger is built directly, so that ours and the application's structlog settings stay apart.
        self._log = structlog.BoundLogger(
            _EventsFile(folder, segment_bytes),
            processors=[structlog.processors.JSONRenderer(lambda line, **_: msgspec.json.encode(line))],
            context={},
        )
        self._events = Spool("events", _BACKLOG_BYTES)
        self._output = Spool("output", _BACKLOG_BYTES)
        journal.spools = [self._events, self._output]
        # Lines that the disk has refused, each with the number of events that it stands for.
        self._held: deque[tuple[dict[str, Any], int]] = deque()
        self._lock = threading.Lock()
        # Lost lines of output are counted by their process's path, and lost events under None.
        self._lost: Counter[str | None] = Counter()
        self._next_report = 0.0

    def event(self, event: Event) -> None:
        """Queues the event for the disk, unless it is thinned out or the backlog has no room for it."""
        thinned = self._thinner.judge(event, time.monotonic())
        if thinned is None:
            return
        # We make a copy, because the caller may change a list in the event before the disk is ready for it.
        line = msgspec.to_builtins(event, enc_hook=_jsonable)
        line["path"] = event.path
        if thinned:
            line["thinned"] = thinned
        try:
            size = len(msgspec.json.encode(line))
        except UnicodeEncodeError:
            line = _without_surrogates(line)
            size = len(msgspec.json.encode(line))

        count = 1
        share_of_backlog = 1.0
        if isinstance(event, EventsDropped):
            # The count of a loss is small and rare, and must get past the backlog that caused the loss.
            count = event.count
            share_of_backlog = math.inf
        elif event.progress:
            share_of_backlog = 0.5
        write = partial(self._write_event, line, count, progress=event.progress)
        if not self._events.offer(write, size, share=share_of_backlog):
            self._lose(None, count)
        self._report_losses_if_due()

    def output(self, output: Output) -> None:
        if output.data and not self._output.offer(partial(self._write_output, output), len(output.data)):
            self._lose_output(output)
        self._report_losses_if_due()

    def close(self) -> None:
        """Waits a bounded time for the disk, and ends the journal with the count of all that was lost."""
        self._output.close(_FLUSH_SECONDS)
        deadline = time.monotonic() + _FLUSH_SECONDS
        self._events.offer(self._write_held_or_lose, 0, share=math.inf)
        # All losses are known only once every accepted write has been tried.
        self._events.flush(_FLUSH_SECONDS)
        # The reports pass through `event`, which must not begin another report.
        self._next_report = math.inf
        self._report_losses()
        self._events.close(max(deadline - time.monotonic(), _FLUSH_SECONDS / 10))

    def _write_event(self, line: dict[str, Any], count: int, *, progress: bool) -> None:
        """On a full disk, progress is dropped, and other events wait for room."""
        self._held.append((line, count))
        self._write_held()
        if self._held and (progress or len(self._held) > _HELD_EVENTS):
            self._lose_newest_held()

    def _write_held(self) -> None:
        """Writes the waiting lines in order, until the disk refuses one."""
        with suppress(OSError):
            while self._held:
                line, _ = self._held[0]
                getattr(self._log, line["level"])(**line)
                self._held.popleft()

    def _write_held_or_lose(self) -> None:
        self._write_held()
        while self._held:
            self._lose_newest_held()

    def _lose_newest_held(self) -> None:
        _, count = self._held.pop()
        self._lose(None, count)

    def _write_output(self, output: Output) -> None:
        try:
            self._files.append(output)
        except OSError:
            self._lose_output(output)

    def _lose_output(self, output: Output) -> None:
        self._lose(output.path, max(output.data.count(b"\n"), 1))

    def _lose(self, path: str | None, count: int) -> None:
        """Counts lost lines of the process at `path`, or with None lost events. Any thread may call it."""
        with self._lock:
            self._lost[path] += count

    def _report_losses_if_due(self) -> None:
        if self._lost and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _REPORT_SECONDS
            self._report_losses()

    def _report_losses(self) -> None:
        with self._lock:
            lost = self._lost
            self._lost = Counter()
        for path, count in lost.items():
            if path is None:
                self._journal.emit(EventsDropped(count, path="."))
            else:
                self._journal.emit(OutputDropped(count, "disk", path=path))


@contextmanager
def record(journal: Journal, folder: Path, *, segment_bytes: int = SEGMENT_BYTES) -> Iterator[None]:
    """Holds the folder's lock, and appends all that `journal` carries to what is already there.

    Raises RunFolderError if another controller has the folder, or if it cannot be written.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(lock.hold(folder))
            writer = _FolderWriter(folder, journal, segment_bytes)
        except BlockingIOError:
            raise RunFolderError(
                f"Another controller is using {folder}. End it with `otptorch stop {folder}`, "
                "or choose another run folder."
            ) from None
        except OSError as error:
            raise RunFolderError(
                f"Cannot write to {error.filename or folder} ({error.strerror}). Choose another run folder."
            ) from None
        journal.subscribers.append(writer.event)
        stack.callback(journal.subscribers.remove, writer.event)
        journal.output_subscribers.append(writer.output)
        stack.callback(journal.output_subscribers.remove, writer.output)
        stack.callback(writer.close)
        yield
