"""`otptorch logs`: events one to a line, or what the processes wrote."""

import json
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from otptorch.journal import events
from otptorch.journal.causes import Party
from otptorch.journal.output import OutputTail, find_output
from otptorch.journal.query import POLL_SECONDS, Filter, parse_time
from otptorch.journal.state import History, RunState
from otptorch.views.console import describe
from otptorch.views.display.lines import LEVEL_TONES, StyledLine

# A line of text shows these in its first columns, or not at all.
_COMMON_FIELDS = {"v", "run_id", "seq", "timestamp", "level", "event", "path", "replica", "rank", "receipt"}
# An unfinished line of output is shown once it has this many bytes, so that it cannot fill the memory.
_LINE_LIMIT = 1 << 16


def as_json(event: events.Event) -> StyledLine:
    """The event as a JSON object. It is in ASCII, so that no character of it can steer a terminal."""
    return StyledLine(json.dumps({"path": ""} | msgspec.to_builtins(event), separators=(",", ":")))


def as_text(event: events.Event) -> StyledLine:
    """The event's time, level, name and path, and then its own fields."""
    moment = parse_time(event.timestamp)
    when = "?"
    if moment:
        when = f"{moment.astimezone():%m-%d %H:%M:%S}.{moment.microsecond // 1000:03}"
    text = f"{when}  {event.level:<7}  {event.event:<19}  {event.path}  {_details(event)}"
    return StyledLine(text, LEVEL_TONES.get(event.level, "plain"))


def _details(event: events.Event) -> str:
    """The end of an event's line: a sentence for the few that are hard to read, and otherwise its fields."""
    if isinstance(event, events.Logged):
        fields = "".join(f" {name}={value}" for name, value in event.fields.items())
        text = f"attempt={event.attempt} {event.message}{fields}"
        if event.traceback:
            text += f" ({event.traceback.splitlines()[-1]})"
        return text
    if isinstance(event, events.Incident | events.RestartDecided | events.HealFinished):
        return describe(event) or ""
    names = [name for name in msgspec.to_builtins(event) if name not in _COMMON_FIELDS]
    values = {name: getattr(event, name) for name in names}
    return " ".join(f"{name}={_value(value)}" for name, value in values.items() if value is not None)


def _value(value: object) -> str:
    """A field's value. Text with spaces is quoted, so that it is plain where the next field begins."""
    match value:
        case float():
            return f"{value:.6g}"
        case list():
            return ",".join(map(str, value))
    text = str(value)
    if " " in text:
        return json.dumps(text, ensure_ascii=False)
    return text


class _OutputLines:
    """One attempt's output, a whole line at a time."""

    def __init__(self, file: Path) -> None:
        self._tail = OutputTail(file)
        self._unfinished = b""

    def read(self, *, to_the_end: bool) -> Iterator[str]:
        """The lines that are new. An unfinished one waits for the next call, unless `to_the_end`."""
        for data in self._tail.read():
            # A progress bar's carriage return ends a line, unless a newline may be about to follow.
            *lines, self._unfinished = re.split(rb"\r?\n|\r(?=.)", self._unfinished + data)
            yield from (line.decode(errors="replace") for line in lines)
            if len(self._unfinished) > _LINE_LIMIT:
                yield self._rest()
        if to_the_end and self._unfinished:
            yield self._rest()

    def _rest(self) -> str:
        rest = self._unfinished
        self._unfinished = b""
        return rest.removesuffix(b"\r").decode(errors="replace")


def last_output(folder: Path, run: RunState, path: str, attempt: int | None, lines: int) -> list[str]:
    """The last `lines` lines that one attempt of a process wrote."""
    file = find_output(folder, run.run_id).get((path, attempt or 0))
    if file is None:
        return []
    return list(deque(_OutputLines(file).read(to_the_end=True), lines))


def _in_tree_order(run: RunState, attempts: Iterable[tuple[str, int]]) -> list[tuple[str, int]]:
    """Sorts paths and attempts by when each process first appeared. Unknown processes come last."""
    positions = {path: number for number, path in enumerate(run.nodes)}
    return sorted(attempts, key=lambda each: (positions.get(each[0], len(positions)), each))


def _writer_of(run: RunState, path: str, attempt: int) -> Party:
    """The process that wrote an output file, with the host of that attempt, for a filter to judge."""
    node = run.nodes.get(path)
    if node is None:
        return Party(path)
    return Party(path, node.replica, node.rank, node.host_of(attempt))


def output(
    history: History, run: RunState, wanted: Filter, *, tail: int | None, follow: bool, as_objects: bool
) -> Iterator[StyledLine]:
    """Each chosen attempt's output in turn; with `follow`, then each new line as it comes.

    `tail` keeps so many of the last lines of each attempt. With `as_objects`, each line is a JSON object.
    """
    open_files: dict[tuple[str, int], _OutputLines] = {}
    while True:
        goes_on = follow and run.is_live
        files = find_output(history.folder, run.run_id)
        for path, attempt in _in_tree_order(run, files):
            if not wanted.covers(_writer_of(run, path, attempt)) or wanted.attempt not in (None, attempt):
                continue
            source = open_files.setdefault((path, attempt), _OutputLines(files[path, attempt]))
            lines: Iterable[str] = source.read(to_the_end=not goes_on)
            if tail is not None:
                lines = deque(lines, tail)
            for text in lines:
                if as_objects:
                    yield StyledLine(json.dumps({"path": path, "attempt": attempt, "line": text}))
                else:
                    yield StyledLine(f"[{path} #{attempt}] {text}")
        if not goes_on:
            return
        # Only what was there at the start is cut. Every new line is shown.
        tail = None
        time.sleep(POLL_SECONDS)
        history.refresh()
