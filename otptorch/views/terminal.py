"""Writing to a terminal or a pipe without ever waiting for its reader."""

import re
import sys
from contextlib import suppress
from functools import partial
from typing import TextIO

from otptorch.journal.spool import Spool

_ESCAPE_SEQUENCE = re.compile(r"\x1b\[[0-9;]*[mKA]")
# Control characters, and those that reorder text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_BACKLOG_BYTES = 8 << 20
_FLUSH_SECONDS = 10.0


def plain(text: str) -> str:
    """Text that cannot steer a terminal: colours are removed, and other control characters shown."""
    return _CONTROL.sub(_spelt, _ESCAPE_SEQUENCE.sub("", text))


def _spelt(match: re.Match[str]) -> str:
    return f"\\x{code:02x}" if (code := ord(match[0])) < 256 else f"\\u{code:04x}"


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


class Terminal:
    def __init__(self) -> None:
        self._spool = Spool("console", _BACKLOG_BYTES)

    def write(self, text: str, fd: int, *, urgent: bool) -> bool:
        """False if the reader is too far behind. Half of the room is kept for urgent text."""
        stream = sys.stdout if fd == 1 else sys.stderr
        return self._spool.offer(partial(self._write, stream, text), len(text), share=1.0 if urgent else 0.5)

    @staticmethod
    def _write(stream: TextIO, text: str) -> None:
        with suppress(OSError, ValueError):  # A reader that has left must not end the job.
            stream.write(encodable(text, stream))
            stream.flush()

    def close(self) -> None:
        self._spool.close(_FLUSH_SECONDS)
