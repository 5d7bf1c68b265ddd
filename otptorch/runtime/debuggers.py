"""The processes of a run that are in pdb, and who is typing to each. Their side is in `remote_pdb.py`.

A *pause* lasts from a breakpoint until `continue` or the process's end, so it spans any stepping in between.
It has one person at most. While it has none, what pdb writes is kept for whoever comes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

import trio

from otptorch.journal.causes import Party, clip
from otptorch.journal.events import DebuggerEntered, Event
from otptorch.journal.journal import Journal
from otptorch.runtime.remote_pdb import PdbAsks, PdbEntered, PdbLeft, PdbLine, PdbWrote
from otptorch.tree.changes import Changes

PdbNews = PdbEntered | PdbWrote | PdbAsks | PdbLeft

# A breakpoint that was left in a batch job must not hold its hosts for ever. This is torch's own limit.
UNATTENDED_SECONDS = 3600.0
_UNREAD_LIMIT = 1 << 16


class Debuggable(Protocol):
    """What is needed of a `Member` in order to debug it."""

    @property
    def party(self) -> Party: ...
    def tell(self, message: object) -> None: ...
    def emit(self, event: Event) -> None: ...


@dataclass(eq=False)
class Pause:
    """One process's time in pdb."""

    process: Debuggable
    # Shows text to the person who has this pause, if anyone has.
    show: Callable[[str], None] | None = None
    # What pdb has written since it was last given a line. It ends with the prompt.
    unread: str = ""
    # Whether pdb waits for a line.
    is_asking: bool = False
    # Whether the process runs for a moment, after `next`, `step` or the like.
    is_stepping: bool = False

    def answer(self, line: str) -> None:
        """Give pdb the line that it has asked for."""
        self.is_asking = False
        self.unread = ""
        self.process.tell(PdbLine(line))


class Debuggers:
    """The pauses of one run's processes. Get it from `debuggers_of`."""

    def __init__(self) -> None:
        # The oldest comes first.
        self.pauses: dict[Debuggable, Pause] = {}
        # How many people are at a terminal or in `otptorch debug`.
        self.people = 0
        self.changes = Changes()

    def held(self) -> list[Debuggable]:
        """The processes that pdb keeps from running."""
        return [process for process, pause in self.pauses.items() if not pause.is_stepping]

    def hear(self, process: Debuggable, news: PdbNews) -> None:
        """Update a process's pause with what its pdb has said."""
        pause = self.pauses.get(process)
        match news:
            case PdbEntered(where) if pause is None:
                self.pauses[process] = Pause(process)
                process.emit(DebuggerEntered(clip(where)))
            case _ if pause is None:
                pass
            case PdbEntered():
                pause.is_stepping = False
            case PdbWrote(text):
                pause.unread = (pause.unread + text)[-_UNREAD_LIMIT:]
                if pause.show:
                    pause.show(text)
            case PdbAsks():
                pause.is_asking = True
            case PdbLeft(is_stepping=True):
                pause.is_stepping = True
            case PdbLeft():
                del self.pauses[process]
        self.changes.notify()

    def forget(self, process: Debuggable) -> None:
        """The process has ended, or is being stopped."""
        if self.pauses.pop(process, None):
            self.changes.notify()

    async def quit_unattended(self) -> None:
        """Make pdb quit, which raises BdbQuit, in the processes that nobody has come to for a long time."""
        while True:
            await self.changes.until(
                lambda: not self.people and any(each.is_asking for each in self.pauses.values())
            )
            with trio.move_on_after(UNATTENDED_SECONDS) as timer:
                await self.changes.next()
            if timer.cancelled_caught:
                for pause in self.pauses.values():
                    if pause.is_asking:
                        pause.answer("")


_by_run: WeakKeyDictionary[Journal, Debuggers] = WeakKeyDictionary()


def debuggers_of(journal: Journal) -> Debuggers:
    """The `Debuggers` of the run that has this journal.

    It is not a service of the tree, because a person must reach a process that pauses before its tree has
    started.
    """
    if journal not in _by_run:
        _by_run[journal] = Debuggers()
    return _by_run[journal]
