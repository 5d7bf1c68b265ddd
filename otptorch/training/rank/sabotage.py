"""The faults that a rank does to itself when told. Each is the real thing, on the main thread."""

import itertools
import os
import resource
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import psutil

from otptorch.net.sockets import cut
from otptorch.runtime.link import Link
from otptorch.training.protocol.messages import Inject
from otptorch.training.rank.vitals import vitals

_SIGNAL = signal.SIGRTMIN + 8
_SLOW_SECONDS, _SLOW_PAUSE = 5.0, 0.2
# An exception in these modules would only make a sync fail, and be tried again.
_RETRYING_CODE = ("torchft.", "otptorch.training.loop.averaging.syncing")


class InjectedFault(BaseException):
    """Not an Exception, so that no library on the way up swallows it."""


def _raise() -> None:
    raise InjectedFault("this exception was injected on purpose")


def _exhaust_memory() -> None:
    """Within a limit of our own, so that the host's other processes are safe."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (128 << 20), limits[1]))
    try:
        bytearray(1 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def _cut_connections() -> None:
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
            if connection.raddr:
                cut(sock)


# The group between replicas replaces "abort" with one that aborts its own next collective, and no other.
ACTIONS: dict[str, Callable[[], object]] = {
    "exception": _raise,
    "exit": lambda: os._exit(3),
    "oom": _exhaust_memory,
    "abort": _cut_connections,
    "hang": lambda: threading.Event().wait(),
    "hang-gil": lambda: sum(itertools.repeat(0)),
    "slow": lambda: time.sleep(_SLOW_PAUSE),
}


def listen(link: Link) -> None:
    due: list[str] = []

    def strike(signum: int, frame: FrameType | None) -> None:
        # A hang inside a wait or a slow section would be excused.
        modules = (entry.f_globals.get("__name__", "") for entry, _ in traceback.walk_stack(frame))
        if vitals.is_excused(frame) or any(name.startswith(_RETRYING_CODE) for name in modules):
            return
        try:
            kind = due.pop()
        except IndexError:  # Another signal has taken it, perhaps by interrupting this very handler.
            return
        ACTIONS[kind]()

    def deliver(kind: str) -> None:
        until = time.monotonic() + (_SLOW_SECONDS if kind == "slow" else 0)
        while True:
            due.append(kind)
            while due:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                time.sleep(0.002)
            if time.monotonic() >= until:
                return
            time.sleep(_SLOW_PAUSE * 1.25)

    signal.signal(_SIGNAL, strike)
    link.on(Inject, lambda order: threading.Thread(target=deliver, args=[order.kind], daemon=True).start())
