"""Listening, connecting and hanging up: what calls, the directory and buffers have in common."""

import errno
import ipaddress
import os
import secrets
import socket
from contextlib import suppress
from typing import NamedTuple

import trio

from otptorch.runtime import store

# One try. A dial into silence then asks the directory again, which may know of a replacement.
DIAL_SECONDS = 3.0
# Connections that have proved nothing yet. Past this the oldest goes; a real caller just dials again.
STRANGERS_AT_ONCE = 128

_NO_WAY = {errno.EHOSTUNREACH, errno.EHOSTDOWN, errno.ENETUNREACH, errno.ENETDOWN}
# A quarter of an hour, as for data that is not acknowledged. The tree notices a lost host long before.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 84}


class Unreachable(ConnectionError):
    """Nothing was sent, and another try may succeed."""


class Address(NamedTuple):
    """`name` is new for each process that listens, and is its abstract Unix address if it has one."""

    name: str
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        return f"{store.bracketed(self.host)}:{self.port}" if self.port else "its Unix socket"


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback


def new_name() -> str:
    return f"otptorch-{secrets.token_hex(12)}"


def listen(name: str, host: str = "") -> tuple[socket.socket, Address]:
    """On a free port of `host`, or without one on a Unix socket."""
    if host:
        listener = store.listen(host)
    else:
        listener = socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)
    listener.setblocking(False)
    return listener, Address(name, host, listener.getsockname()[1] if host else 0)


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _KEEPALIVE.items():
        sock.setsockopt(socket.IPPROTO_TCP, option, value)


def cut(sock: socket.socket) -> None:
    """End it for all who hold it. Closing would neither wake a blocked thread nor reach a fork's copy."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


async def connect(target: str | tuple[str, int]) -> socket.socket:
    """To an abstract Unix address, or to a host and port."""
    if isinstance(target, str):
        family = socket.AF_UNIX
    else:
        family = socket.AF_INET6 if ":" in target[0] else socket.AF_INET
    with trio.socket.socket(family) as connecting:
        try:
            await connecting.connect(target)
        except OSError as error:
            if error.errno in _NO_WAY or isinstance(error, BlockingIOError | TimeoutError):
                raise Unreachable(os.strerror(error.errno or 0)) from error
            raise
        return socket.socket(fileno=os.dup(connecting.fileno()))
