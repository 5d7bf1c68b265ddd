"""Where every Python process of a live tree is, found out without disturbing any."""

from typing import Protocol

import trio

from otptorch.runtime import link, wire
from otptorch.tree.node import Shared

_ANSWER_SECONDS = 2.0


class Inspectable(Protocol):
    """What is needed of a `Member` in order to take its stack."""

    path: str

    @property
    def alive(self) -> bool: ...
    @property
    def is_python(self) -> bool: ...
    def tell(self, message: object) -> None: ...
    async def inspect(self, *, stack: bool) -> wire.Inspected: ...


class Stacks:
    """One for each tree. A process is in `members` from when it is ready until it ends."""

    def __init__(self, shared: Shared) -> None:
        self.members: set[Inspectable] = set()
        self._asked: dict[Inspectable, trio.Event] = {}
        self._answers: dict[Inspectable, str] = {}

    def answered(self, member: Inspectable, stack: str) -> None:
        """A process has sent its stack. It is dropped unless `take` is waiting for it."""
        if member in self._asked:
            self._answers[member] = stack
            self._asked[member].set()

    async def take(self) -> dict[str, str]:
        """The stack of each Python process, by its path. Only one task may call this at a time."""
        members = sorted((m for m in self.members if m.is_python), key=lambda m: m.path)
        try:
            async with trio.open_nursery() as nursery:
                for member in members:
                    nursery.start_soon(self._take, member)
            return {member.path: self._answers[member] for member in members if member in self._answers}
        finally:
            self._asked.clear()
            self._answers.clear()

    async def _take(self, member: Inspectable) -> None:
        """Ask the process. If it does not answer, as when its GIL is held, have its agent signal it."""
        # We ask over the link first, because a signal's handler reads other threads' frames as they change.
        answered = trio.Event()
        self._asked[member] = answered
        member.tell(link.AskStack())
        with trio.move_on_after(_ANSWER_SECONDS):
            await answered.wait()
        if answered.is_set() or not member.alive:
            return
        # A stopped process is not asked for a dump, since that would wake it.
        if (await member.inspect(stack=False)).frozen:
            self._answers[member] = "It has been stopped, by SIGSTOP or the like."
        else:
            self._answers[member] = (await member.inspect(stack=True)).stack
