"""Ending the listener that NCCL and RCCL start with each unique id.

`ncclGetUniqueId` starts a thread that listens until every rank has checked in. No call ends it, not even
`ncclCommAbort`, so each communicator that never forms would leave a thread and an open port behind.
"""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import psutil


@contextmanager
def listening(unique_id: bytes) -> Iterator[None]:
    """Ends this process's listener for `unique_id` when the block does.

    Enter it before any rank is given the id, and leave it once the communicator has formed or failed:

        unique_id = library.unique_id()
        with bootstrap.listening(unique_id):
            share(unique_id)
            library.connect(unique_id, 0, size, timeout).wait()
    """
    with ExitStack() as stack:
        for found in psutil.Process().net_connections("tcp"):
            if found.status == psutil.CONN_LISTEN and _is_named_in(unique_id, found.family, *found.laddr):
                # The library closes its descriptor whenever it is done, and the number may then be reused.
                copy = stack.enter_context(socket.socket(fileno=os.dup(found.fd)))
                stack.callback(_shut_down, copy)
        yield


def _is_named_in(unique_id: bytes, family: int, host: str, port: int) -> bool:
    """An id holds the listener's `struct sockaddr`, at an offset that differs between versions."""
    family_and_port = struct.pack("=H", family) + struct.pack("!H", port)
    return family_and_port in unique_id and socket.inet_pton(family, host) in unique_id


def _shut_down(listener: socket.socket) -> None:
    """This makes the thread's `accept` fail, upon which it frees what it holds and ends."""
    with suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)
