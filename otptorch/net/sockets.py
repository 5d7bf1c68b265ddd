"""Listening, connecting and hanging up."""

import errno
import ipaddress
import os
import socket
import struct
from contextlib import suppress

import trio

IpAndPort = tuple[str, int]

_NO_ROUTE = {errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN}
# A quarter of an hour in all, as for data that is not acknowledged. The tree notices a lost host long before.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 84}
# The kernel's `struct ucred`: a process id, a user id and a group id.
_CREDENTIALS = struct.Struct("iII")


class Unreachable(ConnectionError):
    """A connection could not be made. Nothing was sent, and another try may succeed."""


def bracketed(address: str) -> str:
    """The address as it stands before a port: "[::1]" or "127.0.0.1"."""
    if ":" in address:
        return f"[{address}]"
    return address


def is_loopback(address: str) -> bool:
    """Whether only this host can reach that IP address."""
    return ipaddress.ip_address(address).is_loopback


def listen(address: str, port: int = 0) -> socket.socket:
    """A TCP listener on `address` alone, by default on a free port. Raises OSError, with the cure."""
    try:
        family = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise OSError(
            f"Cannot listen on {address}, port {port} ({error.strerror}). "
            "Use an address of this host and a free port."
        ) from None


def listen_unix(name: str) -> socket.socket:
    """A listener on an abstract Unix address, which leaves no file behind.

    No file mode guards such an address, so any user of this host can connect: see `is_same_user`.
    """
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def is_same_user(sock: socket.socket) -> bool:
    """Whether the other end of a Unix socket belongs to this process's user."""
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(raw)
    return bool(user == os.geteuid())


def peer_pid(sock: socket.socket) -> int:
    """The process at the other end of a Unix socket."""
    pid, _, _ = _CREDENTIALS.unpack(sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return int(pid)


def check_reachable(address: str) -> None:
    """Raise OSError unless this host can connect to its own `address`.

    Binding can succeed on an interface that is down, and clients would then retry until they time out.
    """
    with listen(address) as probe:
        try:
            socket.create_connection(probe.getsockname()[:2], timeout=10).close()
        except OSError as error:
            raise OSError(
                f"Cannot reach this host's own {address} ({error}). Bring its interface up."
            ) from None


async def connect(target: str | tuple[str, int]) -> socket.socket:
    """Connect to the abstract Unix address with this name, or to an IP address and port.

    Raises Unreachable if the network has no way there at present, and ConnectionRefusedError if nothing
    listens. The caller's cancel scope bounds the wait.
    """
    if isinstance(target, str):
        family = socket.AF_UNIX
        target = f"\0{target}"
    elif ":" in target[0]:
        family = socket.AF_INET6
    else:
        family = socket.AF_INET
    with trio.socket.socket(family) as connecting:
        try:
            await connecting.connect(target)
        except OSError as error:
            # BlockingIOError is how a Unix listener says that its backlog is full.
            if error.errno in _NO_ROUTE or isinstance(error, BlockingIOError | TimeoutError):
                raise Unreachable(os.strerror(error.errno or 0)) from error
            raise
        return socket.socket(fileno=os.dup(connecting.fileno()))


def tune(sock: socket.socket) -> None:
    """Make a TCP connection send small messages at once, and end by itself if its peer's host is gone."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def cut(sock: socket.socket) -> None:
    """End a connection or a listener for all who hold it, from any thread.

    Closing it would neither wake a thread that is blocked on it nor reach the copy that a fork has.
    """
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
