"""Accepting connections from a network on which anyone may connect.

A new connection is a *stranger* until its handler has checked its proof and called `admit`. Then it is a
*peer*. Every listener keeps two invariants:

- Strangers cost a bounded number of descriptors, and of threads or tasks.
- Strangers cannot keep a peer out by filling that room, because the oldest goes and never the newest. A real
  peer that is dropped in such a flood connects again.

`Strangers` is that rule, with no I/O. Three loops drive it, since their callers wait in different ways:
`serve_in_tasks` under Trio, `ThreadedServer` beside user code that owns the main thread, and an actor's
inbox, which puts its listeners in its own epoll so that a call crosses no threads.
"""

import os
import socket
import threading
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import trio

from otptorch.net.sockets import cut

T = TypeVar("T")

# How many connections to one listener may be waiting to prove themselves.
STRANGERS_AT_ONCE = 128
# The time that a stranger has to prove itself.
HANDSHAKE_SECONDS = 10.0
# When `accept` fails for lack of descriptors, the listener stays readable. A loop must pause, or spin.
RETRY_SECONDS = 0.01

# A ThreadedServer has a thread for each peer, and so it limits those too.
_PEERS_AT_ONCE = 4096
_CLOSE_SECONDS = 10.0

Admit = Callable[[], None]


class Strangers(Generic[T]):
    """The connections that have proved nothing yet. `drop` is called to end one that must make room."""

    def __init__(self, drop: Callable[[T], None], limit: int = STRANGERS_AT_ONCE) -> None:
        self._drop = drop
        self._limit = limit
        # Used as an ordered set, with the oldest first.
        self._waiting: dict[T, None] = {}

    def __contains__(self, connection: T) -> bool:
        return connection in self._waiting

    def add(self, connection: T) -> None:
        """Count a new connection, and drop the oldest if there are now too many."""
        self._waiting[connection] = None
        if len(self._waiting) > self._limit:
            self.drop_oldest()

    def discard(self, connection: T) -> None:
        """Stop counting a connection that has proved itself or has ended."""
        self._waiting.pop(connection, None)

    def drop_oldest(self) -> None:
        """Free a descriptor, if any stranger holds one."""
        if self._waiting:
            oldest = next(iter(self._waiting))
            del self._waiting[oldest]
            self._drop(oldest)


async def serve_in_tasks(
    listener: socket.socket,
    handle: Callable[[socket.socket, Admit], Awaitable[None]],
    *,
    strangers: int = STRANGERS_AT_ONCE,
    keep_open: bool = False,
) -> None:
    """Run `handle(sock, admit)` in a task for each connection, until cancelled. Then close the listener.

    `handle` owns its socket, and must close it or pass it on. Until it calls `admit()`, it is cancelled after
    HANDSHAKE_SECONDS, or to make room. An OSError from it ends only that connection.

    With `keep_open`, the caller closes the listener, and may serve it again after a failure.
    """
    waiting = Strangers(trio.CancelScope.cancel, strangers)

    def admit(scope: trio.CancelScope) -> None:
        waiting.discard(scope)
        scope.deadline = float("inf")

    async def run(sock: socket.socket, scope: trio.CancelScope) -> None:
        try:
            with scope, suppress(OSError):
                await handle(sock, partial(admit, scope))
        finally:
            waiting.discard(scope)

    try:
        listener.setblocking(False)
        async with trio.open_nursery() as nursery:
            while True:
                await trio.lowlevel.wait_readable(listener)
                try:
                    sock, _ = listener.accept()
                except (BlockingIOError, ConnectionError):  # Whoever connected has gone already.
                    continue
                except OSError:
                    waiting.drop_oldest()
                    await trio.sleep(RETRY_SECONDS)
                    continue
                scope = trio.CancelScope(deadline=trio.current_time() + HANDSHAKE_SECONDS)
                waiting.add(scope)
                nursery.start_soon(run, sock, scope)
    finally:
        if not keep_open:
            stop_listening(listener)


def stop_listening(listener: socket.socket) -> None:
    """Close a listener, so that it refuses connections even if a fork holds a copy of it."""
    cut(listener)
    listener.close()


