"""The progress bar that a terminal gets for each job: its step, its loss, its replicas and the time left."""

import io
from collections import deque
from functools import lru_cache
from typing import NamedTuple, TextIO

from otptorch.journal import events
from otptorch.journal.jobs import JobState
from otptorch.views.display.lines import one_line, wants_colour
from otptorch.views.display.terminal import encodable
from otptorch.views.formatting import count, duration

# The bar's width. If not even the smaller fits beside the text, there is no bar.
_CELLS = 20
_FEWEST_CELLS = 5
# The pace is that of so many of the last updates, which come about ten times a second at most.
_UPDATES_KEPT = 300
# A loop that is to end by `break` is often given a number of steps that it will never reach.
_LONGEST_SECONDS = 1000 * 86400


class StatusLine(NamedTuple):
    """What the bar shows at one moment. `share` is None, and no bar is drawn, if the end is not known."""

    share: float | None
    text: str

    def draw(self, stream: TextIO, width: int) -> str:
        """The text to write to that stream, in at most `width` columns."""
        text = encodable(one_line(self.text), stream)
        return _draw(self.share, text, width, stream.encoding or "utf-8", wants_colour(stream))


@lru_cache(maxsize=1)  # The same line is drawn again below each line that a process prints.
def _draw(share: float | None, text: str, width: int, encoding: str, colour: bool) -> str:
    # Every process imports this module, and few of them have a terminal.
    import rich.console
    import rich.progress_bar
    import rich.table
    import rich.text

    line = rich.table.Table.grid(padding=(0, 2, 0, 0))
    words = rich.text.Text(text, no_wrap=True, overflow="crop")
    cells: list[rich.console.RenderableType] = [words]
    # On a narrow terminal the numbers matter more than the bar.
    bar_width = min(_CELLS, width - words.cell_len - 2)
    if share is not None and bar_width >= _FEWEST_CELLS:
        bar = rich.progress_bar.ProgressBar(
            1.0, share, bar_width, style="dim", complete_style="green", finished_style="green"
        )
        cells.insert(0, bar)
    line.add_row(*cells)
    console = rich.console.Console(
        file=io.TextIOWrapper(io.BytesIO(), encoding),  # rich chooses the bar's characters by the encoding.
        width=width,
        height=1,
        color_system="standard" if colour else None,
        force_jupyter=False,
    )
    with console.capture() as drawn:
        console.print(line)
    return drawn.get().rstrip()


class ProgressBar:
    """Follows one job's commits, and estimates the time that is left from its recent pace."""

    def __init__(self) -> None:
        # Where the loop has said that it will end.
        self._plan = events.LoopStarted()
        # When the job had done what share of its work.
        self._history: deque[tuple[float, float]] = deque(maxlen=_UPDATES_KEPT)

    def plan(self, event: events.LoopStarted) -> None:
        self._plan = event

    def _share(self, commit: events.StepCommitted) -> float | None:
        """The share of the work that is done, if that is known. A loop with two limits ends at the nearer."""
        pairs = [(commit.step, self._plan.steps), (commit.samples, self._plan.samples)]
        shares = [min(1.0, done / total) for done, total in pairs if total and done is not None]
        return max(shares, default=None)

    def _seconds_left(self, now: float, share: float) -> float | None:
        """Notes the progress, and extends the recent pace to the end. None until there is a pace."""
        if self._history and share < self._history[-1][1]:  # The job has gone back to a checkpoint.
            self._history.clear()
        self._history.append((now, share))
        then, share_then = self._history[0]
        if share == share_then:
            return None
        return (1 - share) * (now - then) / (share - share_then)

    def line(self, now: float, job: JobState, commit: events.StepCommitted, *, named: bool) -> StatusLine:
        """The line after this commit. If `named`, its text begins with the job's path."""
        share = self._share(commit)
        left = None
        if share is not None:
            left = self._seconds_left(now, share)
        if left is not None and left > _LONGEST_SECONDS:
            share = left = None

        parts = [job.path] if named else []
        if share is not None and self._plan.steps:
            parts.append(f"step {job.step}/{self._plan.steps}")
        else:
            parts.append(f"step {job.step}")
        if job.loss is not None:
            parts.append(f"loss {job.loss:.3f}")
        parts.append(count(len(job.participants), "replica"))
        if left is not None:
            parts.append(f"{duration(left)} left")
        return StatusLine(share, "  ".join(parts))
