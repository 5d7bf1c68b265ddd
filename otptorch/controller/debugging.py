"""Joining a person to a process that is in pdb: at the controller's terminal, or through `otptorch debug`."""

import os
import shlex
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import trio

from otptorch.journal.causes import Party
from otptorch.runtime.debuggers import Debuggers, Pause
from otptorch.views.display.terminal import Terminal, plain

_LINE_LIMIT = 1 << 16
# How many of pdb's writes may wait for a client that does not read. Further ones are dropped.
_BACKLOG_TEXTS = 10_000


class Keyboard:
    """The lines that come from a descriptor. It may be a terminal, a pipe, a file or a socket."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._typed = b""
        self._has_ended = False

    async def read_line(self) -> str:
        """The next line, or nothing at the end of the input. A cancelled call loses nothing."""
        while b"\n" not in self._typed and len(self._typed) < _LINE_LIMIT and not self._has_ended:
            await self._read()
        if not self._typed:
            self._has_ended = False  # A terminal can be read again after Ctrl-D.
            return ""
        line, _, self._typed = self._typed.partition(b"\n")
        return line.decode("utf-8-sig", errors="replace").removesuffix("\r") + "\n"

    async def wait_for_end(self) -> None:
        """Return if the input ends with no line left to read."""
        if not self._typed and not self._has_ended:
            await self._read()
        if self._typed:
            await trio.sleep_forever()

    async def _read(self) -> None:
        data = b""
        with suppress(OSError):
            with suppress(PermissionError):  # epoll refuses a file and /dev/null, which never block.
                await trio.lowlevel.wait_readable(self._fd)
            data = os.read(self._fd, _LINE_LIMIT)
        self._typed += data
        self._has_ended = not data


async def _first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    """Run all these at once, and cancel the others when one returns."""

    async def run(wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for wait in waits:
            nursery.start_soon(run, wait)


@contextmanager
def _present(debuggers: Debuggers, *, is_person: bool) -> Iterator[None]:
    """Count a person as present during the block, so that no pause is quit for being unattended."""
    debuggers.people += is_person
    debuggers.changes.notify()
    try:
        yield
    finally:
        debuggers.people -= is_person
        debuggers.changes.notify()


async def _converse(
    debuggers: Debuggers, pause: Pause, keyboard: Keyboard, show: Callable[[str], None]
) -> bool:
    """Give a pause to the person at `keyboard`, until it is over or another person takes it.

    Returns False if the keyboard's input has ended first.
    """
    has_input = True

    def is_lost() -> bool:
        return debuggers.pauses.get(pause.process) is not pause or pause.show is not show

    async def carry_lines() -> None:
        nonlocal has_input
        while has_input:
            await debuggers.changes.until(lambda: pause.is_asking)
            line = await keyboard.read_line()
            has_input = bool(line)
            if has_input and not is_lost():
                pause.answer(line)

    if pause.show:
        pause.show("\n`otptorch debug` has taken over.\n")
    pause.show = show
    debuggers.changes.notify()
    show(f"debugging {pause.process.party}\n{pause.unread}")
    try:
        await _first_of(carry_lines, partial(debuggers.changes.until, is_lost))
    finally:
        if pause.show is show:
            pause.show = None
            debuggers.changes.notify()
    return has_input


def _may_read_input() -> bool:
    """Whether standard input can be read.

    It cannot if it was closed, nor after `otptorch launch ... &`, where a read would suspend this process.
    """
    if sys.__stdin__ is None:
        return False
    with suppress(OSError):
        return os.tcgetpgrp(0) == os.getpgrp()
    return True


async def serve_terminal(debuggers: Debuggers, terminal: Terminal, run_dir: Path) -> None:
    """Give the controller's standard input to each paused process in turn. It is read only when pdb asks."""
    keyboard = Keyboard(0)
    # The pauses at which our input has ended or could not be read. They are left to `otptorch debug`.
    passed_over: set[Pause] = set()

    def show(text: str) -> None:
        terminal.write(plain(text), 1, urgent=True)

    def unattended() -> list[Pause]:
        return [pause for pause in debuggers.pauses.values() if not pause.show and pause not in passed_over]

    while True:
        await debuggers.changes.until(unattended)
        passed_over &= set(debuggers.pauses.values())
        pause = unattended()[0]
        may_read = _may_read_input()
        is_person = may_read and os.isatty(0)
        if not is_person:
            words = ["otptorch", "debug", str(run_dir), "--path", pause.process.party.path]
            terminal.write(plain(f"To attach, run: {shlex.join(words)}\n"), 2, urgent=True)
        with _present(debuggers, is_person=is_person):
            if may_read and await _converse(debuggers, pause, keyboard, show):
                continue
        passed_over.add(pause)
        show("\n")
        if is_person:  # It was Ctrl-D, which quits pdb.
            pause.answer("")


async def serve_client(
    debuggers: Debuggers, sock: trio.socket.SocketType, is_wanted: Callable[[Party], bool]
) -> None:
    """Serve one `otptorch debug` until its input ends. It gets each wanted pause in turn."""
    keyboard = Keyboard(sock.fileno())
    to_client, texts = trio.open_memory_channel[str](_BACKLOG_TEXTS)

    def show(text: str) -> None:
        with suppress(trio.WouldBlock):
            to_client.send_nowait(text)

    def wanted() -> list[Pause]:
        return [pause for pause in debuggers.pauses.values() if is_wanted(pause.process.party)]

    async def send_texts() -> None:
        with suppress(trio.BrokenResourceError):
            async for text in texts:
                await stream.send_all(plain(text).encode(errors="replace"))

    async def take_pauses() -> None:
        with to_client:
            if not wanted():
                show("No such process is in the debugger yet. Waiting for one to reach a breakpoint().\n")
            while True:
                await _first_of(partial(debuggers.changes.until, wanted), keyboard.wait_for_end)
                if not wanted():
                    break
                # We prefer one that nobody has, so that two people can each debug a rank.
                pause = min(wanted(), key=lambda pause: pause.show is not None)
                has_input = await _converse(debuggers, pause, keyboard, show)
                if not has_input or debuggers.pauses.get(pause.process) is pause:  # Or another has taken it.
                    break
        await trio.sleep_forever()  # `send_texts` ends the client, once it has sent what is left.

    with sock, _present(debuggers, is_person=True):
        stream = trio.SocketStream(sock)
        await _first_of(send_texts, take_pauses)
