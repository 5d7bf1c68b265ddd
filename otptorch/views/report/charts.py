"""The report's chart of one job, drawn by Matplotlib as SVG.

It has up to three panels: the loss by step, how many replicas train, and a timeline of each replica.
The last two are drawn on a fixed grid of columns, so that the file's size is bounded however long the run.
"""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, pairwise

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from otptorch.journal.incidents import IncidentState
from otptorch.journal.jobs import JobState
from otptorch.journal.replicas import Span
from otptorch.journal.state import RunState
from otptorch.views.display.lines import one_line
from otptorch.views.formatting import cut

# Where several share a pixel, the later of these is drawn, so that no short failure vanishes.
COLOURS = {
    "stopped": "#ffffff",
    "training": "#9bd0b3",
    "starting": "#d5d9de",
    "stalled": "#8d99a6",
    "queued": "#a78bda",
    "joining": "#f7dc8a",
    "discarded": "#d6453d",
    "restarting": "#ee8f2e",
    "healing": "#1f66d0",
}
_CODES = {name: number for number, name in enumerate(COLOURS)}
_MAIN_COLOUR = "#1f3b57"
_INCIDENT_COLOUR = "#d6453d"
_OTHER_COLOURS = ("#ee8f2e", "#2f9e6e", "#8458c9", "#8d99a6")
# The size of the timelines' grid. With more replicas than rows, several share a row.
_COLUMNS = 1000
_MOST_ROWS = 64
# So many of the logged numbers get a panel.
_MOST_LOGGED = 12
_MOST_LOSS = 1e100  # Matplotlib overflows on a range near that of a float.
# Each incident is marked by a line. Their numbers are shown only while there are few.
_MOST_MARKS = 300
_MOST_LABELS = 40
# Matplotlib leaves each of these out of the file if it is set to None.
_METADATA = ("Creator", "Date", "Format", "Type")
# Matplotlib always draws an SVG at this resolution, so text must be measured at it too.
_SVG_DPI = 72
_LEGEND = {"fontsize": 9, "handlelength": 1, "columnspacing": 1.2, "borderaxespad": 0}
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # A name with dollar signs is not a formula.
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8d99a6",
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "legend.frameon": False,
}


def chart(run: RunState, job: JobState, others: Sequence[tuple[str, JobState]]) -> str:
    """The chart as an <svg> element. `others` are named jobs whose loss is drawn beside this one's."""
    incidents = run.incidents_of(job)[-_MOST_MARKS:]
    has_loss = bool(job.curve()) or any(other.curve() for _, other in others)
    # In inches: the headcount, and the timelines, which grow with the replicas up to a limit.
    heights = [0.9, min(0.35 + 0.3 * len(job.replicas), 3.6)]
    if has_loss:
        heights.insert(0, 2.3)
    with _our_style():
        figure = Figure(figsize=(11, sum(heights) + 0.6 * len(heights) + 0.4), dpi=_SVG_DPI)
        panels = figure.subplots(len(heights), 1, height_ratios=heights)
        headcount, timelines = panels[-2:]
        if has_loss:
            _draw_loss(panels[0], job, others, incidents)
        axis = _TimeAxis(run)
        _draw_headcount(headcount, job, axis)
        _draw_timelines(timelines, job, axis)
        positions = [axis.position(incident.at) for incident in incidents]
        _mark_incidents(headcount, positions, incidents, labelled=not has_loss)
        return _svg(figure)


