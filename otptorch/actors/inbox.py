"""The actor's side: its listeners, its callers and its mailbox.

While the actor is idle, its main thread reads the sockets itself, so a call crosses no threads. While it runs
an endpoint, a helper thread stands in, so that it still accepts, admits, drops and counts messages. The
inbox belongs to whichever holds the lock.
"""

import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from otptorch.actors.address import Address, listen
from otptorch.actors.channel import Channel, Frame, Kind
from otptorch.actors.parcel import EMPTY, Parcel, Payload, pack
from otptorch.actors.route import Route
from otptorch.net.accept import RETRY_SECONDS, Strangers
from otptorch.net.sockets import cut, is_loopback

_FAREWELL_SECONDS = 2.0


@dataclass(eq=False, slots=True)
class _Caller:
    channel: Channel
    owed: dict[int, "Letter"] = field(default_factory=dict)
    awaits_room: bool = False


@dataclass(eq=False, slots=True)
class Letter:
    caller: _Caller
    id: int
    is_call: bool
    payload: Payload


class Inbox:
    def __init__(self, route: Route, name: str, host: str) -> None:
        self.closing = False
        self._route = route
        self._name = name
        self._listeners: dict[int, socket.socket] = {}
        self._addresses: dict[str, Address] = {}
        self._callers: dict[int, _Caller] = {}
        self._strangers = Strangers(self._drop)
        # The first `mailbox` of these are the mailbox. The senders of the rest are still waiting.
        self._letters: deque[Letter] = deque()
        self._running: Letter | None = None
        # Work from other threads, which ring the bell, for whichever has the lock.
        self._errands: deque[Callable[[], None]] = deque()
        self._bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._sockets = select.epoll()
        self._sockets.register(self._bell, select.EPOLLIN)
        if not route.tcp:
            self.address = self._listen("")
        if route.tcp or not is_loopback(host):
            self.address = self._listen(host)
        # What the helper waits on. It is armed only during an endpoint.
        self._relief = select.epoll()
        self._relief.register(self._sockets, 0)
        # Re-entrant, because SIGTERM can take the main thread to `close` whether or not it has the lock.
        self._lock = threading.RLock()
        self._lock.acquire()
        threading.Thread(target=self._stand_in, name="otptorch-inbox", daemon=True).start()

    def fileno(self) -> int:
        """Readable when `take` has something to do."""
        return self._sockets.fileno()

    def drain(self) -> None:
        """From any thread: finish the messages that have arrived, and take no more."""
        self._ring(self._say_goodbye)

    def open_on(self, host: str, done: Callable[[Address], None]) -> None:
        """From any thread: listen on this address too."""

        def errand() -> None:
            with suppress(OSError):  # Out of descriptors or ports. The caller keeps asking.
                if not self.closing:
                    done(self._addresses.get(host) or self._listen(host))

        self._ring(errand)

    def _ring(self, errand: Callable[[], None]) -> None:
        self._errands.append(errand)
        os.eventfd_write(self._bell, 1)

    def _listen(self, host: str) -> Address:
        listener, self._addresses[host] = listen(self._name, host)
        self._listeners[listener.fileno()] = listener
        self._sockets.register(listener, select.EPOLLIN)
        return self._addresses[host]

    def _stop_listening(self) -> None:
        self.closing = True
        while self._listeners:
            _, listener = self._listeners.popitem()
            self._sockets.unregister(listener)
            cut(listener)
            listener.close()

    @property
    def drained(self) -> bool:
        return self.closing and not self._letters

    def take(self, *, wait: bool) -> Letter | None:
        """The next letter, which must then be given to `finish`."""
        self._pump(-1 if wait and not self._letters else 0)
        if not self._letters:
            return None
        self._running = self._letters.popleft()
        self._admit()
        self._relief.modify(self._sockets, select.EPOLLIN)
        self._lock.release()
        return self._running

    def finish(self, letter: Letter, kind: Kind, parcel: Parcel) -> None:
        self._lock.acquire()
        self._relief.modify(self._sockets, 0)
        self._running = None
        self._answer(letter, kind, parcel)

    def close(self, *, flush: bool) -> None:
        """Callers that are still waiting learn that the actor has died. The lock is kept for good."""
        self._lock.acquire()
        deadline = time.monotonic() + (_FAREWELL_SECONDS if flush else 0)
        while (left := deadline - time.monotonic()) > 0 and any(
            c.awaits_room for c in self._callers.values()
        ):
            self._pump(left)
        self._stop_listening()
        for caller in self._callers.values():
            caller.channel.close()

    def _stand_in(self) -> None:
        while True:
            self._relief.poll()
            with self._lock:
                self._pump(0)

    def _pump(self, timeout: float) -> None:
        for fd, events in self._sockets.poll(timeout, 64):
            if caller := self._callers.get(fd):
                self._serve(caller, events)
            elif fd == self._bell:
                os.eventfd_read(self._bell)
                while self._errands:
                    self._errands.popleft()()
            elif listener := self._listeners.get(fd):
                self._accept(listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # Whoever connected has gone already.
            return
        except OSError:
            self._strangers.drop_oldest()
            time.sleep(RETRY_SECONDS)
            return
        try:
            caller = _Caller(Channel(sock, self.address, self._route.directory.key, dialled=False))
        except OSError:
            sock.close()
            return
        self._callers[sock.fileno()] = caller
        self._sockets.register(sock, select.EPOLLIN)
        self._strangers.add(caller)

    def _serve(self, caller: _Caller, events: int) -> None:
        if events & select.EPOLLOUT:
            caller.channel.flush()
            self._watch(caller)
        try:
            frames = caller.channel.receive()
        except (OSError, MemoryError):
            self._drop(caller)
            return
        if caller.channel.trusted:
            self._strangers.discard(caller)
        for frame in frames:
            self._hear(caller, frame)

    def _hear(self, caller: _Caller, frame: Frame) -> None:
        kind, id, payload = frame
        if kind == Kind.WITHDRAW:
            if (letter := caller.owed.get(id)) and letter is not self._running:
                self._letters.remove(letter)
                self._answer(letter, Kind.REFUSED, EMPTY)
                self._admit()
        elif kind == Kind.PROBE:
            # The caller adds those that it is still waiting for itself.
            load = len(self._letters) + (self._running is not None) - len(caller.owed)
            self._send(caller, Kind.VALUE, id, pack(load, "the load", limit=64))
        elif not self.closing:
            has_room = len(self._letters) < self._route.mailbox
            if kind == Kind.TELL_SELF and not has_room:
                self._send(caller, Kind.REFUSED, id, EMPTY)
                return
            caller.owed[id] = letter = Letter(caller, id, kind == Kind.CALL, payload)
            self._letters.append(letter)
            if has_room and not letter.is_call:
                self._answer(letter, Kind.VALUE, EMPTY)

    def _admit(self) -> None:
        """One letter has left, so one may have moved up into the mailbox."""
        if len(self._letters) >= (size := self._route.mailbox) and not self._letters[size - 1].is_call:
            self._answer(self._letters[size - 1], Kind.VALUE, EMPTY)

    def _answer(self, letter: Letter, kind: Kind, parcel: Parcel) -> None:
        if letter.caller.owed.pop(letter.id, None):
            self._send(letter.caller, kind, letter.id, parcel)

    def _send(self, caller: _Caller, kind: Kind, id: int, parcel: Parcel) -> None:
        caller.channel.send(kind, id, parcel)
        self._watch(caller)

    def _watch(self, caller: _Caller) -> None:
        """A caller that does not read its answers holds up nobody else."""
        if caller.awaits_room != bool(caller.channel.backlog):
            caller.awaits_room = not caller.awaits_room
            self._sockets.modify(caller.channel.socket, select.EPOLLIN | select.EPOLLOUT * caller.awaits_room)

    def _drop(self, caller: _Caller) -> None:
        """What it has sent still runs: the same message may have reached the rest of the mesh."""
        self._sockets.unregister(caller.channel.socket)
        del self._callers[caller.channel.socket.fileno()]
        self._strangers.discard(caller)
        caller.owed.clear()
        caller.channel.close()

    def _say_goodbye(self) -> None:
        self._stop_listening()
        for caller in list(self._callers.values()):
            if caller.channel.trusted:
                self._send(caller, Kind.GOODBYE, 0, EMPTY)
            else:
                self._drop(caller)
