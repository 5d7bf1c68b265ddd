"""A line of the report: what was measured, and whether that meets its target."""

from typing import NamedTuple


class Figure(NamedTuple):
    name: str
    ours: str
    beside: str = ""
    target: str = ""
    verdict: str = ""


def text(value, unit=""):
    if value is None:
        return "none"
    digits = f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
    return f"{digits}{unit}" if unit in ("", "x", "%") else f"{digits} {unit}"


def ratio(a, b):
    return None if a is None or not b else a / b


def figure(name, value, unit="", *, beside=None, at_least=None, at_most=None):
    """`beside` has the same figure for other systems."""
    others = "; ".join(f"{system} {text(other, unit)}" for system, other in (beside or {}).items())
    if at_least is None and at_most is None:
        return Figure(name, text(value, unit), others)
    target = f"≤ {text(at_most, unit)}" if at_least is None else f"≥ {text(at_least, unit)}"
    if value is None:
        return Figure(name, text(value), others, target, "**not measured**")
    is_met = value <= at_most if at_least is None else value >= at_least
    return Figure(name, text(value, unit), others, target, "met" if is_met else "**missed**")


def compared(name, results, *keys, unit="", **target):
    """The figure under `keys` in otptorch's results, beside that of each other system that has results."""
    values = {system: pick(figures, *keys) for system, figures in results.items() if figures}
    return figure(name, values.pop("otptorch", None), unit, beside=values, **target)


def pick(figures, *keys):
    for key in keys:
        figures = (figures or {}).get(key)
    return figures
