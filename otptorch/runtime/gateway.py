"""Where agents on other hosts dial in: TLS with a key made for this run, then their allocation's token.

Other listeners use the proof in `net/proof.py`, which needs a key at both ends and encrypts nothing. An
agent's connection is how keys and the user's code get to a host, so it needs TLS.
"""

import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import msgspec

from otptorch.net.accept import Admit, serve_in_tasks, stop_listening
from otptorch.net.frames import FrameError
from otptorch.net.sockets import listen
from otptorch.net.streams import Stream
from otptorch.runtime.child import limit_files
from otptorch.runtime.credentials import Credentials, Greeting, Reply, hear, software, tell, token_digest
from otptorch.runtime.host import Host
from otptorch.runtime.identity import new_identity
from otptorch.tree.node import Shared

# More than other listeners allow, because all the hosts of a large job dial at once.
STRANGERS_AT_ONCE = 512


@dataclass(eq=False)
class Ticket:
    """Admits the agents of one allocation, each once, for as long as that allocation lives."""

    host_count: int
    lease: float
    # This is called with each new agent's host, and must serve it.
    on_host: Callable[[Host], None]
    # This is called with the reason if an agent runs another version of otptorch or of Python.
    on_mismatch: Callable[[str], None]
    # The hosts that have been admitted, by the names that their agents gave themselves.
    hosts: dict[str, Host] = field(default_factory=dict)

    def refusal(self, greeting: Greeting) -> str:
        """Why this agent may not join or renew its lease, or nothing if it may."""
        if greeting.software != software():
            why = f"a host has {greeting.software}, and the controller {software()}. Install the same on both"
            self.on_mismatch(why)
            return why
        if greeting.renews:
            known = self.hosts.get(greeting.agent)
            if known and not known.lost:
                return ""
            return "this host has been given up"
        if len(self.hosts) < self.host_count:
            return ""
        return "this allocation has all its hosts"


class Gateway:
    """A service of the tree, which owns the listeners for agents. It has none until a cluster is used."""

    def __init__(self, shared: Shared) -> None:
        # Where other hosts reach this one.
        self.address: str | None = None
        self._shared = shared
        # For each address and port that was asked for, the port that we have. They differ if 0 was asked for.
        self._ports: dict[tuple[str, int], int] = {}
        self._identity: tuple[str, ssl.SSLContext] | None = None
        # By the token's hash, so that the time of a look-up tells nothing about a token.
        self._tickets: dict[bytes, Ticket] = {}

    @contextmanager
    def admitting(
        self, ticket: Ticket, address: str, port: int, interface: str | None
    ) -> Iterator[Credentials]:
        """Within the block, admit agents that have the credentials that this yields.

        The first use of an address and port starts a listener there, which lasts as long as the tree.
        """
        self._identity = self._identity or new_identity()
        certificate, context = self._identity
        if (address, port) not in self._ports:
            listener = listen(address, port)
            self._ports[address, port] = listener.getsockname()[1]
            self.address = self.address or address
            limit_files(None)  # Each host takes a descriptor, so we raise the limit as far as it goes.
            serve = partial(serve_in_tasks, strangers=STRANGERS_AT_ONCE, keep_open=True)
            greet = partial(self._greet, context)
            self._shared.supervise(
                "gateway", serve, listener, greet, clean_up=partial(stop_listening, listener)
            )
        token = secrets.token_urlsafe(32)
        key = token_digest(token)
        self._tickets[key] = ticket
        try:
            yield Credentials(address, self._ports[address, port], certificate, token, interface)
        finally:
            del self._tickets[key]

    async def _greet(self, context: ssl.SSLContext, sock: socket.socket, admit: Admit) -> None:
        """Do the handshake with one stranger, and close its socket unless it has become a host.

        `admit` would lift the limit on a handshake's time. It is not needed, since a `Host` takes the
        connection over.
        """
        with ExitStack() as unless_kept:
            unless_kept.callback(sock.close)
            stream = Stream(sock)
            unless_kept.callback(stream.close)
            with suppress(FrameError, msgspec.DecodeError):
                await stream.start_tls(context, server_side=True)
                if await self._admit(stream, stream.socket.getsockname()[0]):
                    unless_kept.pop_all()

    async def _admit(self, stream: Stream, own_address: str) -> bool:
        """Read a greeting and answer it. Returns True if a new host now owns the stream."""
        try:
            greeting = msgspec.json.decode(await hear(stream), type=Greeting)
        except (RecursionError, UnicodeError):
            return False
        key = token_digest(greeting.token)
        ticket = self._tickets.get(key)
        refusal = ticket.refusal(greeting) if ticket else "this allocation has ended"
        await tell(stream, Reply(refusal))
        if refusal or not ticket:
            return False
        # While we replied, the allocation may have ended, or another agent may have taken the last place.
        if key not in self._tickets or ticket.refusal(greeting):
            return False
        if greeting.renews:
            ticket.hosts[greeting.agent].renew_lease()
            return False
        host = Host(stream, controller_address=own_address, lease=ticket.lease)
        ticket.hosts[greeting.agent] = host
        ticket.on_host(host)
        return True
