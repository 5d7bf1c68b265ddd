"""Writing a run folder: its lock, events.jsonl, and each process's output."""

import fcntl
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec
import structlog

from otptorch.journal.events import Event, EventsDropped, OutputDropped
from otptorch.journal.journal import Journal, Output
from otptorch.journal.reader import EVENTS_FILE, segments
from otptorch.journal.spool import Spool

SEGMENT_BYTES = 256 << 20
_BACKLOG_BYTES = 16 << 20
_FLUSH_SECONDS = 10.0


class RunFolderError(Exception):
    """The run folder cannot be used."""


def output_file(folder: Path, run_id: str, path: str, attempt: int) -> Path:
    return folder / "output" / run_id / f"{path}.{attempt}.log"


class _EventsFile:
    """The logger behind structlog: appends lines, and numbers the file once it is full."""

    def __init__(self, folder: Path, segment_bytes: int) -> None:
        self._path = folder / EVENTS_FILE
        self._segment_bytes = segment_bytes

    def append(self, line: bytes) -> None:
        with self._path.open("a+b") as file:
            size = file.tell()
            # A killed controller or a full disk can leave half a line; ours must not be glued to it.
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * torn + line + b"\n")
        if size + len(line) >= self._segment_bytes:
            number = max(segments(self._path.parent), default=0) + 1
            self._path.rename(self._path.with_name(f"events.{number}.jsonl"))

    info = warning = error = append


class _Writer:
    def __init__(self, folder: Path, journal: Journal, segment_bytes: int) -> None:
        self._folder = folder
        self._journal = journal
        # Built directly, so that the application's structlog.configure() neither reaches it nor is touched.
        self._log = structlog.BoundLogger(
            _EventsFile(folder, segment_bytes),
            processors=[structlog.processors.JSONRenderer(lambda line, **_: msgspec.json.encode(line))],
            context={},
        )
        self._events = Spool("events", _BACKLOG_BYTES)
        self._output = Spool("output", _BACKLOG_BYTES)
        self._lock = threading.Lock()
        self._lost: Counter[str | None] = Counter()  # Lines by process; None stands for the events.
        self._next_report = 0.0

    def event(self, event: Event) -> None:
        size = 512 if event.progress else len(msgspec.json.encode(event))
        if not self._events.offer(
            partial(self._write_event, event), size, share=0.5 if event.progress else 1
        ):
            self._lose_event(event)
        if time.monotonic() >= self._next_report:
            self._report_losses()

    def output(self, output: Output) -> None:
        if output.data and not self._output.offer(partial(self._write_output, output), len(output.data)):
            self._lose(output.path, output.data.count(b"\n"))

    def close(self) -> None:
        self._output.close(_FLUSH_SECONDS)
        self._report_losses()
        self._events.close(_FLUSH_SECONDS)

    def _write_event(self, event: Event) -> None:
        try:
            getattr(self._log, event.level)(**msgspec.to_builtins(event))
        except OSError:
            self._lose_event(event)

    def _write_output(self, output: Output) -> None:
        path = output_file(self._folder, self._journal.run_id, output.path, output.attempt)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(output.data)
        except OSError:
            self._lose(output.path, output.data.count(b"\n"))

    def _lose_event(self, event: Event) -> None:
        self._lose(None, event.count if isinstance(event, EventsDropped) else 1)

    def _lose(self, path: str | None, count: int) -> None:
        with self._lock:
            self._lost[path] += count

    def _report_losses(self) -> None:
        with self._lock:
            lost, self._lost = self._lost, Counter()
        if lost:
            self._next_report = time.monotonic() + 5
        for path, count in lost.items():
            if path is None:
                self._journal.emit(EventsDropped(count, path="."))
            else:
                self._journal.emit(OutputDropped(count, "disk", path=path))


@contextmanager
def record(journal: Journal, folder: Path, *, segment_bytes: int = SEGMENT_BYTES) -> Iterator[None]:
    """Hold the folder's lock and append all that `journal` carries to what is already there."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise RunFolderError(
            f"Cannot write to {folder} ({error.strerror}). Choose another run folder."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RunFolderError(
                f"Another controller is using {folder}. End it with `otptorch stop {folder}`, "
                "or choose another run folder."
            ) from None
        writer = _Writer(folder, journal, segment_bytes)
        journal.subscribers.append(writer.event)
        journal.output_subscribers.append(writer.output)
        try:
            yield
        finally:
            writer.close()
