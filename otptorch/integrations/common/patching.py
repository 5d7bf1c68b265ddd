"""Standing in for one object's method, where a framework has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Gives the object that attribute for a while. Then it has what it had: its own, or its class's."""
    attributes = vars(owner)
    before = {}
    if name in attributes:
        before[name] = attributes[name]
    attributes[name] = value
    try:
        yield
    finally:
        attributes.pop(name, None)
        attributes.update(before)
