"""What the terminal views are made of. All their text reaches the terminal through `render`."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TextIO

from otptorch.views.display.terminal import encodable, is_terminal, plain

Tone = Literal["plain", "heading", "faint", "good", "warning", "error"]
# The cells of one row of a table, and the tone of them all.
Row = tuple[Sequence[str], Tone]

LEVEL_TONES: dict[str, Tone] = {"info": "plain", "warning": "warning", "error": "error"}
# Each tone as one of rich's styles.
STYLES: dict[Tone, str] = {
    "plain": "none",
    "heading": "bold",
    "faint": "dim",
    "good": "green",
    "warning": "yellow",
    "error": "red",
}


class StyledLine(NamedTuple):
    """One line of a view. Its text may be a user's, and is made safe only by `render`."""

    text: str = ""
    tone: Tone = "plain"


def wants_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def one_line(text: str) -> str:
    """Plain text without newlines, so that nothing in a user's text can pass for a line of ours."""
    return plain(text).replace("\n", " ")


def render(line: StyledLine, *, colour: bool) -> str:
    """The text to print for a line, in which the only control characters are our own colours."""
    text = one_line(line.text).rstrip()
    if not colour:
        return text
    from rich.style import Style  # Every process imports this module, and few of them have a terminal.

    return Style.parse(STYLES[line.tone]).render(text)


def show(lines: Iterable[StyledLine], stream: TextIO, *, at_once: bool = False) -> None:
    """Prints the lines whole, however wide. With `at_once`, each is flushed, for a reader of a live run."""
    colour = wants_colour(stream)
    for line in lines:
        print(encodable(render(line, colour=colour), stream), file=stream, flush=at_once)


def block(text: str, indent: int) -> list[StyledLine]:
    """A user's text of several lines, such as a traceback."""
    return [StyledLine(f"{' ' * indent}│ {line}", "faint") for line in text.splitlines()]
