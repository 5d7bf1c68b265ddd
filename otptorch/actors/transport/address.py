"""Where an actor or a tree's directory listens."""

import secrets
import socket
from typing import NamedTuple

from otptorch.net import sockets

# How long one try to connect lasts. The caller then asks the directory again, which may know a new address.
DIAL_SECONDS = 3.0


class Address(NamedTuple):
    """`name` is new for each process that listens, and is its abstract Unix address if it has one."""

    name: str
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        if self.port:
            return f"{sockets.bracketed(self.host)}:{self.port}"
        return "its Unix socket"


def new_name() -> str:
    """A name that no other listener has had."""
    return f"otptorch-{secrets.token_hex(12)}"


def listen(name: str, host: str = "") -> tuple[socket.socket, Address]:
    """A listener that never blocks: on a free port of `host`, or without one on a Unix socket."""
    if host:
        listener = sockets.listen(host)
        address = Address(name, host, listener.getsockname()[1])
    else:
        listener = sockets.listen_unix(name)
        address = Address(name)
    listener.setblocking(False)
    return listener, address
