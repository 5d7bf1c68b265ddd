"""A supervised process's link to the controller, and the messages that every process knows.

Messages are pickled objects. They pass through the agent as opaque bytes, in order. A thread of the link's
own reads them, so they are answered while the main thread runs the user's code.
"""

import os
import pickle
import socket
import threading
import time
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from otptorch.journal.causes import Cause, cause_of, clip
from otptorch.native import main_thread
from otptorch.net.frames import HEADER, Unframer
from otptorch.runtime.takeover.transcript import encode

M = TypeVar("M")

# How long a new process waits for the controller's first order.
ORDER_SECONDS = 600.0
# A payload that begins with this, as no pickle does, is for the agent to hold. See `Link.leave_word`.
HELD = b"?"
# Of each kind of message that nobody has asked for yet, only the latest are kept.
_UNCLAIMED_LIMIT = 64
# Healthy code handles exceptions all the time, but not the same one for this long.
_UNWINDING_SECONDS = 0.1


@dataclass(frozen=True)
class Identity:
    """A process's place in the tree."""

    path: str
    attempt: int
    rank: int
    size: int
    # The address of this host at which the job's other processes can reach it.
    address: str
    # How it reaches the controller's services: see Machine.contacts.
    contacts: tuple[object, ...] = ()


@dataclass(frozen=True)
class Run:
    """The first message to a Python process: the pickled function that it is to call."""

    # The empty topic keeps it out of the transcript. It may be large, and no later controller needs it.
    topic: ClassVar[str] = ""
    function: bytes
    sys_path: list[str]
    identity: Identity


@dataclass(frozen=True)
class Ready:
    """The process has started. `value` is for its group, such as a port."""

    value: Any = None


@dataclass(frozen=True)
class Failed:
    """Sent before the process unwinds, which can take long."""

    cause: Cause


@dataclass(frozen=True)
class Aside:
    """Text for the process's output file, but not for the console."""

    text: str


@dataclass(frozen=True)
class ShuttingDown:
    """The process raised Shutdown, so its exit has the reason `shutdown`."""


@dataclass(frozen=True)
class AskUnwinding:
    """Answer if, within `seconds`, the main thread lingers over an exception that has not reached the top."""

    seconds: float


@dataclass(frozen=True)
class Unwinding:
    """The answer to AskUnwinding: the exception that the main thread is handling."""

    cause: Cause


@dataclass(frozen=True)
class Moved:
    """The process now belongs to another child."""

    path: str
    attempt: int


@dataclass(frozen=True)
class StopWith:
    """The process is to send itself this signal, or SIGTERM if it handles only that. See stop_signal.py."""

    signum: int


@dataclass(frozen=True)
class AskStack:
    """The answer is Stack."""


@dataclass(frozen=True)
class Stack:
    """The main thread's stack, innermost frame last."""

    text: str


