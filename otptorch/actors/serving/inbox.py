"""The actor's side: its listeners, its callers and its mailbox.

While the actor is idle, its main thread reads the sockets itself, so a call crosses no threads. While it runs
an endpoint, a helper thread reads them, so that it still accepts, admits, drops and counts messages. The
inbox belongs to whichever of the two holds the lock.

A message goes through these states, in the order of its arrival:

    waiting     it has been read, but the mailbox is full
    admitted    it is in the mailbox. A broadcast is answered now, which lets its sender go on.
    running     `take` has given it to the actor. At most one message is running.
    deferred    only if its endpoint has returned a future. The next message may run meanwhile.
    finished    `finish` or `finish_deferred` has answered it, if it is a call

Its sender may withdraw it until it runs. No message is answered twice.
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

from otptorch.actors.caller.route import Route
from otptorch.actors.transport.address import Address, listen
from otptorch.actors.transport.channel import CallChannel, Frame, Kind
from otptorch.actors.transport.packing import EMPTY, PackedValue, Payload, pack
from otptorch.net.accept import RETRY_SECONDS, Strangers, stop_listening
from otptorch.net.sockets import is_loopback

# How long a closing actor waits for its last answers to be sent.
_FLUSH_SECONDS = 2.0
_NO_TIMEOUT = -1


@dataclass(eq=False, slots=True)
class _Caller:
    """One connection. It `awaits_room` while its socket cannot take all the answers that we have for it."""

    channel: CallChannel
    unanswered: dict[int, "ReceivedMessage"] = field(default_factory=dict)
    awaits_room: bool = False


@dataclass(eq=False, slots=True)
class ReceivedMessage:
    """A call or a broadcast, still packed. Its `id` is unique among its caller's messages."""

    caller: _Caller
    id: int
    is_call: bool
    payload: Payload
    # Whether its sender has stopped waiting, too late to keep it from running.
    is_abandoned: bool = False


