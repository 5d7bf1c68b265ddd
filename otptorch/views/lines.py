"""What the terminal views are made of. All their text reaches the terminal through `render`."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TextIO

from otptorch.views.terminal import encodable, plain

Tone = Literal["plain", "heading", "faint", "good", "warning", "error"]

LEVEL_TONES: dict[str, Tone] = {"info": "plain", "warning": "warning", "error": "error"}
_CODES: dict[Tone, int] = {"heading": 1, "faint": 2, "good": 32, "warning": 33, "error": 31}


class Line(NamedTuple):
    text: str = ""
    tone: Tone = "plain"


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def one_line(text: str) -> str:
    """So that a newline in a user's text cannot pass for a line of ours."""
    return plain(text).replace("\n", " ")


def render(line: Line, *, colour: bool) -> str:
    text = one_line(line.text).rstrip()
    return f"\x1b[{_CODES[line.tone]}m{text}\x1b[0m" if colour and line.tone in _CODES else text


def show(lines: Iterable[Line], stream: TextIO, *, at_once: bool = False) -> None:
    colour = wants_colour(stream)
    for line in lines:
        print(encodable(render(line, colour=colour), stream), file=stream, flush=at_once)


def block(text: str, indent: int) -> list[Line]:
    """A user's text of several lines, such as a traceback."""
    return [Line(f"{' ' * indent}│ {line}", "faint") for line in text.splitlines()]


def table(heads: Sequence[str], rows: Sequence[tuple[Sequence[str], Tone]], indent: int = 0) -> list[Line]:
    """Columns that no row fills are left out."""
    cells = [list(heads), *([one_line(cell) for cell in row] for row, _ in rows)]
    filled = [number for number in range(len(heads)) if any(row[number] for row in cells[1:])]
    widths = {number: max(len(row[number]) for row in cells) for number in filled}
    tones: list[Tone] = ["faint", *(tone for _, tone in rows)]
    return [
        Line(" " * indent + "  ".join(row[number].ljust(width) for number, width in widths.items()), tone)
        for row, tone in zip(cells, tones, strict=True)
    ]