class ThreadedServer:
    """Runs `handle(sock, admit)` on a daemon thread for each connection to `listener`, which it takes over.

    `handle` checks the other end's proof, within HANDSHAKE_SECONDS, and then calls `admit()`. Until then its
    socket may be cut to make room. `admit` raises ConnectionError if that has happened, or if there are
    `peers` peers already. An OSError from `handle` ends only that connection, and the socket is closed when
    `handle` ends. A fork of this process keeps none of the sockets.

        def handle(sock, admit):
            stream = BlockingStream(sock)
            stream.prove(key, b"greeting", dialled=False)
            admit()
            stream.tell("hello")

        server = ThreadedServer(listen(address), handle, name="otptorch-greeter")
        ...
        server.close()
    """

    def __init__(
        self,
        listener: socket.socket,
        handle: Callable[[socket.socket, Admit], None],
        *,
        name: str,
        strangers: int = STRANGERS_AT_ONCE,
        peers: int = _PEERS_AT_ONCE,
    ) -> None:
        self.host: str = listener.getsockname()[0]
        self.port: int = listener.getsockname()[1]
        self._listener = listener
        self._handle = handle
        self._name = name
        self._most_peers = peers
        # A stranger that has been cut needs a moment to end its thread. This bounds those too.
        self._most_threads = peers + 2 * strangers
        # Guards all that follows, and is notified when a connection ends or the server closes.
        self._changed = threading.Condition()
        self._is_closed = False
        self._connections: set[socket.socket] = set()
        self._strangers = Strangers(cut, strangers)
        self._peers: set[socket.socket] = set()
        _servers.add(self)
        listener.setblocking(True)
        self._acceptor = threading.Thread(target=self._accept, name=name, daemon=True)
        self._acceptor.start()

    def close(self) -> None:
        """Stop listening, cut every connection, and wait up to 10 s for their handlers to end."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            for sock in (self._listener, *self._connections):
                cut(sock)
            self._changed.wait_for(lambda: not self._connections, _CLOSE_SECONDS)
        self._acceptor.join(_CLOSE_SECONDS)
        self._listener.close()

    def _accept(self) -> None:
        while not self._is_closed:
            try:
                sock, _ = self._listener.accept()
            except OSError:  # Descriptors have run out, or `close` has cut the listener.
                with self._changed:
                    self._strangers.drop_oldest()
                time.sleep(RETRY_SECONDS)
                continue
            self._start(sock)

    def _start(self, sock: socket.socket) -> None:
        """Give a new connection its thread, or close it if no room comes free in time."""
        with self._changed:
            has_room = self._changed.wait_for(
                lambda: self._is_closed or len(self._connections) < self._most_threads, HANDSHAKE_SECONDS
            )
            if self._is_closed or not has_room:
                sock.close()
                return
            self._connections.add(sock)
            self._strangers.add(sock)
        try:
            threading.Thread(target=self._run, args=[sock], name=self._name, daemon=True).start()
        except RuntimeError:  # The process has run out of threads, which may pass.
            self._end(sock)

    def _run(self, sock: socket.socket) -> None:
        try:
            with suppress(OSError):
                self._handle(sock, partial(self._admit, sock))
        finally:
            self._end(sock)

    def _admit(self, sock: socket.socket) -> None:
        with self._changed:
            if sock not in self._strangers or len(self._peers) >= self._most_peers:
                raise ConnectionAbortedError("this server has no room for another connection")
            self._strangers.discard(sock)
            self._peers.add(sock)

    def _end(self, sock: socket.socket) -> None:
        with self._changed:
            self._strangers.discard(sock)
            self._peers.discard(sock)
            self._connections.discard(sock)
            sock.close()
            self._changed.notify_all()

    def _leave_to_parent(self) -> None:
        """In a fork, close our copies of the sockets. Kept open, they would hide the parent's death."""
        self._changed = threading.Condition()  # One of the parent's threads may have held it.
        self._is_closed = True
        for sock in (self._listener, *self._connections):
            sock.close()
        self._connections.clear()


_servers: weakref.WeakSet[ThreadedServer] = weakref.WeakSet()


def _after_fork() -> None:
    for server in _servers:
        server._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
