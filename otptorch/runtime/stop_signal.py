"""Which signal tells a script to stop.

It gets the signal that its launcher got, as under torchrun. But many scripts save on SIGTERM alone, and would
die unsaved of Ctrl-C or a scheduler's SIGUSR1. So a script that handles SIGTERM, and is not prepared for the
launcher's signal, gets SIGTERM in its place.
"""

import ast
import linecache
import os
import re
import signal
from contextlib import suppress
from pathlib import Path

import psutil

from otptorch.native import main_thread
from otptorch.runtime.records import LIBRARIES

# Python's own handler of SIGINT and those of the event loops only raise KeyboardInterrupt.
_INTERRUPTING_MODULES = ("_signal", "asyncio.runners", "trio._core._ki")
# These catch SIGINT whatever their script does, so a handler of theirs does not show that it is prepared.
_INTERPRETERS = re.compile(r"python.*|(ba|da|z)?sh")


def has_signal_in(pid: int, mask: str, signum: int) -> bool:
    """Whether a signal is in one of the kernel's masks for a process, such as "SigCgt" or "SigBlk"."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    bits = int(status.partition(f"\n{mask}:".encode())[2].split()[0], 16)
    return bool(bits >> (signum - 1) & 1)


def _catches(pid: int, signum: int) -> bool:
    return has_signal_in(pid, "SigCgt", signum)


def for_this_process(signum: int) -> int:
    """The signal for the Python code that runs here. Call it from any thread but the main one."""
    if _catches(os.getpid(), signal.SIGTERM) and not _is_prepared_for(signum):
        return signal.SIGTERM
    return signum


def _is_prepared_for(signum: int) -> bool:
    """Whether this process has a handler of its own for the signal, or would catch a KeyboardInterrupt."""
    handler = signal.getsignal(signum)
    module = getattr(getattr(handler, "func", handler), "__module__", None)
    if signum != signal.SIGINT or module not in _INTERRUPTING_MODULES:
        return _catches(os.getpid(), signum)
    return any(_would_catch_interrupt(code.co_filename, line) for code, line, _ in main_thread.stack())


def _would_catch_interrupt(file: str, line: int) -> bool:
    """Whether the user's code is inside a `try` there that has an `except KeyboardInterrupt`.

    A library's does not count: it cleans up after itself, and saves nothing of the user's.
    """
    if file.startswith(LIBRARIES):
        return False
    with suppress(SyntaxError, ValueError, RecursionError):  # The file may have been edited meanwhile.
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.Try) and node.handlers and node.lineno <= line < node.handlers[0].lineno:
                caught = [ast.unparse(handler.type) for handler in node.handlers if handler.type]
                if "KeyboardInterrupt" in " ".join(caught):
                    return True
    return False


def for_program(pid: int, signum: int) -> int:
    """The signal for a program and what it has started, judged by the signals that they catch."""
    is_caught = False
    is_sigterm_caught = False
    for process in _family(pid):
        with suppress(psutil.Error, OSError):  # It has ended meanwhile.
            is_caught |= _catches(process.pid, signum)
            if _catches(process.pid, signal.SIGTERM):
                is_sigterm_caught = True
                if signum == signal.SIGINT and _INTERPRETERS.fullmatch(Path(process.exe()).name):
                    return signal.SIGTERM
    if is_sigterm_caught and not is_caught:
        return signal.SIGTERM
    return signum


def _family(pid: int) -> list[psutil.Process]:
    """A process and its descendants, less mere forks, such as a DataLoader's workers, which catch SIGTERM."""
    family = []
    with suppress(psutil.Error):
        family.append(psutil.Process(pid))
        for child in family[0].children(recursive=True):
            with suppress(psutil.Error):
                if child.cmdline() != psutil.Process(child.ppid()).cmdline():
                    family.append(child)
    return family
