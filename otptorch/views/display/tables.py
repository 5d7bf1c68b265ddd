"""Tables and trees, laid out by rich.

Every cell reaches rich as `Text`, never as a string, so nothing in it is read as markup. The result is
lines like any others, which the terminal, `top` and the report can all show.
"""

import io
from collections.abc import Sequence
from typing import NamedTuple

import rich.console
from rich.segment import Segment
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text
from rich.tree import Tree

from otptorch.views.display.lines import Row, StyledLine, Tone, one_line

# rich needs some width, and takes 80 for a pipe. No line is as long as this.
_UNLIMITED = 1 << 30


class TreeRow(NamedTuple):
    """One node of a tree. Its first cell is its name, and a root's depth is 0."""

    depth: int
    cells: Sequence[str]
    tone: Tone


def table(
    headings: Sequence[str], rows: Sequence[Row], indent: int = 0, width: int | None = None
) -> list[StyledLine]:
    """Aligns the rows under their headings, if any. Columns that no row fills are left out.

    With a `width`, long cells are wrapped so that the table fits. Without one, each row is one line.
    """
    filled = _filled_columns([cells for cells, _ in rows])
    if headings:
        rows = [(headings, "faint"), *rows]
    grid = _grid(len(filled))
    for cells, tone in rows:
        # A row may become several lines. Each of them carries the row's tone in its style.
        grid.add_row(*(Text(_cell(cells[column])) for column in filled), style=Style(meta={"tone": tone}))
    # Columns narrower than a few characters would hold nothing, so a very narrow terminal has to wrap lines.
    room = _UNLIMITED if width is None else max(width - indent, 8 * len(filled))
    return [StyledLine(" " * indent + _text_of(line), _tone_of(line)) for line in _lay_out(grid, room)]


def tree_table(headings: Sequence[str], rows: Sequence[TreeRow]) -> list[StyledLine]:
    """A table whose first column is a tree. The rows are in depth-first order, and each is one line."""
    names = _branches(rows)
    body = [[name, *row.cells[1:]] for name, row in zip(names, rows, strict=True)]
    filled = _filled_columns(body)
    # rich takes a millisecond for a row, and a large job has ten thousand. So each column is one tall cell.
    columns = ["\n".join(_cell(cells[column]) for cells in [headings, *body]) for column in filled]
    grid = _grid(len(filled))
    grid.add_row(*(Text(column, no_wrap=True) for column in columns))
    tones: list[Tone] = ["faint", *(row.tone for row in rows)]
    lines = _lay_out(grid, _UNLIMITED)
    return [StyledLine(_text_of(line), tone) for line, tone in zip(lines, tones, strict=False)]


def _branches(rows: Sequence[TreeRow]) -> list[str]:
    """Each row's name, after the lines that join it to its parent."""
    ancestors = [Tree("", hide_root=True)]
    for row in rows:
        del ancestors[row.depth + 1 :]
        ancestors.append(ancestors[-1].add(Text(_cell(row.cells[0]), no_wrap=True)))
    return [_text_of(line) for line in _lay_out(ancestors[0], _UNLIMITED)]


def _cell(text: str) -> str:
    """rich measures a tab as nothing and then expands it, which would push the cell's end out of sight."""
    return one_line(text).replace("\t", " ")


def _filled_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    return [number for number, cells in enumerate(zip(*rows, strict=True)) if any(cells)]


def _grid(columns: int) -> Table:
    return Table.grid(*(Column(overflow="fold") for _ in range(columns)), padding=(0, 2, 0, 0))


def _lay_out(renderable: rich.console.RenderableType, width: int) -> list[list[Segment]]:
    # This console prints nothing. It gets a file so that the encoding of stdout has no say in the layout.
    console = rich.console.Console(file=io.StringIO(), width=width, height=_UNLIMITED, force_jupyter=False)
    return console.render_lines(renderable, pad=False)


def _text_of(line: Sequence[Segment]) -> str:
    return "".join(segment.text for segment in line).rstrip()


def _tone_of(line: Sequence[Segment]) -> Tone:
    tones: list[Tone] = [segment.style.meta["tone"] for segment in line if segment.style]
    return tones[0] if tones else "plain"
