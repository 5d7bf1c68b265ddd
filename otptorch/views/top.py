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

import rich.console
from rich.live import Live
from rich.text import Text

from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views import summary
from otptorch.views.display.lines import STYLES, StyledLine, render, show, wants_colour
from otptorch.views.display.terminal import encodable, is_terminal, size_of
from otptorch.views.incidents import brief
from otptorch.views.tree import fitted_tree

_BARS = "▁▂▃▄▅▆▇█"
# The most that are listed. A short terminal gives them a sixth of its lines.
_INCIDENTS = 5


def frame(run: RunState, width: int, height: int) -> list[StyledLine]:
    """One screen: the summary, as much of the tree as fits, and the latest incidents."""
    head = [summary.headline(run), *summary.progress(run)]
    for job in run.jobs.values():
        head += _sparkline(job, width)
    head += [summary.total_cost(run), *summary.warnings(run)[:3], StyledLine()]
    foot = _latest_incidents(run, min(_INCIDENTS, max(height // 6, 1)))
    room = max(height - len(head) - len(foot), 2)
    return [*head, *fitted_tree(run, room), *foot][:height]


def _latest_incidents(run: RunState, limit: int) -> list[StyledLine]:
    """A blank line and then one for each, newest first. Those not yet recovered from stand out."""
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
    losses = [point.loss for point in job.curve()]
    if len(losses) < 2:
        return []
    room = min(width - 30, 70)  # The rest of the line is for the label and the pace.
    columns = min(len(losses), max(room, 2))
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


def _screen(lines: list[StyledLine], stdout: TextIO) -> Text:
    """The lines as one text for rich, which cuts those that are too wide."""
    texts = [Text(encodable(render(line, colour=False), stdout), STYLES[line.tone]) for line in lines]
    return Text("\n", no_wrap=True, overflow="crop").join(texts)


def _watch(
    run: RunState, latest: Callable[[], RunState], stdin: TextIO, stdout: TextIO, every: float
) -> RunState:
    """Redraws the alternate screen until `q` or the end of the run. Returns the run as last seen."""
    console = rich.console.Console(
        file=stdout,
        force_terminal=True,
        force_interactive=True,
        color_system="standard" if wants_colour(stdout) else None,
    )
    live = Live(
        console=console, screen=True, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
    )
    with _keyboard(stdin) as wait, live:
        while run.is_live:
            width, height = size_of(stdout)
            console.size = (width, height)
            lines = [*frame(run, width, height - 1), StyledLine("q quits", "faint")]
            live.update(_screen(lines, stdout), refresh=True)
            if b"q" in wait(every):
                break
            run = latest()
    return run


def top(latest: Callable[[], RunState], stdin: TextIO, stdout: TextIO, *, every: float) -> None:
    """Redraws until `q` or the end of the run. The last frame stays, and is all that a pipe gets."""
    run = latest()
    if is_terminal(stdout) and run.is_live:
        run = _watch(run, latest, stdin, stdout, every)
    width, height = size_of(stdout)
    show(frame(run, width, height - 1), stdout)
