"""Waiting under Trio for a condition, which is checked again each time that someone reports a change."""

from collections.abc import Callable

import trio


class Changes:
    """Like `trio.Condition`, but it has no lock, so code that is not async can `notify`."""

    def __init__(self) -> None:
        self._waiters = trio.lowlevel.ParkingLot()

    def notify(self) -> None:
        """Wake all who wait, so that each looks at its condition again."""
        self._waiters.unpark_all()

    async def next(self) -> None:
        """Wait for the next `notify`."""
        await self._waiters.park()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` holds. If it does already, this is no checkpoint."""
        while not condition():
            await self.next()
