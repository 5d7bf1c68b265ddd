"""Reading a run folder's events back."""

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

import msgspec

from otptorch.journal.events import EVENT_TYPES, FORMAT_VERSION, Event

EVENTS_FILE = "events.jsonl"


class JournalError(Exception):
    """The folder holds no journal that this version can read."""


class _Head(msgspec.Struct):
    v: int
    event: str


_decode_head = msgspec.json.Decoder(_Head).decode
_decoders = {name: msgspec.json.Decoder(kind).decode for name, kind in EVENT_TYPES.items()}


def segments(folder: Path) -> dict[int, Path]:
    """The full files, by number, oldest first."""
    matches = ((re.fullmatch(r"events\.(\d+)\.jsonl", path.name), path) for path in folder.glob("events.*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read_events(run_dir: str | os.PathLike[str]) -> Iterator[Event]:
    """Every known event of every run in the folder, oldest first. A damaged line is a warning."""
    folder = Path(run_dir)
    paths = [path for path in [*segments(folder).values(), folder / EVENTS_FILE] if path.is_file()]
    if not paths:
        raise JournalError(f"{folder} has no {EVENTS_FILE}. Name the run folder that the job printed.")
    for path in paths:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.strip() and (event := _decode(line, path)):
                        yield event
                except (msgspec.DecodeError, RecursionError) as error:
                    if line.endswith("\n"):  # Otherwise it is the last, and still being written.
                        warnings.warn(f"Skipped line {number} of {path}: {error}", stacklevel=2)


def _decode(line: str, path: Path) -> Event | None:
    head = _decode_head(line)
    if head.v > FORMAT_VERSION:
        raise JournalError(
            f"{path} is in format {head.v}, and this otptorch reads up to {FORMAT_VERSION}. Upgrade otptorch."
        )
    decode = _decoders.get(head.event)
    return decode(line) if decode else None