class Inbox:
    """An actor's sockets and its mailbox.

    Make it on the main thread, which then holds its lock except between `take` and `finish`.
    """

    def __init__(self, route: Route, name: str, host: str) -> None:
        self.closing = False
        self._route = route
        self._name = name
        self._listeners: dict[int, socket.socket] = {}
        self._addresses: dict[str, Address] = {}
        self._callers: dict[int, _Caller] = {}
        self._strangers = Strangers(self._drop)
        # The first `mailbox` of these are the mailbox. The senders of the rest are still waiting.
        self._messages: deque[ReceivedMessage] = deque()
        self._running: ReceivedMessage | None = None
        self._deferred: set[ReceivedMessage] = set()
        self._failure: BaseException | None = None
        # Other threads leave work here and write to `_wakeup`. Whichever thread has the lock then does it.
        self._tasks: deque[Callable[[], None]] = deque()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._sockets = select.epoll()
        self._sockets.register(self._wakeup, select.EPOLLIN)
        if not route.tcp:
            self.address = self._listen("")
        if route.tcp or not is_loopback(host):
            self.address = self._listen(host)
        # The helper thread waits on this. It reports our sockets only while an endpoint runs.
        self._helper_poll = select.epoll()
        self._helper_poll.register(self._sockets, 0)
        # It is re-entrant, because SIGTERM can take the main thread to `close` with or without the lock.
        self._lock = threading.RLock()
        self._lock.acquire()
        threading.Thread(target=self._help, name="otptorch-inbox", daemon=True).start()

    def fileno(self) -> int:
        """Readable when `take` has something to do."""
        return self._sockets.fileno()

    def drain(self) -> None:
        """From any thread: finish the messages that have arrived, and take no more."""
        self._run_soon(self._begin_drain)

    def open_on(self, host: str, done: Callable[[Address], None]) -> None:
        """From any thread: listen on this address too."""

        def task() -> None:
            # We may be out of descriptors or ports. The caller keeps asking, so a later try may succeed.
            with suppress(OSError):
                if not self.closing:
                    done(self._addresses.get(host) or self._listen(host))

        self._run_soon(task)

    def _run_soon(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        os.eventfd_write(self._wakeup, 1)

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
            stop_listening(listener)

    @property
    def drained(self) -> bool:
        """Whether a drain has begun, and no message is left."""
        return self.closing and not (self._messages or self._deferred) and self._failure is None

    def take(self, *, wait: bool) -> ReceivedMessage | None:
        """The next message, which must then be given to `finish` or `defer`. Raises what `fail` was given.

        With `wait`, it blocks until a socket has news. That may be no message, so the result can still be
        None.
        """
        if wait and not self._messages and self._failure is None:
            self._poll(_NO_TIMEOUT)
        else:
            self._poll(0)
        if self._failure is not None:
            raise self._failure
        if not self._messages:
            return None
        self._running = self._messages.popleft()
        self._admit()
        self._helper_poll.modify(self._sockets, select.EPOLLIN)
        self._lock.release()
        return self._running

    def finish(self, message: ReceivedMessage, kind: Kind, packed: PackedValue) -> None:
        """Takes the inbox back from the helper thread, and answers the message if that is still due."""
        self._take_back()
        self._answer(message, kind, packed)

    def defer(self, message: ReceivedMessage) -> None:
        """Like `finish`, but the answer is left to `finish_deferred`."""
        self._take_back()
        self._deferred.add(message)
        if message.is_abandoned:
            self._withdraw(message)
        elif message.id in message.caller.unanswered:
            self._send(message.caller, Kind.DEFERRED, message.id, EMPTY)

    def finish_deferred(self, message: ReceivedMessage, kind: Kind, packed: PackedValue) -> None:
        """From any thread: answer a message that was given to `defer`."""

        def task() -> None:
            self._deferred.remove(message)
            self._answer(message, kind, packed)

        self._run_soon(task)

    def fail(self, error: BaseException) -> None:
        """From any thread: have the main thread raise this, in place of taking its next message."""

        def task() -> None:
            if self._failure is None:  # An exception may itself be false, as one with a length can be.
                self._failure = error

        self._run_soon(task)

    def _take_back(self) -> None:
        """Return the inbox to the main thread, once the helper thread has finished what it is doing."""
        self._lock.acquire()
        self._helper_poll.modify(self._sockets, 0)
        self._running = None

    def close(self, *, flush: bool) -> None:
        """Callers that are still waiting learn that the actor has died. The lock is kept for good."""
        self._lock.acquire()
        if flush:
            self._flush_answers()
        self._stop_listening()
        for caller in self._callers.values():
            caller.channel.close()

    def _flush_answers(self) -> None:
        deadline = time.monotonic() + _FLUSH_SECONDS
        while any(caller.awaits_room for caller in self._callers.values()):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self._poll(left)

    def _help(self) -> None:
        """The helper thread's loop."""
        while True:
            self._helper_poll.poll()
            with self._lock:
                self._poll(0)

    def _poll(self, timeout: float) -> None:
        """Deal with whichever sockets are ready. The caller holds the lock."""
        for fd, events in self._sockets.poll(timeout, 64):
            if fd in self._callers:
                self._serve(self._callers[fd], events)
            elif fd == self._wakeup:
                os.eventfd_read(self._wakeup)
                while self._tasks:
                    task = self._tasks.popleft()
                    task()
            elif fd in self._listeners:
                self._accept(self._listeners[fd])

    def _accept(self, listener: socket.socket) -> None:
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):  # Whoever connected has gone already.
            return
        except OSError:
            # We are probably out of descriptors, and a peer that has proved nothing can best spare one.
            self._strangers.drop_oldest()
            time.sleep(RETRY_SECONDS)
            return
        try:
            caller = _Caller(CallChannel(sock, self.address, self._route.directory.key, dialled=False))
        except OSError:
            sock.close()
            return
        self._callers[sock.fileno()] = caller
        self._sockets.register(sock, select.EPOLLIN)
        self._strangers.add(caller)

    def _serve(self, caller: _Caller, events: int) -> None:
        """Send what a caller now has room for, and read what it has sent."""
        if events & select.EPOLLOUT:
            caller.channel.flush()
            self._update_interest(caller)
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
        """Act on one frame. While we drain, a new message is ignored, and its sender hears of our end."""
        kind, id, payload = frame
        if kind == Kind.WITHDRAW:
            if id in caller.unanswered:
                self._withdraw(caller.unanswered[id])
        elif kind == Kind.PROBE:
            # We leave out this caller's own unanswered messages, since it counts those itself.
            unfinished = len(self._messages) + (self._running is not None) + len(self._deferred)
            load = unfinished - len(caller.unanswered)
            self._send(caller, Kind.VALUE, id, pack(load, "the load", limit=64))
        elif not self.closing:
            has_room = len(self._messages) < self._route.mailbox
            if kind == Kind.TELL_SELF and not has_room:
                self._send(caller, Kind.REFUSED, id, EMPTY)
                return
            message = ReceivedMessage(caller, id, kind == Kind.CALL, payload)
            caller.unanswered[id] = message
            self._messages.append(message)
            if has_room and not message.is_call:
                self._answer(message, Kind.VALUE, EMPTY)

    def _withdraw(self, message: ReceivedMessage) -> None:
        """The message's sender has stopped waiting. Drop the message, unless it has begun."""
        if message is self._running:
            message.is_abandoned = True
            return
        # A deferred message goes on, but its sender gets the place back: the future may never be done.
        self._answer(message, Kind.REFUSED, EMPTY)
        if message not in self._deferred:
            self._messages.remove(message)
            self._admit()

    def _admit(self) -> None:
        """A message has left the mailbox. Tell the sender of the one that now has room, if it waits."""
        size = self._route.mailbox
        if len(self._messages) >= size and not self._messages[size - 1].is_call:
            self._answer(self._messages[size - 1], Kind.VALUE, EMPTY)

    def _answer(self, message: ReceivedMessage, kind: Kind, packed: PackedValue) -> None:
        """Answer a message, unless it has been answered or its caller has gone."""
        if message.caller.unanswered.pop(message.id, None):
            self._send(message.caller, kind, message.id, packed)

    def _send(self, caller: _Caller, kind: Kind, id: int, packed: PackedValue) -> None:
        caller.channel.send(kind, id, packed)
        self._update_interest(caller)

    def _update_interest(self, caller: _Caller) -> None:
        """Polls for room while answers wait to be sent. So a caller that does not read holds up no other."""
        if caller.awaits_room != bool(caller.channel.backlog):
            caller.awaits_room = not caller.awaits_room
            events = select.EPOLLIN
            if caller.awaits_room:
                events |= select.EPOLLOUT
            self._sockets.modify(caller.channel.socket, events)

    def _drop(self, caller: _Caller) -> None:
        """Forgets a caller. What it has sent still runs, since the rest of the mesh may have it too."""
        self._sockets.unregister(caller.channel.socket)
        del self._callers[caller.channel.socket.fileno()]
        self._strangers.discard(caller)
        caller.unanswered.clear()
        caller.channel.close()

    def _begin_drain(self) -> None:
        """Stop listening, and tell the callers to send no more."""
        self._stop_listening()
        for caller in list(self._callers.values()):
            if caller.channel.trusted:
                self._send(caller, Kind.GOODBYE, 0, EMPTY)
            else:
                self._drop(caller)
