"""pdb in a supervised process, which has no terminal: its prompt and its answers go over the link.

`breakpoint()`, `pdb.set_trace()`, `pdb.post_mortem()` and `torch.distributed.breakpoint()` all end in
`Pdb.interaction`, so that is what is wrapped. The controller's side is in `debuggers.py`.
"""

import io
import os
import queue
import sys
import threading
import traceback
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from otptorch.runtime.imports import when_imported
from otptorch.runtime.link import Link

# How long the link's thread waits for pdb to let the process run on.
_LEAVE_SECONDS = 1.0


@dataclass(frozen=True)
class PdbEntered:
    """pdb has stopped the process, at this file and line."""

    where: str


@dataclass(frozen=True)
class PdbWrote:
    """Text for the person at the debugger."""

    text: str


@dataclass(frozen=True)
class PdbAsks:
    """pdb waits for a line. The answer is PdbLine."""


@dataclass(frozen=True)
class PdbLine:
    """What the person typed, with its newline. No text is the end of the input, on which pdb quits."""

    text: str


@dataclass(frozen=True)
class PdbLeft:
    """The process runs on. After `next`, `step` and their like it `is_stepping`, and will soon stop again."""

    is_stepping: bool


@dataclass(frozen=True)
class LeavePdb:
    """The process is about to be stopped, and must run in order to save. It is to pause no more."""


class RemotePdb(io.TextIOBase):
    """The standard input and output of every Pdb in this process, once `install` has been called."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pid = os.getpid()
        # It holds one line at most, since each is the answer to a PdbAsks, and one more for a LeavePdb.
        self._lines: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._is_leaving = False
        # One thread is debugged at a time.
        self._in_use = threading.RLock()

    def install(self) -> None:
        """Listen for the controller's answers, and take over pdb if the user's code ever imports it."""
        self._link.on(PdbLine, lambda line: self._lines.put(line.text))
        self._link.on(LeavePdb, self._leave)
        # pdb imports `code` and `cmd`, which would hide the user's packages of those names. So we wait.
        when_imported("pdb", self._wrap_pdb)

    def _wrap_pdb(self) -> None:
        import pdb

        interact = pdb.Pdb.interaction

        def interact_remotely(debugger: Any, frame: FrameType | None, error: Any) -> None:
            # A fork has no link, and a Pdb that was given streams of its own is to keep them.
            has_own_streams = not debugger.use_rawinput and debugger.stdin is not self
            if os.getpid() != self._pid or has_own_streams:
                interact(debugger, frame, error)
                return
            debugger.stdin = self
            debugger.stdout = self
            debugger.use_rawinput = False
            debugger.nosigint = True  # Or it would take the SIGINT of a later stop for a wish to debug.
            with self._in_use:
                self._enter(_place(frame, error))
                usual_stdin = sys.stdin
                sys.stdin = self
                try:
                    with redirect_stdout(self):
                        interact(debugger, frame, error)
                finally:
                    sys.stdin = usual_stdin
                    # bdb's `continue` sets stoplineno to -1. After a post-mortem there is nothing to step in.
                    runs_on = frame is None or debugger.quitting or debugger.stoplineno == -1
                    self._link.send(PdbLeft(is_stepping=not runs_on))

        pdb.Pdb.interaction = interact_remotely  # type: ignore[method-assign, assignment]

    def _enter(self, where: str) -> None:
        """Tell the controller of the pause, after any output that the process still holds back."""
        with suppress(AttributeError, OSError, ValueError):  # The user's code may have closed or replaced it.
            sys.stdout.flush()
        if not self._is_leaving:
            self._link.send(PdbEntered(where))

    def _leave(self, _: LeavePdb) -> None:
        """Make pdb continue, now and at every later breakpoint."""
        self._is_leaving = True
        self._lines.put("continue\n")
        # The stop signal comes next. If pdb still ran then, it would swallow a KeyboardInterrupt.
        if self._in_use.acquire(timeout=_LEAVE_SECONDS):
            self._in_use.release()

    def write(self, text: str) -> int:
        self._link.send(PdbWrote(text))
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        if self._is_leaving:
            return "continue\n"
        self._link.send(PdbAsks())
        return self._lines.get()  # The controller bounds this wait, and the process ends with the controller.


def _place(frame: FrameType | None, error: BaseException | TracebackType | None) -> str:
    """Where pdb stands: in `frame`, or after an exception at the end of its traceback."""
    places = list(traceback.walk_tb(getattr(error, "__traceback__", error)))  # type: ignore[arg-type]
    if frame:
        places.append((frame, frame.f_lineno))
    if not places:
        return "an unknown place"
    frame, line = places[-1]
    return f"{frame.f_code.co_filename}:{line}"