def logged_chart(job: JobState) -> str:
    """The first few of the numbers that the job has logged, by step, as an <svg> element."""
    shown = list(job.numbers.items())[:_MOST_LOGGED]
    columns = min(len(shown), 3)
    rows = math.ceil(len(shown) / columns)
    with _our_style():
        figure = Figure(figsize=(11, 2.1 * rows), dpi=_SVG_DPI)
        for number, (name, series) in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, number)
            points = series.curve.points()
            values = np.clip([point.loss for point in points], -_MOST_LOSS, _MOST_LOSS)
            marker = "." if len(points) < 50 else ""
            axes.plot([point.step for point in points], values, color=_MAIN_COLOUR, lw=1.2, marker=marker)
            axes.set(title=cut(one_line(name), 36), xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        return _svg(figure)


@contextmanager
def _our_style() -> Iterator[None]:
    """Applies our settings for a while, and leaves those of a program that has called us as they were."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with fonts of its own.
        yield


def _svg(figure: Figure) -> str:
    # `savefig` draws a figure that has a layout engine twice. So we lay it out first, and give it none.
    FigureCanvasSVG(figure)
    ConstrainedLayoutEngine().execute(figure)
    file = io.StringIO()
    figure.savefig(file, format="svg", metadata=dict.fromkeys(_METADATA))
    # The XML declaration that comes first does not belong inside an HTML page.
    svg = file.getvalue()
    return svg[svg.index("<svg") :]


def _unit_for(seconds: float) -> tuple[int, str]:
    """The largest unit of which that is more than 5: its length in seconds, and its name."""
    for length, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if seconds > 5 * length:
            return length, name
    return 1, "seconds"


class _TimeAxis:
    """Turns moments of a run into positions on an axis, and into columns of the grid."""

    def __init__(self, run: RunState) -> None:
        self.start = run.started
        self.end = max(run.end, run.started + 0.001)
        self._unit, self.unit_name = _unit_for(run.seconds)
        self.length = self.position(self.end)

    def position(self, moment: float) -> float:
        return (moment - self.start) / self._unit

    def columns(self, start: float, end: float) -> slice:
        """The columns between two moments. There is always at least one, so that nothing brief vanishes."""
        left = min(max(self._column(start), 0), _COLUMNS - 1)
        return slice(left, max(self._column(end), left + 1))

    def _column(self, moment: float) -> int:
        return round(_COLUMNS * (moment - self.start) / (self.end - self.start))


def _draw_loss(
    axes: Axes, job: JobState, others: Sequence[tuple[str, JobState]], incidents: list[IncidentState]
) -> None:
    """The curves by step. Runs differ in their timing, and only by step can they be compared."""
    curves = [("this run", job, _MAIN_COLOUR)]
    for (name, other), colour in zip(others, cycle(_OTHER_COLOURS)):
        curves.append((name, other, colour))
    drawn = {}
    for name, each, colour in curves:
        points = each.curve()
        if not points:
            continue
        _, steps, losses = zip(*points, strict=True)
        [line] = axes.plot(steps, np.clip(losses, -_MOST_LOSS, _MOST_LOSS), color=colour, lw=1.4)
        if len(points) < 50:
            line.set_marker(".")
        if each is job:
            line.set_zorder(3)  # Lines are at 2 by default, so this one is drawn over the others.
        drawn[one_line(name)] = line
    if others:
        axes.legend(list(drawn.values()), list(drawn), loc="best")
    _mark_incidents(axes, [incident.step for incident in incidents], incidents, labelled=True)
    axes.set(title="Loss, with each incident's number", xlabel="step")
    axes.grid(axis="y", color="#e8ebee")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _mark_incidents(
    axes: Axes, positions: Sequence[float], incidents: list[IncidentState], *, labelled: bool
) -> None:
    """A vertical line at each position. If `labelled`, each has a number that links to its details."""
    is_crowded = len(positions) > _MOST_LABELS
    alpha = 0.45
    if is_crowded:
        alpha = 0.2
    # In this transform, x is in the data's units and y goes from 0 to 1.
    transform = axes.get_xaxis_transform()
    axes.vlines(positions, 0, 1, transform=transform, colors=_INCIDENT_COLOUR, lw=0.7, alpha=alpha, zorder=1)
    if not labelled or is_crowded:
        return

    left, right = axes.get_xlim()
    row = 0
    previous = -math.inf
    for position, incident in sorted(zip(positions, incidents, strict=True), key=lambda pair: pair[0]):
        # A label that would overlap the one before it goes a row lower. Any other goes at the top.
        row = (row + 1) % 5
        if position - previous >= (right - left) / 50:
            row = 0
        previous = position
        label = axes.text(position, 0.99 - 0.07 * row, f" {incident.number}", transform=transform)
        label.set(color=_INCIDENT_COLOUR, fontsize=8, va="top", in_layout=False)
        label.set_url(f"#incident-{incident.number}")


def _draw_headcount(axes: Axes, job: JobState, axis: _TimeAxis) -> None:
    """Each column shows the fewest replicas that trained at any moment in it."""
    fewest = np.full(_COLUMNS, len(job.replicas))
    changes = [(axis.start, 0), *job.headcount, (axis.end, 0)]
    for (start, number), (end, _) in pairwise(changes):
        if end > start:
            columns = fewest[axis.columns(start, end)]
            np.minimum(columns, number, out=columns)
    # Neighbouring columns with the same number become one stair.
    starts = np.flatnonzero(np.diff(fewest, prepend=-1))
    edges = np.append(starts, _COLUMNS) * axis.length / _COLUMNS
    axes.stairs(fewest[starts], edges, fill=True, facecolor="#dfe8f1", edgecolor=_MAIN_COLOUR, lw=1.2)
    axes.set(title="Replicas training", xlim=(0, axis.length), ylim=(0, 1.15 * max(len(job.replicas), 1)))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _activity_grid(job: JobState, axis: _TimeAxis, replicas_per_row: int) -> NDArray[np.uint8]:
    """The code of the activity to show in each row and column."""
    rows = max(math.ceil(len(job.replicas) / replicas_per_row), 1)
    grid = np.zeros((rows, _COLUMNS), dtype=np.uint8)
    for index, replica in enumerate(sorted(job.replicas)):
        timeline = job.replicas[replica]
        for span in (*timeline.spans, Span(timeline.since, axis.end, timeline.activity)):
            cells = grid[index // replicas_per_row, axis.columns(span.start, span.end)]
            np.maximum(cells, _CODES[span.activity], out=cells)

    # Stalls belong to the whole job, so they are painted over the training of every row.
    stalls = list(job.stalls)
    overdue = job.overdue(axis.end)
    if overdue:
        stalls.append((axis.end - overdue, axis.end))
    for start, end in stalls:
        cells = grid[:, axis.columns(start, end)]
        cells[cells == _CODES["training"]] = _CODES["stalled"]
    return grid


def _draw_timelines(axes: Axes, job: JobState, axis: _TimeAxis) -> None:
    """Draws the grid as one image, since a shape for each span would make a long run's file huge."""
    replicas = sorted(job.replicas)
    replicas_per_row = max(math.ceil(len(replicas) / _MOST_ROWS), 1)
    grid = _activity_grid(job, axis, replicas_per_row)
    palette = ListedColormap(list(COLOURS.values()))
    extent = (0, axis.length, len(grid), 0)
    axes.imshow(
        grid, palette, vmin=0, vmax=len(COLOURS) - 1, aspect="auto", interpolation="none", extent=extent
    )
    axes.hlines(range(len(grid) + 1), 0, axis.length, colors="white", lw=min(4, 24 / len(grid)))

    # At most 16 rows have a label, which names the first replica in that row.
    rows = range(0, math.ceil(len(replicas) / replicas_per_row), math.ceil(len(grid) / 16))
    labels = [f"replica-{replicas[row * replicas_per_row]}" for row in rows]
    axes.set_yticks([row + 0.5 for row in rows], labels)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    title = "What each replica did"
    if replicas_per_row > 1:
        title += f", {replicas_per_row} to a row"
    axes.set(title=title, xlabel=f"{axis.unit_name} since the start")
    used = [name for name, code in _CODES.items() if name != "stopped" and (grid == code).any()]
    if used:
        patches = [Patch(color=COLOURS[name], label=name) for name in used]
        axes.legend(handles=patches, ncols=len(used), loc="lower right", bbox_to_anchor=(1, 0.98), **_LEGEND)
