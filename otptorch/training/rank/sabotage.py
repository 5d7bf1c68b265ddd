"""The faults that a rank does to itself when told. Each is the real thing, on the main thread."""

import itertools
import math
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

# A real-time signal, which neither a scheduler nor the user's code is likely to use.
_SIGNAL = signal.SIGRTMIN + 8
# The faults that repeat: for how many seconds, and how long from the end of one strike to the next.
_REPEATS = {"slow": (5.0, 0.05), "throttle": (math.inf, 0.002)}
# The most seconds that one strike of "throttle" sleeps.
_LONGEST_REST = 10.0
# An exception in these modules would only make a sync or a snapshot fail, and be tried again.
_RETRYING_CODE = (
    "torchft.",
    "otptorch.training.loop.averaging.syncing",
    "otptorch.training.state.snapshots.",
)


class InjectedFault(BaseException):
    """Not an Exception, so that no library on the way up swallows it."""


def _raise() -> None:
    raise InjectedFault("this exception was injected on purpose")


def _exhaust_memory() -> None:
    """Raise a real MemoryError, within a limit of our own, so that the host's other processes are safe."""
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (128 << 20), limits[1]))
    try:
        bytearray(1 << 30)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


class _Throttle:
    """Each call rests for twice the time that the main thread has worked since the last."""

    def __init__(self) -> None:
        self._worked = math.inf

    def __call__(self) -> None:
        time.sleep(min(_LONGEST_REST, 2 * max(0.0, time.thread_time() - self._worked)))
        self._worked = time.thread_time()


def _cut_connections() -> None:
    """Break all of this process's TCP connections, which fails whatever collective uses them next."""
    for connection in psutil.Process().net_connections("tcp"):
        with suppress(OSError), socket.socket(fileno=os.dup(connection.fd)) as sock:
            if connection.raddr:
                cut(sock)


# The group between replicas replaces "abort" with one that aborts its own next collective, and no other.
# A Replica adds "drift", once it has a state.
ACTIONS: dict[str, Callable[[], object]] = {
    "exception": _raise,
    "exit": lambda: os._exit(3),
    "oom": _exhaust_memory,
    "abort": _cut_connections,
    "hang": lambda: threading.Event().wait(),
    "hang-gil": lambda: sum(itertools.repeat(0)),
    "slow": lambda: time.sleep(0.2),
    "throttle": _Throttle(),
}


def listen(link: Link) -> None:
    """Carry out each `Inject`. A thread signals the main thread until that is somewhere that it can fail."""
    # The faults that wait for the main thread to take them.
    due: list[str] = []
    # A fault that repeats waits for its last strike to end, or its sleeps would nest without limit.
    is_idle = threading.Event()

    def strike(signum: int, frame: FrameType | None) -> None:
        # The hang watch would excuse a hang inside a wait or a slow section, so we try again later.
        modules = (entry.f_globals.get("__name__", "") for entry, _ in traceback.walk_stack(frame))
        if vitals.is_excused(frame) or any(name.startswith(_RETRYING_CODE) for name in modules):
            return
        try:
            kind = due.pop()
        except IndexError:  # Another signal has taken it, perhaps by interrupting this very handler.
            return
        try:
            ACTIONS[kind]()
        finally:
            is_idle.set()

    def deliver(kind: str) -> None:
        seconds, gap = _REPEATS.get(kind, (0.0, 0.0))
        until = time.monotonic() + seconds
        while True:
            is_idle.clear()
            due.append(kind)
            while due:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)
                time.sleep(0.002)
            if time.monotonic() >= until:
                return
            is_idle.wait(_LONGEST_REST + 1)
            time.sleep(gap)

    signal.signal(_SIGNAL, strike)
    link.on(Inject, lambda order: threading.Thread(target=deliver, args=[order.kind], daemon=True).start())
