"""Frames on a socket that never blocks, between two processes that have proved they share a key.

The two first exchange the proofs of `net/proof.py`, and no frame is read before that. The frames are not
those of `net/frames.py`: a call needs a kind and an id, may be over 4 GiB, and may be in shared memory.
"""

import array
import errno
import os
import select
import socket
import struct
from collections import deque
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import trio

from otptorch.actors.transport.address import DIAL_SECONDS, Address
from otptorch.actors.transport.packing import PackedValue, Payload
from otptorch.net import segments
from otptorch.net.proof import Handshake
from otptorch.net.sockets import Unreachable, connect, cut, is_same_user, tune

_HEADER = struct.Struct("!B?QQ")  # Kind, whether the payload is in shared memory, id, size.
_READ_BYTES = 64 << 10
# Room for 16 descriptors of shared memory in one read.
_ANCILLARY_BYTES = socket.CMSG_SPACE(4 * 16)
# As plain numbers: arithmetic on the socket module's enums costs a microsecond each time.
_CLOEXEC, _TRUNCATED, _NO_SIGNAL = map(int, (socket.MSG_CMSG_CLOEXEC, socket.MSG_CTRUNC, socket.MSG_NOSIGNAL))


class Kind(IntEnum):
    """What a frame is. The first five go to an actor, and the rest come from it."""

    CALL = 1  # Answered once the endpoint has run.
    TELL = 2  # Answered once the message is in the mailbox.
    TELL_SELF = 3  # The same, from an actor to itself: waiting for room would be waiting for ever.
    PROBE = 4  # Answered at once, with the number of messages that have yet to finish.
    WITHDRAW = 5  # Drop the message with this id, unless it has begun.
    VALUE = 6
    ERROR = 7
    REFUSED = 8  # The message was withdrawn, or had no room.
    GOODBYE = 9  # The actor is stopping: it answers what it has, and takes no more.
    DEFERRED = 10  # The endpoint has returned a future. The actor goes on, and answers when that is done.


class Frame(NamedTuple):
    kind: int
    id: int
    payload: Payload


class _LargeFrame(NamedTuple):
    """A frame that takes several reads. `view` is the memory that its payload is read into."""

    kind: int
    id: int
    view: memoryview


