"""Reading a run folder's events back, while the run goes on or after it.

The newest events are in events.jsonl. When that is full, the writer renames it to the next *segment*,
events.N.jsonl, which it may do while we read. A reader still gives each event once, in order.
"""

import codecs
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, reduce
from operator import or_
from pathlib import Path
from typing import BinaryIO, NamedTuple, get_args

import msgspec

from otptorch.journal.causes import Cause, Other
from otptorch.journal.events import EVENT_TYPES, FORMAT_VERSION, Event

EVENTS_FILE = "events.jsonl"
# No event is nearly this long. The limit keeps a file that is no journal from filling the memory.
_LINE_LIMIT = 64 << 20


class JournalError(Exception):
    """The folder holds no journal that this version can read."""


class _Envelope(msgspec.Struct):
    """The fields that a line has in every version of the format."""

    v: int
    event: str = ""


_decode_envelope = msgspec.json.Decoder(_Envelope).decode
_decode_known: Callable[[bytes | str], Event] = msgspec.json.Decoder(reduce(or_, EVENT_TYPES.values())).decode
_UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def segments(folder: Path) -> dict[int, Path]:
    """The full files, by number, oldest first."""
    found = []
    for path in folder.glob("events.*"):
        match = re.fullmatch(r"events\.(\d+)\.jsonl", path.name)
        if match:
            found.append((int(match[1]), path))
    return dict(sorted(found))


class _OpenFile(NamedTuple):
    """One of a journal's files. `number` is the one that it has as a segment, or will have."""

    number: int
    path: Path
    file: BinaryIO


class Reader:
    """Keeps its place in a journal. `damaged` is told of each line that cannot be read."""

    def __init__(self, run_dir: str | os.PathLike[str], damaged: Callable[[str], None] = warnings.warn):
        self.folder = Path(run_dir)
        self._damaged = damaged
        # Our place: the number of the file, and how many of its bytes and lines we have read.
        self._segment = 0
        self._offset = 0
        self._lines = 0

    def read(self) -> Iterator[Event]:
        """The known events that have been written since the last call, oldest first."""
        try:
            for number, path, file in self._files():
                if number != self._segment:
                    self._segment = number
                    self._offset = 0
                    self._lines = 0
                file.seek(self._offset)
                yield from self._read(path, file)
        except OSError as error:
            raise JournalError(f"Cannot read {error.filename or self.folder}: {error.strerror}.") from None

    def _read(self, path: Path, file: BinaryIO) -> Iterator[Event]:
        for line in iter(partial(file.readline, _LINE_LIMIT), b""):
            is_whole = line.endswith(b"\n")
            try:
                event = _decode(line, path)
            except _UNREADABLE as error:
                if len(line) == _LINE_LIMIT:
                    raise JournalError(
                        f"Line {self._lines + 1} of {path} is over {_LINE_LIMIT >> 20} MiB long, so it "
                        "is no event. Delete that line."
                    ) from None
                if not is_whole:
                    # This is the last line, and it is still being written. The next call reads it again.
                    return
                self._damaged(f"Skipped line {self._lines + 1} of {path}: {error}")
                event = None
            self._offset += len(line)
            if is_whole:
                self._lines += 1
            if event is not None:
                yield event
            if not is_whole:
                # If more of this line has arrived meanwhile, reading on would take it for another line.
                return

    def _files(self) -> Iterator[_OpenFile]:
        """The open files from the one that we were last reading, oldest first."""
        folder = self.folder
        with ExitStack() as stack:
            # We open the newest file before we list the segments. If it becomes a segment in between,
            # we recognise it in the list, and read it only once.
            try:
                newest = stack.enter_context((folder / EVENTS_FILE).open("rb"))
            except (FileNotFoundError, NotADirectoryError):
                newest = None
            full = segments(folder)
            if not newest and not full:
                raise JournalError(_no_journal(folder))
            last = max(max(full, default=0) + 1, self._segment)
            for number, path in full.items():
                if number >= self._segment:
                    with path.open("rb") as file:
                        if newest and os.path.sameopenfile(file.fileno(), newest.fileno()):
                            last = number
                            break
                        yield _OpenFile(number, path, file)
            if newest:
                yield _OpenFile(last, folder / EVENTS_FILE, newest)


def _no_journal(folder: Path) -> str:
    """The message for a folder without a journal. It suggests a run folder that is near."""
    if folder.name == EVENTS_FILE and folder.is_file():
        run_folders = [folder.parent]
    else:
        run_folders = [path.parent for path in sorted(folder.glob(f"*/{EVENTS_FILE}"))]
    hint = ""
    if run_folders:
        hint = f", such as {run_folders[-1]}"
    return f"{folder} has no {EVENTS_FILE}. Name the run folder that the job printed{hint}."


_CAUSE_KINDS = {kind.__struct_config__.tag for kind in get_args(Cause)}


def _decode(line: bytes, path: Path) -> Event | None:
    """Tries the fast way first, which reads nearly every line."""
    try:
        event = _decode_known(line)
    except _UNREADABLE:
        return _decode_unusual(line, path)
    if event.v != FORMAT_VERSION:
        return _decode_unusual(line, path)
    return event


def _decode_unusual(raw: bytes, path: Path) -> Event | None:
    """A line that is not simply a known event. None if it is blank, or an event from a later release."""
    if raw.startswith((codecs.BOM_UTF16_LE + b"{\0", codecs.BOM_UTF16_BE + b"\0{")):
        raise JournalError(f"{path} has been saved as UTF-16. Save it as UTF-8, or copy the original.")
    line = raw.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
    if not line.strip():
        return None
    envelope = _decode_envelope(line)
    if envelope.v > FORMAT_VERSION:
        raise JournalError(
            f"{path} is in format {envelope.v}, and this otptorch reads up to {FORMAT_VERSION}. "
            "Upgrade otptorch."
        )
    if envelope.event not in EVENT_TYPES:
        return None
    fields = msgspec.json.decode(line)
    match fields.get("cause"):
        case {"kind": str(kind)} if kind not in _CAUSE_KINDS:
            return _decode_known(msgspec.json.encode(fields | {"cause": Other(kind)}))
    return _decode_known(line)
