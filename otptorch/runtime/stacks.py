"""Where every Python process of a live tree is, found out without disturbing any."""

from typing import TYPE_CHECKING

import trio

from otptorch.runtime import link
from otptorch.tree.node import Shared

if TYPE_CHECKING:
    from otptorch.runtime.member import Member

_ANSWER_SECONDS = 2.0


class Stacks:
    def __init__(self, shared: Shared) -> None:
        self.members: set[Member] = set()
        self._asked: dict[Member, trio.Event] = {}
        self._answers: dict[Member, str] = {}

    def answered(self, member: "Member", stack: str) -> None:
        if member in self._asked:
            self._answers[member] = stack
            self._asked[member].set()

    async def take(self) -> dict[str, str]:
        """By path. One caller at a time."""
        members = sorted((m for m in self.members if m.is_python), key=lambda m: m.path)
        try:
            async with trio.open_nursery() as nursery:
                for member in members:
                    nursery.start_soon(self._take, member)
            return {member.path: self._answers[member] for member in members if member in self._answers}
        finally:
            self._asked.clear()
            self._answers.clear()

    async def _take(self, member: "Member") -> None:
        # It is asked first, because a dump by signal reads other threads' frames while they change.
        self._asked[member] = answered = trio.Event()
        member.tell(link.AskStack())
        with trio.move_on_after(_ANSWER_SECONDS):
            await answered.wait()
        if answered.is_set() or not member.alive:
            return
        if (await member.inspect(stack=False)).frozen:  # A dump would wake it.
            self._answers[member] = "It has been stopped, by SIGSTOP or the like."
        else:
            self._answers[member] = (await member.inspect(stack=True)).stack
