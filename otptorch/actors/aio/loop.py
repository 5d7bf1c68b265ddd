"""An asyncio event loop that shares its thread with Trio. Trio does all the waiting.

Trio's guest mode would have it the other way round, but then every message crosses a thread, even in an actor
that never uses asyncio.
"""

import asyncio
import math
import selectors
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import sniffio
import trio

# How long asyncio's tasks may run before Trio's get their turn.
_TURN_SECONDS = 0.001


@contextmanager
def sniffed_as(library: str) -> Iterator[None]:
    """Tells packages that support both libraries, such as anyio and httpx, which of them to use."""
    previous = sniffio.thread_local.name
    sniffio.thread_local.name = library
    try:
        yield
    finally:
        sniffio.thread_local.name = previous


class _PollingSelector(selectors.EpollSelector):
    """A selector that never waits. It tells `polled` how long the loop wanted to wait."""

    def __init__(self, polled: Callable[[float], None]) -> None:
        super().__init__()
        self._polled = polled

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        events = super().select(0)
        if events:
            timeout = 0
        self._polled(math.inf if timeout is None else timeout)
        return events


class GuestLoop(asyncio.SelectorEventLoop):
    """An asyncio loop whose tasks and callbacks run for as long as a Trio task is in `keep_turning`."""

    def __init__(self) -> None:
        self._polling = _PollingSelector(self._polled)
        self._idle_seconds = 0.0
        self._turn_ends = 0.0
        # The scope of the wait in `keep_turning`, while there is one.
        self._idling: trio.CancelScope | None = None
        super().__init__(self._polling)

    @contextmanager
    def as_running(self) -> Iterator[None]:
        """Makes this the running loop for code that is not one of its callbacks."""
        asyncio.events._set_running_loop(self)
        try:
            yield
        finally:
            asyncio.events._set_running_loop(None)

    def is_running(self) -> bool:
        return asyncio.events._get_running_loop() is self or super().is_running()

    def turn(self) -> None:
        """Runs the loop until it would wait, or has had its share of time."""
        self._turn_ends = self.time() + _TURN_SECONDS
        with sniffed_as("asyncio"):
            self.run_forever()

    async def keep_turning(self) -> NoReturn:
        """Run the loop whenever it has work, and wait under Trio for its sockets and timers in between."""
        while True:
            self.turn()
            if not self._idle_seconds:
                await trio.lowlevel.checkpoint()
                continue
            # Other threads wake the loop through a socket, which is in the selector too.
            with trio.move_on_after(self._idle_seconds) as self._idling:
                await trio.lowlevel.wait_readable(self._polling.fileno())
            self._idling = None

    def _polled(self, idle_seconds: float) -> None:
        """End this turn if the loop has nothing to do now, or has had its share of time."""
        self._idle_seconds = idle_seconds
        if idle_seconds or self.time() > self._turn_ends:
            self.stop()

    def _wake(self) -> None:
        """End the wait in `keep_turning`: code outside the loop has given it work since its last poll."""
        self._idle_seconds = 0.0
        if self._idling:
            self._idling.cancel()

    def call_soon(self, *args: Any, **kwargs: Any) -> asyncio.Handle:  # type: ignore[override]
        self._wake()
        return super().call_soon(*args, **kwargs)

    def call_at(self, *args: Any, **kwargs: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._wake()
        return super().call_at(*args, **kwargs)
