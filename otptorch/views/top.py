"""`otptorch top`: one screen about a live run, redrawn as its journal grows."""

import os
import select
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import TextIO

from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views import summary
from otptorch.views.incidents import brief
from otptorch.views.lines import StyledLine, render, show, wants_colour
from otptorch.views.terminal import encodable
from otptorch.views.tree import tree

_BARS = "▁▂▃▄▅▆▇█"
_INCIDENTS = 5
# The first switches to the alternate screen, with no cursor and no wrapping. The second switches back.
_ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"
_LEAVE = "\x1b[?7h\x1b[?25h\x1b[?1049l"


def frame(run: RunState, width: int, height: int) -> list[StyledLine]:
    """One screen: the summary, as much of the tree as fits, and the latest incidents."""
    head = [summary.headline(run), *summary.progress(run)]
    for job in run.jobs.values():
        head += _sparkline(job, width)
    head += [summary.total_cost(run), *summary.warnings(run)[:3], StyledLine()]
    foot = _latest_incidents(run, min(_INCIDENTS, max(height // 6, 1)))

    # We draw the tree in less and less detail, until it fits between the two.
    room = max(height - len(head) - len(foot), 2)
    for siblings, processes in ((16, True), (16, False), (8, False), (4, False), (2, False)):
        rows = tree(run, siblings=siblings, processes=processes)
        if len(rows) <= room:
            break
    return [*head, *rows[:room], *foot][:height]


def _latest_incidents(run: RunState, limit: int) -> list[StyledLine]:
    incidents = run.incidents[-limit:]
    if not incidents:
        return []
    lines = [StyledLine()]
    for incident in reversed(incidents):
        if summary.is_unresolved(incident):
            lines.append(StyledLine(brief(incident), "error"))
        else:
            lines.append(StyledLine(brief(incident)))
    return lines


def _sparkline(job: JobState, width: int) -> list[StyledLine]:
    """The loss as one line of bars, or no line if there are too few points."""
    losses = [loss for _, _, loss in job.curve()]
    if len(losses) < 2:
        return []
    columns = min(len(losses), max(min(width - 30, 70), 2))
    edges = [len(losses) * column // columns for column in range(columns + 1)]
    means = [sum(losses[start:end]) / (end - start) for start, end in pairwise(edges)]
    lowest = min(means)
    spread = (max(means) - lowest) or 1.0
    text = "Loss " + "".join(_bar((mean - lowest) / spread) for mean in means)
    if job.pace:
        text += f"  {1 / job.pace:.3g} steps/s"
    return [StyledLine(text)]


def _bar(share: float) -> str:
    """A blank for a share that is not a number, as an infinite loss gives."""
    if 0 <= share <= 1:
        return _BARS[round((len(_BARS) - 1) * share)]
    return " "


def _wait_without_keys(seconds: float) -> bytes:
    time.sleep(seconds)
    return b""


def _wait_for_keys(fd: int, seconds: float) -> bytes:
    """The keys that were pressed, if any. A terminal that has closed counts as `q`."""
    readable, _, _ = select.select([fd], [], [], seconds)
    if not readable:
        return b""
    return os.read(fd, 64) or b"q"


@contextmanager
def _keyboard(stdin: TextIO) -> Iterator[Callable[[float], bytes]]:
    """Gives a function that waits so many seconds for a key."""
    if not stdin.isatty():
        yield _wait_without_keys
        return
    fd = stdin.fileno()
    before = termios.tcgetattr(fd)
    tty.setcbreak(fd)
    try:
        yield partial(_wait_for_keys, fd)
    finally:
        termios.tcsetattr(fd, termios.TCSADRAIN, before)


def _draw(lines: list[StyledLine], stdout: TextIO) -> None:
    """Goes to the top left, overwrites line by line, and clears what is below. That way nothing flickers."""
    colour = wants_colour(stdout)
    screen = "".join(f"\x1b[K{render(line, colour=colour)}\n" for line in lines)
    stdout.write(encodable(f"\x1b[H{screen}\x1b[Jq quits", stdout))
    stdout.flush()


def top(latest: Callable[[], RunState], stdin: TextIO, stdout: TextIO, *, every: float) -> None:
    """Redraws until `q` or the end of the run. The last frame stays, and is all that a pipe gets."""
    run = latest()
    width = 120
    height = 60
    if stdout.isatty() and os.environ.get("TERM") != "dumb" and run.is_live:
        try:
            with _keyboard(stdin) as wait:
                stdout.write(_ENTER)
                while run.is_live:
                    columns, rows = os.get_terminal_size(stdout.fileno())
                    width = columns or width
                    # The last row is for the hint about `q`.
                    height = (rows or height) - 1
                    _draw(frame(run, width, height), stdout)
                    if b"q" in wait(every):
                        break
                    run = latest()
        finally:
            stdout.write(_LEAVE)
    show(frame(run, width, height), stdout)
