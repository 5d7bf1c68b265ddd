"""Reading a run folder's events back."""

import codecs
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import msgspec

from otptorch.journal.events import EVENT_TYPES, FORMAT_VERSION, Event

EVENTS_FILE = "events.jsonl"


class JournalError(Exception):
    """The folder holds no journal that this version can read."""


class _Head(msgspec.Struct):
    v: int
    event: str = ""


_decode_head = msgspec.json.Decoder(_Head).decode
_decoders = {name: msgspec.json.Decoder(kind).decode for name, kind in EVENT_TYPES.items()}


def segments(folder: Path) -> dict[int, Path]:
    """The full files, by number, oldest first."""
    matches = ((re.fullmatch(r"events\.(\d+)\.jsonl", path.name), path) for path in folder.glob("events.*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read_events(run_dir: str | os.PathLike[str]) -> Iterator[Event]:
    """Every known event of every run in the folder, oldest first. A damaged line is a warning."""
    folder = Path(run_dir)
    try:
        for path, file in _files(folder):
            for number, raw in enumerate(file, 1):
                line = raw.removeprefix(codecs.BOM_UTF8).decode(errors="replace")
                try:
                    if line.strip() and (event := _decode(line, path)):
                        yield event
                except (msgspec.DecodeError, RecursionError) as error:
                    if line.endswith("\n"):  # Otherwise it is the last, and still being written.
                        warnings.warn(f"Skipped line {number} of {path}: {error}", stacklevel=2)
                if not line.endswith("\n"):  # Reading on would take the rest of it for a line of its own.
                    break
    except OSError as error:
        raise JournalError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None


def _files(folder: Path) -> Iterator[tuple[Path, BinaryIO]]:
    with ExitStack() as stack:
        # Opened first: a live run may turn it into a segment at any time, and then it is the last to read.
        try:
            newest = stack.enter_context((folder / EVENTS_FILE).open("rb"))
        except (FileNotFoundError, NotADirectoryError):
            newest = None
        full = segments(folder)
        if not newest and not full:
            raise JournalError(f"{folder} has no {EVENTS_FILE}. Name the run folder that the job printed.")
        for path in full.values():
            with path.open("rb") as file:
                if newest and os.path.sameopenfile(file.fileno(), newest.fileno()):
                    break
                yield path, file
        if newest:
            yield folder / EVENTS_FILE, newest


def _decode(line: str, path: Path) -> Event | None:
    head = _decode_head(line)
    if head.v > FORMAT_VERSION:
        raise JournalError(
            f"{path} is in format {head.v}, and this otptorch reads up to {FORMAT_VERSION}. Upgrade otptorch."
        )
    decode = _decoders.get(head.event)
    return decode(line) if decode else None
