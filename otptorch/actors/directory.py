"""The controller's service that says where actors listen, and when they have ended. It carries no calls."""

import itertools
import secrets
import socket
import weakref
from contextlib import closing
from functools import partial

import trio

from otptorch.actors import buffer_user
from otptorch.actors.address import Address, listen, new_name
from otptorch.actors.channel import Channel
from otptorch.actors.listing import Listing
from otptorch.actors.route import (
    HOLD_SECONDS,
    Contact,
    Ended,
    ExposeOwner,
    Find,
    Question,
    Watch,
    Whereabouts,
)
from otptorch.actors.watch import LINGER_SECONDS
from otptorch.net import segments
from otptorch.net.accept import Admit, serve_in_tasks, stop_listening
from otptorch.net.sockets import is_loopback
from otptorch.runtime.host import Host
from otptorch.runtime.placement import Machine
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Node, Shared

_VISIT_SECONDS = 30.0
_ENDS_KEPT = 1 << 16


class _Subscriber:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self._news: Ended = {}
        self._has_news = trio.Event()

    def hear(self, name: str, seconds: float) -> None:
        if name in self.names:
            self.names.remove(name)
            self._news[name] = seconds
            self._has_news.set()

    async def tell(self, channel: Channel) -> None:
        while True:
            await self._has_news.wait()
            news, self._news, self._has_news = self._news, {}, trio.Event()
            await channel.say(news)


class Directory:
    """One for all of a tree's meshes. It opens a port only when a process starts on another host."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._name, self._key = new_name(), secrets.token_bytes(32)
        self._listings: weakref.WeakValueDictionary[str, Listing] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._contacts: dict[str, Contact] = {}
        self._subscribers: set[_Subscriber] = set()
        self._ended: Ended = {}
        self.contact = self._contact_at("")
        shared.service(Machine).contacts.append(self._contact_for)

    def add(self, node: Node) -> Listing:
        listing = Listing(f"{self._name}/{next(self._numbers)}", node)
        self._listings[listing.id] = listing
        return listing

    def bury(self, address: Address, host: Host) -> None:
        self._ended[address.name] = seconds = 0.0 if host.lost else LINGER_SECONDS
        if len(self._ended) > _ENDS_KEPT:
            del self._ended[next(iter(self._ended))]
        for subscriber in self._subscribers:
            subscriber.hear(address.name, seconds)

    def _contact_for(self, host: Host) -> Contact | None:
        return None if is_loopback(host.controller_address) else self._contact_at(host.controller_address)

    def _contact_at(self, host: str) -> Contact:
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
        with (
            sock,
            closing(Channel(sock, address, self._key, dialled=False)) as channel,
            trio.move_on_after(_VISIT_SECONDS) as visit,
        ):
            await channel.prove()
            admit()
            via = address.host or None
            match question := await channel.hear(Question):
                case Find():
                    await channel.say(await self._find(question, via))
                case ExposeOwner():
                    await channel.say(await buffer_user.expose_owner(question, via))
                case Watch():
                    visit.deadline = float("inf")  # Its keep-alive probes bound it now.
                    await self._subscribe(channel, question)

    async def _find(self, question: Find, via: str | None) -> Whereabouts:
        if (listing := self._listings.get(question.mesh)) is None:
            return Whereabouts(gone="has been removed from its tree. Get a new handle from the tree.")
        found = listing.find(question.rank, via)
        if question.hold and not found.gone and found.address in (None, question.stale):
            with trio.move_on_after(HOLD_SECONDS):
                await listing.changed.wait()
            return listing.find(question.rank, via)
        return found

    async def _subscribe(self, channel: Channel, watch: Watch) -> None:
        self._subscribers.add(subscriber := _Subscriber())
        try:
            with unwrapped():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(subscriber.tell, channel)
                    while True:
                        subscriber.names.update(watch.names)
                        for name in filter(self._ended.__contains__, watch.names):
                            subscriber.hear(name, self._ended[name])
                        watch = await channel.hear(Watch)
        finally:
            self._subscribers.remove(subscriber)
