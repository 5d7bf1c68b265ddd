"""`otptorch top`: one screen about a live run, redrawn as its journal grows."""

import os
import select
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views import summary
from otptorch.views.lines import Line, render, show, wants_colour
from otptorch.views.story import brief
from otptorch.views.terminal import encodable
from otptorch.views.tree import tree

_BARS = "▁▂▃▄▅▆▇█"
_INCIDENTS = 5
# The alternate screen, with no cursor and no wrapping; and back again.
_ENTER, _LEAVE = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


def frame(run: RunState, width: int, height: int) -> list[Line]:
    head = [summary.headline(run), *summary.progress(run)]
    head += [line for job in run.jobs.values() if (line := _sparkline(job, width))]
    head += [summary.toll(run), *summary.suspects(run)[:3], Line()]
    recent = run.incidents[-min(_INCIDENTS, max(height // 6, 1)) :]
    foot = [
        Line(brief(each), "error" if summary.is_unresolved(each) else "plain") for each in reversed(recent)
    ]
    foot = [Line(), *foot] if foot else []
    room = max(height - len(head) - len(foot), 2)
    for siblings, processes in ((16, True), (16, False), (8, False), (4, False), (2, False)):
        if len(rows := tree(run, siblings=siblings, processes=processes)) <= room:
            break
    return [*head, *rows[:room], *foot][:height]


def _sparkline(job: JobState, width: int) -> Line | None:
    losses = [loss for _, _, loss in job.curve()]
    if len(losses) < 2:
        return None
    columns = min(len(losses), max(min(width - 30, 70), 2))
    parts = [losses[len(losses) * n // columns : len(losses) * (n + 1) // columns] for n in range(columns)]
    means = [sum(part) / len(part) for part in parts]
    low, spread = min(means), (max(means) - min(means)) or 1.0
    shares = ((mean - low) / spread for mean in means)
    bars = "".join(_BARS[round(7 * share)] if 0 <= share <= 1 else " " for share in shares)
    return Line(f"Loss {bars}" + (f"  {1 / pace:.3g} steps/s" if (pace := job.pace) else ""))


@contextmanager
def _keys(stdin: TextIO) -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits so long for a key."""
    if not stdin.isatty():
        yield lambda seconds: time.sleep(seconds) or b""  # type: ignore[func-returns-value]
        return
    before = termios.tcgetattr(fd := stdin.fileno())
    tty.setcbreak(fd)
    try:
        yield lambda seconds: (os.read(fd, 64) or b"q") if select.select([fd], [], [], seconds)[0] else b""
    finally:
        termios.tcsetattr(fd, termios.TCSADRAIN, before)


def top(latest: Callable[[], RunState], stdin: TextIO, stdout: TextIO, *, every: float) -> None:
    """Until `q` or the end of the run. The last frame stays, and is all that a pipe gets."""
    run, size = latest(), (120, 60)
    if stdout.isatty() and os.environ.get("TERM") != "dumb" and run.is_live:
        colour = wants_colour(stdout)
        try:
            with _keys(stdin) as wait:
                stdout.write(_ENTER)
                while run.is_live:
                    columns, rows = os.get_terminal_size(stdout.fileno())
                    size = columns or size[0], (rows or size[1]) - 1
                    lines = (f"\x1b[K{render(line, colour=colour)}\n" for line in frame(run, *size))
                    stdout.write(encodable(f"\x1b[H{''.join(lines)}\x1b[Jq quits", stdout))
                    stdout.flush()
                    if b"q" in wait(every):
                        break
                    run = latest()
        finally:
            stdout.write(_LEAVE)
    show(frame(run, *size), stdout)
