"""The report's chart of one job, drawn by Matplotlib as SVG."""

import io
import math
import warnings
from collections.abc import Sequence
from itertools import pairwise

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from otptorch.journal.jobs import JobState, Span
from otptorch.journal.state import RunState
from otptorch.journal.stories import Story
from otptorch.views.lines import one_line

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
_INK, _FAULT = "#1f3b57", "#d6453d"
_OTHERS = ("#ee8f2e", "#2f9e6e", "#8458c9", "#8d99a6")
_COLUMNS, _ROWS = 1000, 64
_MOST_LOSS = 1e100  # Matplotlib overflows on a range near that of a float.
_MARKS, _LABELS = 300, 40
_METADATA = ("Creator", "Date", "Format", "Type")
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
    """`others` are named jobs whose loss is drawn beside this one's."""
    stories = run.incidents_of(job)[-_MARKS:]
    has_loss = bool(job.curve()) or any(other.curve() for _, other in others)
    heights = [2.3] * has_loss + [0.9, min(0.35 + 0.3 * len(job.lanes), 3.6)]
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # The browser draws the text, with fonts of its own.
        figure = Figure(figsize=(11, sum(heights) + 0.6 * len(heights) + 0.4), layout="constrained")
        *loss, headcount, lanes = figure.subplots(len(heights), 1, height_ratios=heights)
        if loss:
            _loss(loss[0], job, others, stories)
        axis = _TimeAxis(run)
        _headcount(headcount, job, axis)
        _lanes(lanes, job, axis)
        _faults(headcount, [axis.at(story.at) for story in stories], stories, labelled=not loss)
        figure.savefig(svg := io.StringIO(), format="svg", metadata=dict.fromkeys(_METADATA))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


class _TimeAxis:
    def __init__(self, run: RunState) -> None:
        self.start, self.end = run.started, max(run.end, run.started + 0.001)
        units = ((86400, "days"), (3600, "hours"), (60, "minutes"))
        self._unit, self.name = next((each for each in units if run.seconds > 5 * each[0]), (1, "seconds"))

    def at(self, moment: float) -> float:
        return (moment - self.start) / self._unit

    def columns(self, start: float, end: float) -> slice:
        """At least one."""
        first, last = (_COLUMNS * (moment - self.start) / (self.end - self.start) for moment in (start, end))
        left = min(max(round(first), 0), _COLUMNS - 1)
        return slice(left, max(round(last), left + 1))


def _loss(axes: Axes, job: JobState, others: Sequence[tuple[str, JobState]], stories: list[Story]) -> None:
    curves = [
        ("this run", job, _INK),
        *((n, j, _OTHERS[i % len(_OTHERS)]) for i, (n, j) in enumerate(others)),
    ]
    drawn = {}
    for name, each, colour in curves:
        if points := each.curve():
            _, steps, losses = zip(*points, strict=True)
            marker = "." if len(points) < 50 else ""
            top = 3 if each is job else 2
            (drawn[one_line(name)],) = axes.plot(
                steps,
                np.clip(losses, -_MOST_LOSS, _MOST_LOSS),
                color=colour,
                lw=1.4,
                marker=marker,
                zorder=top,
            )
    if others:
        axes.legend(list(drawn.values()), list(drawn), loc="best")
    _faults(axes, [story.step for story in stories], stories, labelled=True)
    axes.set(title="Loss, with each incident's number", xlabel="step")
    axes.grid(axis="y", color="#e8ebee")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _faults(axes: Axes, places: Sequence[float], stories: list[Story], *, labelled: bool) -> None:
    alpha = 0.45 if len(places) <= _LABELS else 0.2
    axes.vlines(
        places, 0, 1, transform=axes.get_xaxis_transform(), colors=_FAULT, lw=0.7, alpha=alpha, zorder=1
    )
    if not labelled or len(places) > _LABELS:
        return
    left, right = axes.get_xlim()
    row, before = 0, -math.inf
    for place, story in sorted(zip(places, stories, strict=True), key=lambda pair: pair[0]):
        row, before = (row + 1) % 5 if place - before < (right - left) / 50 else 0, place
        label = axes.text(place, 0.99 - 0.07 * row, f" {story.number}", transform=axes.get_xaxis_transform())
        label.set(color=_FAULT, fontsize=8, va="top", url=f"#incident-{story.number}", in_layout=False)


def _headcount(axes: Axes, job: JobState, axis: _TimeAxis) -> None:
    least = np.full(_COLUMNS, len(job.lanes))
    changes = [(axis.start, 0), *job.headcount, (axis.end, 0)]
    for (start, number), (end, _) in pairwise(changes):
        if end > start:
            columns = least[axis.columns(start, end)]
            np.minimum(columns, number, out=columns)
    starts = np.flatnonzero(np.diff(least, prepend=-1))
    edges = np.append(starts, _COLUMNS) * axis.at(axis.end) / _COLUMNS
    axes.stairs(least[starts], edges, fill=True, facecolor="#dfe8f1", edgecolor=_INK, lw=1.2)
    axes.set(title="Replicas training", xlim=(0, axis.at(axis.end)), ylim=(0, 1.15 * max(len(job.lanes), 1)))
    axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))


def _lanes(axes: Axes, job: JobState, axis: _TimeAxis) -> None:
    replicas = sorted(job.lanes)
    share = max(math.ceil(len(replicas) / _ROWS), 1)
    grid = np.zeros((max(math.ceil(len(replicas) / share), 1), _COLUMNS), dtype=np.uint8)
    for position, replica in enumerate(replicas):
        lane = job.lanes[replica]
        for span in (*lane.spans, Span(lane.since, axis.end, lane.activity)):
            cells = grid[position // share, axis.columns(span.start, span.end)]
            np.maximum(cells, _CODES[span.activity], out=cells)
    overdue = job.overdue(axis.end)
    for start, end in job.stalls + [(axis.end - overdue, axis.end)] * bool(overdue):
        cells = grid[:, axis.columns(start, end)]
        cells[cells == _CODES["training"]] = _CODES["stalled"]
    palette, extent = ListedColormap(list(COLOURS.values())), (0, axis.at(axis.end), len(grid), 0)
    axes.imshow(
        grid, palette, vmin=0, vmax=len(COLOURS) - 1, aspect="auto", interpolation="none", extent=extent
    )
    axes.hlines(range(len(grid) + 1), *extent[:2], colors="white", lw=min(4, 24 / len(grid)))
    rows = range(0, math.ceil(len(replicas) / share), math.ceil(len(grid) / 16))
    axes.set_yticks([row + 0.5 for row in rows], [f"replica-{replicas[row * share]}" for row in rows])
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    title = "What each replica did" + (f", {share} to a row" if share > 1 else "")
    axes.set(title=title, xlabel=f"{axis.name} since the start")
    used = [name for name, code in _CODES.items() if code and (grid == code).any()]
    if used:
        patches = [Patch(color=COLOURS[name], label=name) for name in used]
        axes.legend(handles=patches, ncols=len(used), loc="lower right", bbox_to_anchor=(1, 0.98), **_LEGEND)
