"""Writing to a terminal or a pipe without ever waiting for its reader."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TextIO

from otptorch.journal.spool import Spool

# The sequences that set colours, erase a line or move up, as loggers and progress bars write them.
_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[mKA]")
# These are the control characters, and those that make a terminal show text in another order.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
# How much text may wait for a slow reader, and how long that reader gets at the end of a run.
_BACKLOG_BYTES = 8 << 20
_FLUSH_SECONDS = 10.0
_ERASE_LINE = "\r\x1b[K"

# Gives the status line for a stream, in at most so many columns.
DrawStatus = Callable[[TextIO, int], str]


def plain(text: str) -> str:
    """Text that cannot steer a terminal: colours are removed, and other control characters shown."""
    return _CONTROL.sub(_escaped, _ESCAPE_SEQUENCE.sub("", text))


def _escaped(match: re.Match[str]) -> str:
    code = ord(match[0])
    if code < 256:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}"


def encodable(text: str, stream: TextIO) -> str:
    """`text`, with escapes for the characters that the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def stream_of(fd: int) -> TextIO:
    """Looked up at each use, since a program or a test may replace `sys.stdout`."""
    if fd == 1:
        return sys.stdout
    return sys.stderr


def _write(stream: TextIO, text: str) -> None:
    with suppress(OSError, ValueError):  # A reader that has left must not end the job.
        stream.write(encodable(text, stream))
        stream.flush()


def is_terminal(stream: TextIO) -> bool:
    """Whether a line on it can be written over."""
    return stream.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def size_of(stream: TextIO) -> os.terminal_size:
    """The terminal's columns and lines. A pipe, or a terminal that does not say, counts as 120 by 60."""
    columns = lines = 0
    with suppress(OSError, ValueError):
        columns, lines = os.get_terminal_size(stream.fileno())
    return os.terminal_size((columns or 120, lines or 60))


def width_of(stream: TextIO) -> int | None:
    """The width that a table should fit. Only a terminal has one."""
    if is_terminal(stream):
        return size_of(stream).columns
    return None


class Terminal:
    """Standard output and standard error, written in order on a thread of their own.

    The status line is not a `rich.live.Live`. That serves one stream of the two, and it hides the cursor,
    which a controller that is killed would never show again.
    """

    def __init__(self) -> None:
        self._spool = Spool("console", _BACKLOG_BYTES)
        # The line that stays below all others, and its stream. Only the spool's thread uses it.
        self._status: tuple[TextIO, DrawStatus] | None = None
        # Whether that line comes from `set_status`.
        self.has_status = False

    def set_status(self, draw: DrawStatus | None, fd: int) -> None:
        """Keep what `draw` gives at the bottom of a terminal, in place of the last. None removes it."""
        self.has_status = draw is not None
        self._spool.offer(partial(self._set_status, stream_of(fd), draw), 0)

    def offer_status(self, draw: DrawStatus | None, fd: int) -> None:
        """As `set_status`, for a process's own bar. It gives way to any line from `set_status`."""
        if not self.has_status:
            self._spool.offer(partial(self._set_status, stream_of(fd), draw), 0, share=0.5)

    def _set_status(self, stream: TextIO, draw: DrawStatus | None) -> None:
        self._erase_status()
        self._status = (stream, draw) if draw else None
        self._draw_status()

    def _erase_status(self) -> None:
        if self._status:
            _write(self._status[0], _ERASE_LINE)

    def _draw_status(self) -> None:
        if self._status:
            stream, draw = self._status
            # The last column stays empty, since a line that wrapped could not be erased.
            _write(stream, draw(stream, size_of(stream).columns - 1))

    def write(self, text: str, fd: int, *, urgent: bool) -> bool:
        """Queues the text. False if the reader is too far behind. Half of the room is for `urgent` text."""
        share = 0.5
        if urgent:
            share = 1.0
        return self._spool.offer(partial(self._write, stream_of(fd), text), len(text), share=share)

    def _write(self, stream: TextIO, text: str) -> None:
        self._erase_status()
        _write(stream, text)
        self._draw_status()

    def close(self) -> None:
        self._spool.close(_FLUSH_SECONDS)
