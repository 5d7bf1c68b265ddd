"""Where one replica's standby waits, between the child that runs it and the attempt that takes it over."""

import trio

from otptorch.runtime.group import Group
from otptorch.tree import policy
from otptorch.tree.budget import Budget

# The standby's name among its replica's children.
STANDBY = "standby"


class StandbySlot:
    """Holds a replica's standby, if it has one, and says when the next is due.

    The standby's child calls `next_attempt`, `fill` and `empty`. The ranks that train call `trains` and
    `take`.
    """

    def __init__(self) -> None:
        self._group: Group | None = None
        self._is_empty = trio.Event()
        self._attempt = 0
        self._is_due = trio.Event()
        # A standby may fail every time, as when it has no room beside the ranks that train. After so many
        # failures in a row, the replica does without one.
        self._failures = Budget(allowed=2)

    def fill(self, group: Group) -> None:
        self._group = group
        self._is_empty = trio.Event()

    def empty(self) -> None:
        self._group = None
        self._is_empty.set()

    def trains(self, attempt: int) -> None:
        """That attempt has committed a step. A standby begins only now, so as not to slow a recovery."""
        self._attempt = attempt
        self._is_due.set()

    async def next_attempt(self) -> int:
        """Wait until a standby is due, and return the number of the attempt that it is to become."""
        while not self._is_due.is_set():
            await self._is_due.wait()
        return self._attempt + 1

    async def take(self, *, is_wanted: bool) -> Group | None:
        """The standby, for the attempt that begins now. One that will not do is stopped."""
        if self._is_due.is_set():
            self._is_due = trio.Event()
        group = self._group
        if group is None:
            return None
        if is_wanted and group.is_running:
            self._failures.refill()
            return group
        group.finish()
        await self._is_empty.wait()
        return None

    def decide(self) -> policy.Decision:
        """What the replica's supervisor does about a failed standby. That spends none of the replica's
        restarts.
        """
        return "restart_free" if self._failures.spend() else "stop"
