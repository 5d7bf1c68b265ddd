"""Numbers and names, as every view spells them."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby


def count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else ending}"


def duration(seconds: float) -> str:
    if seconds < 9.995:
        return f"{seconds:.2f} s"
    if seconds < 119.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 120:
        return f"{minutes} min {rest} s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes} min" if hours < 48 else f"{hours // 24} d {hours % 24} h"


def size(number: int) -> str:
    power = min(max((number.bit_length() - 1) // 10, 1), 3)
    return f"{number / 1024**power:.1f} {' KMG'[power]}iB"


def clock(moment: float, form: str = "%b %d %H:%M:%S") -> str:
    """In the reader's time zone."""
    return datetime.fromtimestamp(moment).astimezone().strftime(form)


def some(names: Sequence[str], limit: int = 4) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def ranges(numbers: Iterable[int], limit: int = 8) -> str:
    """As in 0-3, 5, 6."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
        run = [str(number) for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts[:limit]) + (", ..." if len(parts) > limit else "")
