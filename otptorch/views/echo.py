"""Showing what supervised processes print, a whole line at a time."""

import re
from collections import Counter

from otptorch.journal.events import OutputDropped
from otptorch.journal.journal import Journal, Output
from otptorch.views.display.terminal import Terminal, plain

_LINE_LIMIT = 64 * 1024
# What c10d and Gloo print from C++ whenever a group forms or a peer goes. The process's own file keeps it.
_CHATTER = re.compile(
    rb"^(?:\[rank\d+\]:)?(?:\[[IW]\d+ [^]\n]*\] \[c10d\]|\[Gloo\] Rank \d+ is connected).*\n", re.M
)


class Echo:
    """Subscribes to a journal's output. With `prefix`, each line begins with its process's path."""

    def __init__(self, journal: Journal, terminal: Terminal, *, prefix: bool) -> None:
        self._journal = journal
        self._terminal = terminal
        self._prefix = prefix
        self._unfinished: dict[tuple[str, int], bytes] = {}
        self._dropped: Counter[str] = Counter()

    def __call__(self, output: Output) -> None:
        if not output.echo:
            return
        lines = _CHATTER.sub(b"", self._take_whole_lines(output))
        if lines:
            self._show(output, lines)
        has_ended = not output.data
        if has_ended and output.path in self._dropped:
            count = self._dropped.pop(output.path)
            self._journal.emit(OutputDropped(count, "console", path=output.path, attempt=output.attempt))

    def _take_whole_lines(self, output: Output) -> bytes:
        """Holds an unfinished last line back, unless it is very long or the stream has ended."""
        stream = (output.path, output.fd)
        data = self._unfinished.pop(stream, b"") + output.data
        # A carriage return ends a line too, or a progress bar would never appear. One at the very end
        # has to wait, since a newline may follow it.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if not output.data or len(data) - end >= _LINE_LIMIT:
            return data
        self._unfinished[stream] = data[end:]
        return data[:end]

    def _show(self, output: Output, data: bytes) -> None:
        lines = re.sub("\r\n?", "\n", data.decode(errors="replace"))
        lines = plain(lines).removesuffix("\n")
        prefix = plain(output.prefix)
        if self._prefix:
            prefix = f"[{output.path}] "
        text = prefix + lines.replace("\n", f"\n{prefix}") + "\n"
        if not self._terminal.write(text, output.fd, urgent=False):
            self._dropped[output.path] += text.count("\n")
