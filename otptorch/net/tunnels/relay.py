"""Passing bytes between pairs of sockets.

Every rank of a job may use one store at once. A Trio task for each direction would cost several turns of the
loop for each message, so all pairs share one selector, and one task serves whatever is ready.
"""

import selectors
import socket
from contextlib import suppress

import trio

from otptorch.net.sockets import tune

_READ_BYTES = 1 << 16


class _RelayedSocket:
    """One socket of a pair. What is read from it is sent on `other`."""

    other: "_RelayedSocket"

    def __init__(self, sock: socket.socket, owner: object) -> None:
        tune(sock)
        self.socket = socket.socket(fileno=sock.detach())
        self.socket.setblocking(False)
        self.owner = owner
        # What was read from the other and has yet to be sent here. The other is not read meanwhile.
        self.unsent = b""
        # What the selector watches it for.
        self.events = 0


class Relay:
    """Joins sockets in pairs, and carries bytes both ways in each.

    A pair lasts until either of its peers hangs up, and all that this peer had sent has been passed on. So it
    outlives the listener that made it, and a server's last answer is not lost when its process ends. A slow
    reader holds the writer up, so at most one read is queued each way.
    """

    def __init__(self) -> None:
        self._selector = selectors.EpollSelector()
        self._ends: set[_RelayedSocket] = set()

    def join(self, first: socket.socket, second: socket.socket, owner: object = None) -> None:
        """Take both sockets over, and leave the caller's objects empty. `owner` names the pair for `cut`."""
        one = _RelayedSocket(first, owner)
        other = _RelayedSocket(second, owner)
        one.other = other
        other.other = one
        self._ends |= {one, other}
        self._watch_pair(one)

    def cut(self, owner: object) -> None:
        """End that owner's pairs at once."""
        for end in [end for end in self._ends if end.owner is owner]:
            self._close_pair(end)

    async def run(self) -> None:
        """Carry bytes until cancelled, and then end every pair."""
        try:
            while True:
                await trio.lowlevel.wait_readable(self._selector.fileno())
                for key, events in self._selector.select(0):
                    if key.data in self._ends:  # An earlier event of this round may have closed it.
                        self._serve(key.data, events)
        finally:
            for end in list(self._ends):
                self._close_pair(end)
            self._selector.close()

    def _serve(self, end: _RelayedSocket, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            _flush(end)
        if events & selectors.EVENT_READ and not end.other.unsent:
            try:
                data = end.socket.recv(_READ_BYTES)
            except BlockingIOError:
                data = None
            except OSError:
                data = b""
            if data == b"":
                self._close_pair(end)
                return
            if data:
                end.other.unsent = data
                _flush(end.other)
        self._watch_pair(end)

    def _watch_pair(self, one: _RelayedSocket) -> None:
        """Watch each end for room if it has bytes to send, and for input if the other end has none."""
        for end in (one, one.other):
            events = 0
            if end.unsent:
                events |= selectors.EVENT_WRITE
            if not end.other.unsent:
                events |= selectors.EVENT_READ
            self._watch(end, events)

    def _watch(self, end: _RelayedSocket, events: int) -> None:
        if events == end.events:
            return
        if end.events:
            self._selector.unregister(end.socket)
        if events:
            self._selector.register(end.socket, events, end)
        end.events = events

    def _close_pair(self, one: _RelayedSocket) -> None:
        for end in self._ends & {one, one.other}:
            self._ends.remove(end)
            self._watch(end, 0)
            end.socket.close()


def _flush(end: _RelayedSocket) -> None:
    try:
        with suppress(BlockingIOError):
            end.unsent = end.unsent[end.socket.send(end.unsent) :]
    except OSError:
        # Its peer has gone, but what that peer sent last may still be unread. Reading it will end the pair.
        end.unsent = b""