class CallChannel:
    """One connection that carries frames.

    Its owner calls `receive` when the socket is readable, and `flush` while there is a `backlog`. The
    directory's messages, none of which is a pickle, use `say` and `hear`, which do both.
    """

    def __init__(self, sock: socket.socket, address: Address, key: bytes, *, dialled: bool) -> None:
        self.socket = sock
        # Whether the other end has proved that it has the key.
        self.trusted = False
        # What the socket has had no room for, each piece with the shared memory that it needs.
        self.backlog: deque[tuple[Payload, segments.SharedCopy | None]] = deque()
        self._handshake = Handshake(key, address.name.encode(), dialled=dialled)
        # The bytes of a frame that is not whole yet, and the descriptors of shared frames yet to be parsed.
        self._unread = b""
        self._fds: deque[int] = deque()
        self._large: _LargeFrame | None = None
        # How many bytes of the large frame's payload have come.
        self._filled = 0
        # The frames that `hear` has read ahead.
        self._unheard: deque[Frame] = deque()
        self._is_unix = sock.family == socket.AF_UNIX
        self._hangup = select.poll()
        self._hangup.register(sock, select.POLLRDHUP)
        sock.setblocking(False)
        if not self._is_unix:
            tune(sock)
        elif not is_same_user(sock):
            raise PermissionError("the peer belongs to another user")
        self._write(self._handshake.challenge)

    @property
    def hung_up(self) -> bool:
        """Whether the kernel knows that the peer has gone, even if nothing has read that yet."""
        return bool(self._hangup.poll(0))

    def send(self, kind: Kind, id: int, packed: PackedValue) -> None:
        """Queue a whole frame. A failure shows as the end of the stream in `receive`."""
        size, data, shared = packed
        if shared and self._is_unix:
            self._write(_HEADER.pack(kind, True, id, size), shared)
        elif size < _READ_BYTES:
            self._write(_HEADER.pack(kind, False, id, size) + data)
        else:
            self._write(_HEADER.pack(kind, False, id, size))
            self._write(shared.contents if shared else data, shared)

    def _write(self, data: Payload, shared: segments.SharedCopy | None = None) -> None:
        """Queue `data`, and send what the socket takes now.

        A Unix socket carries the descriptor of `shared` with it. Over TCP, `data` is the contents of
        `shared`, and holding that keeps its segment from being reused until they have gone.
        """
        self.backlog.append((data, shared))
        self.flush()

    def flush(self) -> None:
        """Send as much of the backlog as the socket takes now."""
        while self.backlog:
            data, shared = self.backlog[0]
            try:
                if shared is None or not self._is_unix:
                    sent = self.socket.send(data, _NO_SIGNAL)
                else:
                    rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [shared.fd]))
                    sent = self.socket.sendmsg([data], [rights], _NO_SIGNAL)
            except BlockingIOError:
                return
            except OSError:
                self._shut()
                return
            if sent == len(data):
                self.backlog.popleft()
            else:
                self.backlog[0] = (memoryview(data)[sent:], None if self._is_unix else shared)

    def receive(self) -> list[Frame]:
        """The frames that one read completes. Raises OSError at the end of the stream, or for a stranger."""
        try:
            if not self.trusted:
                self._shake_hands()
                return []
            if self._large:
                return self._fill(*self._large)
            data, ancillary, flags, _ = self.socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, _CLOEXEC)
        except BlockingIOError:
            return []
        for _, _, fds in ancillary:
            self._fds.extend(array.array("i", fds))
        if flags & _TRUNCATED:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not data:
            raise ConnectionResetError
        return self._parse(self._unread + data)

    def _parse(self, data: bytes) -> list[Frame]:
        """The whole frames in `data`. The rest is kept for the next read."""
        frames = []
        offset = 0
        while offset + _HEADER.size <= len(data):
            kind, is_shared, id, size = _HEADER.unpack_from(data, offset)
            start = offset + _HEADER.size
            if is_shared:
                frames.append(Frame(kind, id, segments.attach(self._fds.popleft(), size)))
                offset = start
            elif start + size <= len(data):
                offset = start + size
                frames.append(Frame(kind, id, data[start:offset]))
            else:
                if size >= _READ_BYTES:  # The rest is read straight into the memory that its tensors use.
                    view = memoryview(bytearray(size))
                    self._large = _LargeFrame(kind, id, view)
                    self._filled = len(data) - start
                    view[: self._filled] = data[start:]
                    offset = len(data)
                break
        self._unread = data[offset:]
        return frames

    def _fill(self, kind: int, id: int, view: memoryview) -> list[Frame]:
        """Read more of the large frame, and return it once it is whole."""
        count = self.socket.recv_into(view[self._filled :])
        if not count:
            raise ConnectionResetError
        self._filled += count
        if self._filled < len(view):
            return []
        self._large = None
        return [Frame(kind, id, view)]

    def _shake_hands(self) -> None:
        """Go on with the proofs. Raises BlockingIOError while the rest of them has yet to come."""
        while not self._handshake.is_proven:
            reply = self._handshake.feed(self.socket.recv(self._handshake.missing))
            if reply:
                self._write(reply)
        self.trusted = True

    async def prove(self) -> None:
        """Wait for the exchange of proofs. Raises PermissionError if the other end has another key."""
        while not self.trusted:
            await trio.lowlevel.wait_readable(self.socket)
            self.receive()

    async def say(self, message: object) -> None:
        """Send anything that msgspec can encode, and wait until the socket has taken it."""
        data = msgspec.msgpack.encode(message)
        self.send(Kind.VALUE, 0, PackedValue(len(data), data))
        while self.backlog:
            await trio.lowlevel.wait_writable(self.socket)
            self.flush()

    async def hear(self, kind: Any) -> Any:
        """Wait for the next message from `say`, which is of the type `kind`."""
        while not self._unheard:
            await trio.lowlevel.wait_readable(self.socket)
            self._unheard += self.receive()
        return msgspec.msgpack.decode(self._unheard.popleft().payload, type=kind)

    def _shut(self) -> None:
        """End the connection but keep the socket, so that its owner hears of the end by reading."""
        self.backlog.clear()
        cut(self.socket)

    def close(self) -> None:
        self._shut()
        self.socket.close()
        while self._fds:
            os.close(self._fds.pop())


async def _open(target: str | tuple[str, int], address: Address, key: bytes) -> CallChannel:
    sock = await connect(target)
    try:
        channel = CallChannel(sock, address, key, dialled=True)
        await channel.prove()
    except BaseException:
        sock.close()
        raise
    return channel


async def dial(address: Address, key: bytes) -> CallChannel:
    """Connect and exchange proofs. Raises Unreachable, or PermissionError if a stranger answers.

    The Unix socket answers exactly where both ends share a kernel, a network namespace and a user.
    """
    try:
        with trio.move_on_after(DIAL_SECONDS):
            try:
                return await _open(address.name, address, key)
            except (ConnectionRefusedError, PermissionError):
                if not address.port:
                    raise
            return await _open((address.host, address.port), address, key)
    except ConnectionError as error:
        raise Unreachable(f"{address}: {os.strerror(error.errno) if error.errno else error}") from error
    raise Unreachable(f"{address}: no answer")
