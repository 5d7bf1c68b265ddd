"""What the terminal views are made of. All their text reaches the terminal through `render`."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TextIO

from otptorch.views.terminal import encodable, plain

Tone = Literal["plain", "heading", "faint", "good", "warning", "error"]
# The cells of one row of a table, and the tone of them all.
Row = tuple[Sequence[str], Tone]

LEVEL_TONES: dict[str, Tone] = {"info": "plain", "warning": "warning", "error": "error"}
_CODES: dict[Tone, int] = {"heading": 1, "faint": 2, "good": 32, "warning": 33, "error": 31}


class StyledLine(NamedTuple):
    """One line of a view. Its text may be a user's, and is made safe only by `render`."""

    text: str = ""
    tone: Tone = "plain"


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def one_line(text: str) -> str:
    """Plain text without newlines, so that nothing in a user's text can pass for a line of ours."""
    return plain(text).replace("\n", " ")


def render(line: StyledLine, *, colour: bool) -> str:
    """The text to print for a line, in which the only control characters are our own colours."""
    text = one_line(line.text).rstrip()
    if colour and line.tone in _CODES:
        return f"\x1b[{_CODES[line.tone]}m{text}\x1b[0m"
    return text


def show(lines: Iterable[StyledLine], stream: TextIO, *, at_once: bool = False) -> None:
    """Prints the lines. With `at_once`, each is flushed, for a reader who is following a live run."""
    colour = wants_colour(stream)
    for line in lines:
        print(encodable(render(line, colour=colour), stream), file=stream, flush=at_once)


def block(text: str, indent: int) -> list[StyledLine]:
    """A user's text of several lines, such as a traceback."""
    return [StyledLine(f"{' ' * indent}│ {line}", "faint") for line in text.splitlines()]


def table(headings: Sequence[str], rows: Sequence[Row], indent: int = 0) -> list[StyledLine]:
    """Aligns the rows under their headings. Columns that no row fills are left out."""
    body: list[Row] = [([one_line(cell) for cell in cells], tone) for cells, tone in rows]
    widths = {}
    for column, heading in enumerate(headings):
        widest = max((len(cells[column]) for cells, _ in body), default=0)
        if widest:
            widths[column] = max(widest, len(heading))

    head: Row = (headings, "faint")
    lines = []
    for cells, tone in [head, *body]:
        text = "  ".join(cells[column].ljust(width) for column, width in widths.items())
        lines.append(StyledLine(" " * indent + text, tone))
    return lines
