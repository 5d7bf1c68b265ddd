"""Showing what supervised processes print, a whole line at a time."""

import re
from collections import Counter

from otptorch.journal.events import OutputDropped
from otptorch.journal.journal import Journal, Output
from otptorch.views.terminal import Terminal, plain

_LINE_LIMIT = 64 * 1024


class Echo:
    def __init__(self, journal: Journal, terminal: Terminal, *, prefix: bool) -> None:
        self._journal = journal
        self._terminal = terminal
        self._prefix = prefix
        self._unfinished: dict[tuple[str, int], bytes] = {}
        self._dropped: Counter[str] = Counter()

    def __call__(self, output: Output) -> None:
        if not output.echo:
            return
        data = self._unfinished.pop((output.path, output.fd), b"") + output.data
        # A carriage return ends a line too, or a progress bar would never appear.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if output.data and len(data) - end < _LINE_LIMIT:
            data, self._unfinished[output.path, output.fd] = data[:end], data[end:]
        if data:
            lines = plain(re.sub("\r\n?", "\n", data.decode(errors="replace"))).removesuffix("\n")
            prefix = f"[{output.path}] " if self._prefix else ""
            text = prefix + lines.replace("\n", f"\n{prefix}") + "\n"
            if not self._terminal.write(text, output.fd, urgent=False):
                self._dropped[output.path] += text.count("\n")
        if not output.data and (count := self._dropped.pop(output.path, 0)):
            self._journal.emit(OutputDropped(count, "console", path=output.path, attempt=output.attempt))