class Link:
    """The process's end of its link. A message goes to the handler of its type, or waits for `expect`."""

    identity: Identity

    def __init__(self, sock: socket.socket) -> None:
        self._socket = sock
        # The lock is re-entrant because a signal handler may send. Each message is one call of sendall.
        self._sending = threading.RLock()
        self._arrived = threading.Condition()
        self._handlers: dict[type, Callable[[Any], None]] = {}
        self._unclaimed: dict[type, deque[Any]] = defaultdict(lambda: deque(maxlen=_UNCLAIMED_LIMIT))
        self._has_ended = False
        self._last_word = b""
        self._on_lost: Callable[[], object] | None = None

    def send(self, message: object) -> None:
        """Safe from any thread. Once the link has ended, the message is dropped."""
        self._send(encode(message))

    def leave_word(self, message: object) -> None:
        """Like `send`, but the controller gets only the last such message, and only if it may need it.

        That is when the process fails or ends, or its stack is taken. Until then the agent holds the message,
        so it can say what the process is doing many times a second, at no cost to the controller.
        """
        self._last_word = encode(message)
        self._send(HELD + self._last_word)

    def fail(self, cause: Cause) -> None:
        """Say why this process is about to end."""
        if self._last_word:
            self._send(self._last_word)
        self.send(Failed(cause))

    def _send(self, payload: bytes) -> None:
        with self._sending, suppress(OSError):
            self._socket.sendall(HEADER.pack(len(payload)) + payload)

    def on(self, kind: type[M], handler: Callable[[M], None]) -> None:
        """Call `handler` on the link's thread for each such message, earlier ones too. It must not block."""
        with self._arrived:
            self._handlers[kind] = handler
            for message in self._unclaimed.pop(kind, ()):
                handler(message)

    def on_lost(self, handler: Callable[[], object]) -> None:
        """Call `handler` once, on a thread, when the link ends, or now if it has ended already.

        The link ends when the agent loses the controller. The process then has its program's
        `orphan_grace` to exit, and the handler may block for that long. A later handler replaces an earlier
        one. A process that has set none exits as soon as its link ends.
        """
        with self._arrived:
            self._on_lost = handler
            if self._has_ended:
                threading.Thread(target=handler, name="otptorch-lost", daemon=True).start()

    def expect(self, kind: type[M], *, timeout: float) -> M:
        """Wait for the next message of a kind that has no handler. Raises TimeoutError."""
        with self._arrived:
            if not self._arrived.wait_for(lambda: self._unclaimed[kind], timeout):
                raise TimeoutError(f"The controller sent no {kind.__name__} within {timeout:g} s.")
            message: M = self._unclaimed[kind].popleft()
            return message

    def _listen(self) -> None:
        """The link's thread: deliver each message until the link ends."""
        unframer = Unframer()
        with suppress(OSError):
            while data := self._socket.recv(1 << 16):
                for payload in unframer.feed(data):
                    try:
                        self._deliver(pickle.loads(payload))
                    except Exception:  # One bad message or handler must not stop all later ones.
                        traceback.print_exc()
        self._end()

    def _end(self) -> None:
        """Call the `on_lost` handler. A process that has none exits, since nobody supervises it any more."""
        with self._arrived:
            self._has_ended = True
            handler = self._on_lost
            if handler is None:
                os._exit(1)
        handler()

    def _deliver(self, message: object) -> None:
        with self._arrived:
            handler = self._handlers.get(type(message))
            if handler:
                handler(message)
            else:
                self._unclaimed[type(message)].append(message)
                self._arrived.notify_all()

    def _watch_unwinding(self, order: AskUnwinding) -> None:
        """On a thread, look for an exception that the main thread is still handling. See AskUnwinding."""

        def watch() -> None:
            earlier = None
            deadline = time.monotonic() + order.seconds
            while time.monotonic() < deadline:
                error = main_thread.exception()
                if error is earlier and isinstance(error, Exception):
                    self.send(Unwinding(cause_of(error)))
                    return
                earlier = error
                time.sleep(_UNWINDING_SECONDS)

        with suppress(RuntimeError):  # An interpreter that is shutting down starts no thread.
            threading.Thread(target=watch, name="otptorch-unwinding", daemon=True).start()

    def _move(self, moved: Moved) -> None:
        self.identity = replace(self.identity, path=moved.path, attempt=moved.attempt)

    def _tell_stack(self, _: AskStack) -> None:
        frames = [(code.co_filename, line, code.co_name, None) for code, line, _ in main_thread.stack()]
        lines = traceback.format_list(frames[::-1])
        self.send(Stack(clip("".join(lines))))

    def _disown(self) -> None:
        """In a fork: close its copy of the socket, and replace a lock that another thread may have held."""
        self._sending = threading.RLock()
        self._socket.close()


_link: Link | None = None


def open_link(fd: int) -> Link:
    """Make this process's link from its socket, and start the thread that reads it."""
    global _link
    _link = Link(socket.socket(fileno=fd))
    _link.on(AskUnwinding, _link._watch_unwinding)
    _link.on(Moved, _link._move)
    _link.on(AskStack, _link._tell_stack)
    # A DataLoader worker must not speak for its parent.
    os.register_at_fork(after_in_child=_link._disown)
    threading.Thread(target=_link._listen, name="otptorch-link", daemon=True).start()
    return _link


def current_link() -> Link:
    """This process's link. Raises RuntimeError in a process that otptorch does not supervise."""
    if _link is None:
        raise RuntimeError("This only works inside a process that otptorch supervises.")
    return _link
