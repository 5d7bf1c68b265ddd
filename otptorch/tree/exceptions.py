"""Looking inside exception groups, and keeping an exception without all that it refers to."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

import trio


def leaves(error: BaseException) -> list[BaseException]:
    """The exceptions in a group, however deep, or else the exception itself."""
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in leaves(inner)]
    return [error]


def is_own_exit(error: BaseException) -> bool:
    """Whether `error` ends only the child that raised it. KeyboardInterrupt and its like end the tree."""
    return all(isinstance(leaf, Exception | SystemExit) for leaf in leaves(error))


@contextmanager
def unwrapped() -> Iterator[None]:
    """Take a lone error out of the group that one nursery puts round it."""
    try:
        yield
    except BaseExceptionGroup as group:
        # Dropping a Cancelled loses nothing: its scope stays cancelled, and raises it again.
        errors = [
            inner
            for inner in group.exceptions
            if not all(isinstance(leaf, trio.Cancelled) for leaf in leaves(inner))
        ]
        interrupts = [leaf for leaf in leaves(group) if isinstance(leaf, KeyboardInterrupt)]
        if len(errors) != 1 and not interrupts:
            raise
        error = interrupts[0] if interrupts else errors[0]
        context = error.__context__
        try:
            raise error
        finally:
            error.__context__ = context  # Raising it here has made the group its context.


def release_locals(error: BaseException) -> None:
    """Free the variables of the calls that `error` unwound. The traceback still prints.

    A supervisor remembers its failures, and a crashed worker's model must not stay in memory with them.
    """
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if current is None or id(current) in seen:
            continue
        seen.add(id(current))
        for frame, _ in walk_tb(current.__traceback__):
            # The collector tracks a frame only once its call is over. traceback.clear_frames does not ask,
            # and before Python 3.13 it closes a suspended task that once caught the same exception.
            if gc.is_tracked(frame):
                frame.clear()
        pending += current.__cause__, current.__context__
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
