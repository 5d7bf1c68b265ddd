"""The controller's service that says where actors listen, and when they have ended. It carries no calls.

A client connects, proves that it has the tree's key, and asks one question (see caller/route.py):

    Find           where is this actor? The answer may be held briefly, while the actor is on its way.
    ExposeOwner    make a buffer's owner listen where I can reach it
    Subscribe      tell me when these actors end. The connection stays open, and more names may follow.

An actor's name is never used again, so news of an end cannot be taken for news about its replacement.
"""

import itertools
import secrets
import socket
import weakref
from contextlib import closing
from functools import partial

import trio

from otptorch.actors.buffers.user import expose_owner
from otptorch.actors.caller.route import (
    HOLD_SECONDS,
    Contact,
    Ended,
    ExposeOwner,
    Find,
    Location,
    Question,
    Subscribe,
)
from otptorch.actors.caller.watch import LINGER_SECONDS
from otptorch.actors.control.listing import Listing
from otptorch.actors.transport.address import Address, listen, new_name
from otptorch.actors.transport.channel import CallChannel
from otptorch.net import segments
from otptorch.net.accept import Admit, serve_in_tasks, stop_listening
from otptorch.net.sockets import is_loopback
from otptorch.runtime.host import Host
from otptorch.runtime.placement import Machine
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Node, Shared

# How long a connection may last, unless it subscribes.
_QUESTION_SECONDS = 30.0
# A client may subscribe to an actor that has just ended, so we remember this many ends.
_ENDS_KEPT = 1 << 16


class _Subscriber:
    """One client's subscription: the actors that it waits to hear of, and the news not yet sent to it."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._news: Ended = {}
        self._has_news = trio.Event()

    def hear(self, name: str, seconds: float) -> None:
        if name in self.names:
            self.names.remove(name)
            self._news[name] = seconds
            self._has_news.set()

    async def tell(self, channel: CallChannel) -> None:
        while True:
            await self._has_news.wait()
            news = self._news
            self._news = {}
            self._has_news = trio.Event()
            await channel.say(news)


class Directory:
    """One for all of a tree's meshes. It opens a port only when a process starts on another host."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._name = new_name()
        self._key = secrets.token_bytes(32)
        self._listings: weakref.WeakValueDictionary[str, Listing] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        # How we are reached, by the address of ours that listens. The empty one is the Unix socket.
        self._contacts: dict[str, Contact] = {}
        self._subscribers: set[_Subscriber] = set()
        self._ended: Ended = {}
        self.contact = self._contact_at("")
        shared.service(Machine).contacts.append(self._contact_for)

    def add(self, node: Node) -> Listing:
        """Makes the listing of a new mesh. It stays in the directory for as long as someone holds it."""
        listing = Listing(f"{self._name}/{next(self._numbers)}", node)
        self._listings[listing.id] = listing
        return listing

    def listing(self, id: str) -> Listing | None:
        """None for a mesh that has been removed, or is another tree's."""
        return self._listings.get(id)

    def record_end(self, address: Address, host: Host) -> None:
        """Tells subscribers that the actor at `address` has ended."""
        seconds = LINGER_SECONDS
        if host.lost:
            # No answer can still be on its way from a lost host, so callers need not wait for one.
            seconds = 0.0
        self._ended[address.name] = seconds
        if len(self._ended) > _ENDS_KEPT:
            del self._ended[next(iter(self._ended))]
        for subscriber in self._subscribers:
            subscriber.hear(address.name, seconds)

    def _contact_for(self, host: Host) -> Contact | None:
        """How a process on that host reaches us, or None if it is on our own machine."""
        if is_loopback(host.controller_address):
            return None
        return self._contact_at(host.controller_address)

    def _contact_at(self, host: str) -> Contact:
        """Begins to listen on this address of ours, or for an empty one on the Unix socket."""
        if host not in self._contacts:
            listener, address = listen(self._name, host)
            self._contacts[host] = Contact(address, self._key)
            serve = partial(serve_in_tasks, listener, partial(self._answer, address), keep_open=True)
            self._shared.supervise("directory of actors", serve, clean_up=partial(self._close, listener))
        return self._contacts[host]

    def _close(self, listener: socket.socket) -> None:
        stop_listening(listener)
        segments.release_spares()

    async def _answer(self, address: Address, sock: socket.socket, admit: Admit) -> None:
        """Serve one connection to the listener at `address`."""
        with (
            sock,
            closing(CallChannel(sock, address, self._key, dialled=False)) as channel,
            trio.move_on_after(_QUESTION_SECONDS) as scope,
        ):
            await channel.prove()
            admit()
            via = address.host or None
            question = await channel.hear(Question)
            match question:
                case Find():
                    await channel.say(await self._find(question, via))
                case ExposeOwner():
                    await channel.say(await expose_owner(question, via))
                case Subscribe():
                    # A subscription has no deadline. Keep-alive probes end it if the subscriber is lost.
                    scope.deadline = float("inf")
                    await self._subscribe(channel, question)

    async def _find(self, question: Find, via: str | None) -> Location:
        """Answer a Find. If we know no better than the asker, and it will hold, wait briefly for news."""
        listing = self.listing(question.mesh)
        if listing is None:
            return Location(gone="has been removed from its tree. Get a new handle from the tree.")
        found = listing.find(question.rank, via)
        if question.hold and not found.gone and found.address in (None, question.stale):
            with trio.move_on_after(HOLD_SECONDS):
                await listing.changed.wait()
            return listing.find(question.rank, via)
        return found

    async def _subscribe(self, channel: CallChannel, request: Subscribe) -> None:
        """Serve a subscription until its connection ends. An actor that has ended already is news at once."""
        subscriber = _Subscriber()
        self._subscribers.add(subscriber)
        try:
            with unwrapped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(subscriber.tell, channel)
                    while True:
                        subscriber.names.update(request.names)
                        for name in filter(self._ended.__contains__, request.names):
                            subscriber.hear(name, self._ended[name])
                        request = await channel.hear(Subscribe)
        finally:
            self._subscribers.remove(subscriber)
