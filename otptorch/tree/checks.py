"""Checks that specs share, so that a wrong spec is refused when it is made.

Each raises a SpecError that names the spec (`owner`) and its `field`, and says which values would work.
"""

import difflib
from collections.abc import Collection
from typing import cast

from otptorch.tree.exits import SpecError


def check_choice(owner: str, field: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`, and suggest the nearest."""
    if not isinstance(value, str) or value not in choices:
        close = difflib.get_close_matches(str(value), choices, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise SpecError(
            f"{owner}: unknown {field} {value!r}. Use one of {', '.join(map(repr, choices))}.{hint}"
        )


def check_count(owner: str, field: str, value: object, *, least: int) -> None:
    """Refuse anything but a whole number of at least `least`. True and False do not count as numbers."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SpecError(f"{owner}: {field} is {value!r}. Use a whole number, {least} or more.")


def check_seconds(owner: str, field: str, value: object, *, zero: bool = False) -> None:
    """Refuse anything but a time above 0. Infinity passes, and so does 0 if `zero` is true."""
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and (cast(float, value) > 0 or (zero and value == 0)):
        return
    bound = "0 or more" if zero else "more than 0"
    raise SpecError(f"{owner}: {field} is {value!r}. Use a number of seconds, {bound}.")
