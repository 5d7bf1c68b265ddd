"""Where each actor listens now. The controller keeps this, and a caller asks only when it has to connect."""

import itertools
import secrets
import socket
import weakref
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from inspect import Signature

import msgspec
import trio

from otptorch.actors import segments
from otptorch.actors.channel import Address, Channel, Kind, dial, listen, next_frame
from otptorch.actors.parcel import Parcel
from otptorch.tree.node import Node, Shared

# How long a question is held for news. The caller then asks again, and so notices a supervisor's decision.
_HOLD_SECONDS = 0.1
_VISIT_SECONDS = 30.0


@dataclass(frozen=True, repr=False)
class Route:
    """All that a process needs in order to call a mesh. It holds the tree's key, so it is never shown."""

    id: str
    path: str
    directory: Address
    key: bytes
    endpoints: Mapping[str, Signature]
    mailbox: int
    message_limit: int
    tcp: bool
    distributed: str | None
    patience: float


class Whereabouts(msgspec.Struct):
    """With neither field, the actor is on its way."""

    address: Address | None = None
    gone: str = ""


_TREE_CLOSED = Whereabouts(gone="has stopped with its tree. Call it while the tree is open.")


class _Question(msgspec.Struct):
    mesh: str
    rank: int
    # The address that the caller has found dead, which the controller may not know yet.
    stale: Address | None
    hold: bool


class Listing:
    """One mesh's entry. Its handle keeps it alive."""

    def __init__(self, id: str, node: Node) -> None:
        self.id = id
        self.addresses: dict[int, Address] = {}
        self.pids: dict[int, int | None] = {}
        self.changed = trio.Event()
        self._node = node

    def publish(self, rank: int, address: Address, pid: int | None) -> None:
        self.addresses[rank], self.pids[rank] = address, pid
        self.changed.set()
        self.changed = trio.Event()

    def withdraw(self, rank: int) -> None:
        self.addresses.pop(rank, None)
        self.pids.pop(rank, None)

    def find(self, rank: int) -> Whereabouts:
        if address := self.addresses.get(rank):
            return Whereabouts(address)
        node = self._node.children.get(str(rank), self._node)
        lineage = [node]
        while parent := lineage[-1].parent:
            lineage.append(parent)
        if (root := lineage[-1].context) is None or root.scope.cancel_called:
            return _TREE_CLOSED
        # Only the nearest one that runs can bring it back, and not if that has nothing left to do.
        nearest = next(above.context for above in lineage if above.context)
        if nearest in node.shared.busy or nearest.scope.cancel_called:
            return Whereabouts()
        last = f" ({node.last_exit})" if node.last_exit and node.last_exit.failed else ""
        return Whereabouts(gone=f"has stopped{last}, and no restart is due. Start it with restart_child.")


class Directory:
    """A service of the tree: one listener for all its meshes."""

    def __init__(self, shared: Shared) -> None:
        self.key = secrets.token_bytes(32)
        self._listener, self.address = listen(tcp=False)
        self._listings: weakref.WeakValueDictionary[str, Listing] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        shared.spawn(self._serve)

    def add(self, node: Node) -> Listing:
        listing = Listing(f"{self.address.name}/{next(self._numbers)}", node)
        self._listings[listing.id] = listing
        return listing

    async def _serve(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                while True:
                    await trio.lowlevel.wait_readable(self._listener)
                    try:
                        nursery.start_soon(self._answer, self._listener.accept()[0])
                    except OSError:  # Out of descriptors. The caller stays in the backlog meanwhile.
                        await trio.sleep(_HOLD_SECONDS)
        finally:
            with suppress(OSError):  # A fork of the controller may hold it too.
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
            segments.release_spares()

    async def _answer(self, sock: socket.socket) -> None:
        with sock, suppress(OSError), trio.move_on_after(_VISIT_SECONDS):
            channel = Channel(sock, self.address, self.key, dialled=False)
            question = msgspec.msgpack.decode((await next_frame(channel)).payload, type=_Question)
            channel.send(Kind.VALUE, 0, _encode(await self._find(question)))

    async def _find(self, question: _Question) -> Whereabouts:
        if (listing := self._listings.get(question.mesh)) is None:
            return Whereabouts(gone="has been removed from its tree. Get a new handle from the tree.")
        found = listing.find(question.rank)
        if question.hold and not found.gone and found.address in (None, question.stale):
            with trio.move_on_after(_HOLD_SECONDS):
                await listing.changed.wait()
        return listing.find(question.rank)


def _encode(message: _Question | Whereabouts) -> Parcel:
    data = msgspec.msgpack.encode(message)
    return Parcel(len(data), data)


async def look_up(route: Route, rank: int, stale: Address | None, *, hold: bool) -> Whereabouts:
    try:
        with closing(await dial(route.directory, route.key)) as channel:
            channel.send(Kind.CALL, 0, _encode(_Question(route.id, rank, stale, hold)))
            return msgspec.msgpack.decode((await next_frame(channel)).payload, type=Whereabouts)
    except ConnectionRefusedError:
        return _TREE_CLOSED
    except (ConnectionError, BlockingIOError):  # Cut short, or its backlog is full: the next try will tell.
        await trio.sleep(_HOLD_SECONDS)
        return Whereabouts()
