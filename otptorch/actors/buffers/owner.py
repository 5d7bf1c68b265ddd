"""The owner's side of RDMA buffers. Threads of its own serve them, so its actor never sees a transfer.

Each user that connects gets a thread, which answers the requests of wire.py one at a time. A transfer by RDMA
needs that thread only to connect. The invariant: once a drop has been answered, neither a NIC nor a socket
can touch the buffer's memory.
"""

import itertools
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from otptorch.actors.buffers import wire
from otptorch.actors.caller.route import given_contacts
from otptorch.actors.current import current_actor, identity
from otptorch.native import rdma
from otptorch.native.rdma_connection import Connection, QueuePairAddress, Remote
from otptorch.net.accept import Admit, ThreadedServer
from otptorch.net.blocking import BlockingStream
from otptorch.net.memory import Memory, port_for
from otptorch.net.sockets import cut, listen, tune
from otptorch.runtime.network import loopback

if TYPE_CHECKING:
    from otptorch.native.verbs import Region


@dataclass
class _Entry:
    """One buffer. It has a `region` if a NIC has registered its memory."""

    memory: Memory
    writable: bool
    region: "Region | None" = None
    # The sockets that are moving its bytes now. A drop cuts them.
    movers: set[socket.socket] = field(default_factory=set)


class _BufferServer:
    """All of this process's buffers, and a listener on each address at which they have been asked for."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._entries: dict[int, _Entry] = {}
        # The RDMA ports that buffers are registered at, by the names that their users are given.
        self._ports: dict[str, rdma.Port] = {}
        # Guards `_entries` and `_servers`, and is notified when a transfer over a socket ends.
        self._changed = threading.Condition()
        self._servers: dict[str, ThreadedServer] = {}
        actor = identity()
        host = loopback()
        if actor:
            host = actor.address
        # A fork of an actor is watched under that actor's name too, because it does not outlive the actor.
        watch = None
        contacts = given_contacts()
        if contacts and current_actor.name:
            watch = (contacts[0], current_actor.name)
        self._address = wire.OwnerAddress(
            wire.own_name(), host, self._listen(host), secrets.token_bytes(32), watch
        )

    def _listen(self, host: str) -> int:
        """The port at which we listen on this address of ours. The first call opens it."""
        with self._changed:
            if host not in self._servers:
                self._servers[host] = ThreadedServer(listen(host), self._serve, name="otptorch-buffers")
            return self._servers[host].port

    def add(self, memory: Memory, writable: bool) -> wire.BufferInfo:
        """Serve `memory` from now on. If no NIC can register it, the result says why, and TCP is used."""
        entry = _Entry(memory, writable)
        info = wire.BufferInfo(self._address, next(self._ids), memory.size, writable)
        if not memory.size or not rdma.is_wanted():
            info = replace(info, why_not="the owner has no RDMA device, or RDMA is turned off there")
        else:
            try:
                port = port_for(memory.gpu)
                device = rdma.open_device(port.device)
                region = memory.register(device, remote_read=True, remote_write=writable)
                entry.region = region
                self._ports[str(port)] = port
                info = replace(info, nic=str(port), remote=Remote(region.address, region.key))
            except rdma.RdmaError as error:
                info = replace(info, why_not=f"at the owner: {error}")
        with self._changed:
            self._entries[info.id] = entry
        return info

    def _serve(self, sock: socket.socket, admit: Admit) -> None:
        """Answer one user's requests until it hangs up."""
        tune(sock)  # A user that only uses RDMA is silent here, so the kernel must tell its end.
        stream = BlockingStream(sock)
        with ExitStack() as held:
            stream.prove(self._address.key, wire.PURPOSE, dialled=False)
            admit()
            stream.tell(True)  # So the user knows that it will no longer be dropped to make room.
            while True:
                stream.wait_for_peer()
                stream.deadline = time.monotonic() + wire.REQUEST_SECONDS
                request = stream.hear(wire.Request)
                match request:
                    case wire.Connect():
                        stream.tell(self._connect(request, held))
                    case wire.Move():
                        self._move(request, stream)
                    case wire.Drop():
                        self._drop(request.id)
                        stream.deadline = time.monotonic() + wire.REQUEST_SECONDS
                        stream.tell(True)
                    case wire.OpenPort():
                        stream.tell(self._listen(request.host))
                    case wire.RecordEvent():
                        wire.record(request.event)
                        stream.tell(True)

    def _connect(self, request: wire.Connect, held: ExitStack) -> QueuePairAddress | str:
        """Make our end of a user's RDMA connection, which `held` keeps open. A text says why we cannot."""
        held.close()  # A user connects again only after its last connection has failed.
        try:
            connection = held.enter_context(closing(Connection(self._ports[request.nic])))
            connection.connect(request.address)
        except rdma.RdmaError as error:
            return f"at the owner: {error}"
        return connection.address

    def _move(self, move: wire.Move, stream: BlockingStream) -> None:
        """Send or receive a buffer's bytes over the user's socket."""
        stream.deadline = time.monotonic() + move.seconds
        with self._changed:
            entry = self._entries.get(move.id)
            if entry:
                is_inside = 0 <= move.offset <= move.offset + move.size <= entry.memory.size
                if not is_inside or (move.write and not entry.writable):
                    # A user checks this before it asks, so its BufferInfo must have been altered.
                    raise PermissionError
                entry.movers.add(stream.socket)
        if entry is None:
            stream.tell(False)
            return
        try:
            stream.tell(True)
            with entry.memory.part(move.offset, move.size).on_host(incoming=move.write) as view:
                if move.write:
                    stream.fill(view)
                else:
                    stream.send(view)
        finally:
            with self._changed:
                entry.movers.discard(stream.socket)
                self._changed.notify_all()
        stream.tell(True)

    def _drop(self, id: int) -> None:
        """End all access. The entry stays until nothing can touch its memory, so a second drop waits too."""
        with self._changed:
            entry = self._entries.get(id)
            if entry is None:
                return
            if entry.region:
                entry.region.close()

            def is_idle() -> bool:
                for sock in entry.movers:
                    cut(sock)
                return not entry.movers

            if not self._changed.wait_for(is_idle, wire.REQUEST_SECONDS):
                raise TimeoutError
            self._entries.pop(id, None)


_server: _BufferServer | None = None
_starting = threading.Lock()


def register(memory: Memory, writable: bool) -> wire.BufferInfo:
    """Make `memory` a buffer of this process. The first call starts the threads that serve them all."""
    global _server
    with _starting:
        if _server is None:
            _server = _BufferServer()
        server = _server
    return server.add(memory, writable)


def _forget() -> None:
    """A fork has none of the owner's threads or sockets. It starts its own if it makes a buffer."""
    global _server, _starting
    _server = None
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget)
