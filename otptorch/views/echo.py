"""Showing what supervised processes print, a whole line at a time."""

import re
from collections import Counter
from collections.abc import Iterator

from otptorch.journal.events import OutputDropped
from otptorch.journal.journal import Journal, Output
from otptorch.views.display.terminal import Terminal, is_terminal, plain, stream_of
from otptorch.views.progress import StatusLine

# An unfinished line of this many bytes is shown as it is, so that it cannot fill the memory.
_LINE_LIMIT = 64 * 1024
# What c10d and Gloo print from C++ whenever a group forms or a peer goes. The process's own file keeps it.
_CHATTER = re.compile(
    rb"^(?:\[rank\d+\]:)?(?:\[[IW]\d+ [^]\n]*\] \[c10d\]|\[Gloo\] Rank \d+ is connected).*\n", re.M
)
# One picture of a tqdm bar, which ends with its times and its rate. A bar below another then moves back up.
_PICTURE = re.compile(r"(.{0,300}?\[\d+:\d\d[^][]{0,40}(?:/s|s/\w)[^]]{0,300}\]) *((?:\x1b\[A)*)")
# A line's text and its ending, which is empty at the end of the data.
_LINE = re.compile(r"([^\r\n]*)(\r\n?|\n|\Z)")


class Echo:
    """Subscribes to a journal's output. With `prefix`, each line begins with its process's path."""

    def __init__(self, journal: Journal, terminal: Terminal, *, prefix: bool) -> None:
        self._journal = journal
        self._terminal = terminal
        self._prefix = prefix
        # The start of a line whose end has not come. A stream is known by its process's path and its fd.
        self._unfinished: dict[tuple[str, int], bytes] = {}
        # The streams whose last line has ended with a carriage return, as one does before each picture.
        self._returned: set[tuple[str, int]] = set()
        # By path, the lines that the console had no room for. They are reported when the stream ends.
        self._dropped: Counter[str] = Counter()

    def __call__(self, output: Output) -> None:
        if not output.echo:
            return
        lines = _CHATTER.sub(b"", self._take_whole_lines(output)).decode(errors="replace")
        is_redrawn = "\r" in lines or (output.path, output.fd) in self._returned
        if is_redrawn and is_terminal(stream_of(output.fd)):
            lines = "".join(self._without_bars(output, lines))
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

    def _without_bars(self, output: Output, lines: str) -> Iterator[str]:
        """The text of `lines` without the pictures of tqdm bars.

        A terminal has one bar, on its last line. A process's picture is shown there, unless a job's bar is.
        """
        stream = (output.path, output.fd)
        terminal = self._terminal
        for line, end in filter(any, _LINE.findall(lines)):
            picture = None
            if stream in self._returned:
                picture = _PICTURE.match(line)
            self._returned.discard(stream)
            if end == "\r":
                self._returned.add(stream)
            if picture is None:
                if line.strip() or end != "\r":
                    yield line + end
                elif line:  # The bar has been wiped with spaces.
                    terminal.offer_status(None, output.fd)
                continue
            text, moves_up = picture.groups()
            has_ended = end != "\r" and not moves_up
            if has_ended:
                terminal.offer_status(None, output.fd)
            else:
                terminal.offer_status(StatusLine(None, text).draw, output.fd)
            # tqdm also ends a line to draw another bar below, so only a full one becomes a line of its own.
            if has_ended and "100%" in text and not terminal.has_status:
                yield text + "\n"
            if line[picture.end() :]:  # Such as a warning, printed in the middle of the bar's line.
                yield line[picture.end() :] + end

    def _show(self, output: Output, lines: str) -> None:
        """Queues the lines, each with its prefix and without control characters."""
        lines = re.sub("\r\n?", "\n", lines)
        lines = plain(lines).removesuffix("\n")
        prefix = plain(output.prefix)
        if self._prefix:
            prefix = f"[{output.path}] "
        text = prefix + lines.replace("\n", f"\n{prefix}") + "\n"
        if not self._terminal.write(text, output.fd, urgent=False):
            self._dropped[output.path] += text.count("\n")
