"""Numbers and names, as every view spells them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby


def plural(number: int, noun: str, ending: str = "s") -> str:
    """The noun alone, in the form that suits `number`."""
    if number == 1:
        return noun
    return noun + ending


def count(number: int, noun: str, ending: str = "s") -> str:
    """As in "1 step" or "3 steps"."""
    return f"{number} {plural(number, noun, ending)}"


def duration(seconds: float) -> str:
    """As in "0.25 s", "42.0 s", "3 min 5 s" or "2 d 4 h". The first two limits allow for rounding up."""
    if seconds < 9.995:
        return f"{seconds:.2f} s"
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 120:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    if hours < 48:
        return f"{hours} h {minutes} min"
    return f"{hours // 24} d {hours % 24} h"


def size(number: int) -> str:
    """A number of bytes in KiB, MiB or GiB."""
    if abs(number) >= 1 << 30:
        return f"{number / (1 << 30):.1f} GiB"
    if abs(number) >= 1 << 20:
        return f"{number / (1 << 20):.1f} MiB"
    return f"{number / (1 << 10):.1f} KiB"


def clock(moment: float, form: str = "%b %d %H:%M:%S") -> str:
    """A moment, in the reader's time zone."""
    return datetime.fromtimestamp(moment).astimezone().strftime(form)


def some(names: Sequence[str], limit: int = 4) -> str:
    """As in "a, b, c, d and 3 more"."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit} more"
    return text


def cut(text: str, limit: int) -> str:
    """At most `limit` characters, which end in dots if there were more."""
    if len(text) <= limit:
        return text
    return f"{text[: limit - 3]}..."


def ranges(numbers: Iterable[int], limit: int = 8) -> str:
    """As in "0-3, 5, 6"."""
    parts = []
    # Consecutive numbers all differ from their places in the list by the same amount.
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        consecutive = [str(number) for _, number in pairs]
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]}-{consecutive[-1]}")
        else:
            parts += consecutive
    if len(parts) > limit:
        parts[limit:] = ["..."]
    return ", ".join(parts)
