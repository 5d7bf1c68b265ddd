"""Timeouts for waiting on other processes, which do not count this process's own pauses against them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import trio

# The time is counted in this many slices. A pause, however long, uses up one of them at most.
_SLICES = 8


@contextmanager
def move_on_after_awake(seconds: float) -> Iterator[trio.CancelScope]:
    """Like `trio.move_on_after`, but little of the time for which this process is paused counts.

    After Ctrl-Z, an ordinary timeout fires before the answer that came long ago has been read.
    """
    scope = trio.CancelScope()
    counting = trio.CancelScope()

    async def count() -> None:
        with counting:
            for _ in range(_SLICES):
                await trio.sleep(seconds / _SLICES)
            scope.cancel()

    if seconds <= 0:
        scope.cancel()
    elif seconds < math.inf:
        trio.lowlevel.spawn_system_task(count)
    try:
        with scope:
            yield scope
    finally:
        counting.cancel()


async def wait_awake(event: trio.Event, seconds: float) -> None:
    """Wait for `event` as if inside `move_on_after_awake(seconds)`.

    This needs no task to count the time. Every start of a child waits here, and such a task would cost it
    more than the child's own.
    """
    for _ in range(_SLICES):
        with trio.move_on_after(seconds / _SLICES):
            await event.wait()
            return
