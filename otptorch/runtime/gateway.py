"""Where agents on other hosts dial in: TLS with a key made for this run, then their allocation's token."""

import hashlib
import os
import secrets
import socket
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
import trio

from otptorch.native import linux
from otptorch.runtime.child import limit_files
from otptorch.runtime.credentials import GREETING_SECONDS, Credentials, Greeting, Reply, hear, software, tell
from otptorch.runtime.frames import FrameError
from otptorch.runtime.host import Host
from otptorch.runtime.store import listen
from otptorch.runtime.streams import Stream
from otptorch.tree.node import Shared

# Connections that have proved nothing yet. Past this the oldest goes, so idlers cannot keep an agent out.
_STRANGERS_AT_ONCE = 512


def _identity() -> tuple[str, ssl.SSLContext]:
    """A new certificate, and a context that holds its key. The key never touches a disk."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=otptorch")
    now, pem = datetime.now(UTC), serialization.Encoding.PEM
    span = timedelta(days=3650)  # Both ways, so that a host's wrong clock does no harm.
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), x509.random_serial_number(), now - span, now + span
    )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(pem)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    with os.fdopen(linux.memfd_create(b"otptorch-key"), "wb", buffering=0) as file:
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        file.write(certificate + secret)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return certificate.decode(), context


@dataclass(eq=False)
class Ticket:
    """Admits the agents of one allocation, each once, for as long as that allocation lives."""

    places: int
    lease: float
    # It gets each new agent's host, and must serve it.
    arrived: Callable[[Host], None]
    mismatched: Callable[[str], None]
    hosts: dict[str, Host] = field(default_factory=dict)

    def refusal(self, greeting: Greeting) -> str:
        if greeting.software != software():
            why = f"a host has {greeting.software}, and the controller {software()}. Install the same on both"
            self.mismatched(why)
            return why
        if greeting.renews:
            known = self.hosts.get(greeting.agent)
            return "" if known and not known.lost else "this host has been given up"
        return "" if len(self.hosts) < self.places else "this allocation has all its hosts"


class Gateway:
    """A service of the tree. It listens nowhere until a cluster is used."""

    def __init__(self, shared: Shared) -> None:
        # Where other hosts reach this one.
        self.address: str | None = None
        self._shared = shared
        self._ports: dict[tuple[str, int], int] = {}
        self._identity: tuple[str, ssl.SSLContext] | None = None
        # By the token's hash, so that the time of a look-up tells nothing about a token.
        self._tickets: dict[bytes, Ticket] = {}
        self._strangers: dict[trio.CancelScope, None] = {}

    @contextmanager
    def admitting(
        self, ticket: Ticket, address: str, port: int, interface: str | None
    ) -> Iterator[Credentials]:
        self._identity = certificate, context = self._identity or _identity()
        if (address, port) not in self._ports:
            (listener := listen(address, port)).setblocking(False)
            self._ports[address, port] = listener.getsockname()[1]
            self.address = self.address or address
            limit_files(None)  # A connection for each host.
            self._shared.spawn(self._accept, listener, context)
        token = secrets.token_urlsafe(32)
        self._tickets[key := _hash(token)] = ticket
        try:
            yield Credentials(address, self._ports[address, port], certificate, token, interface)
        finally:
            del self._tickets[key]

    async def _accept(self, listener: socket.socket, context: ssl.SSLContext) -> None:
        with listener:
            async with trio.open_nursery() as nursery:
                while True:
                    try:
                        await trio.lowlevel.wait_readable(listener)
                        stream = Stream(listener.accept()[0])
                    except OSError:  # Out of descriptors, or the peer has gone already.
                        self._drop_oldest()
                        await trio.sleep(0.01)
                        continue
                    if len(self._strangers) >= _STRANGERS_AT_ONCE:
                        self._drop_oldest()
                    self._strangers[scope := trio.move_on_after(GREETING_SECONDS)] = None
                    nursery.start_soon(self._greet, stream, context, scope)

    def _drop_oldest(self) -> None:
        if oldest := next(iter(self._strangers), None):
            del self._strangers[oldest]
            oldest.cancel()

    async def _greet(self, stream: Stream, context: ssl.SSLContext, scope: trio.CancelScope) -> None:
        is_kept = False
        try:
            with scope, suppress(OSError, FrameError, msgspec.DecodeError):
                await stream.start_tls(context, server_side=True)
                is_kept = await self._admit(stream, stream.socket.getsockname()[0])
        finally:
            self._strangers.pop(scope, None)
            if not is_kept:
                stream.close()

    async def _admit(self, stream: Stream, own_address: str) -> bool:
        try:
            greeting = msgspec.json.decode(await hear(stream), type=Greeting)
        except (RecursionError, UnicodeError):
            return False
        ticket = self._tickets.get(key := _hash(greeting.token))
        refusal = ticket.refusal(greeting) if ticket else "this allocation has ended"
        await tell(stream, Reply(refusal))
        if refusal or not ticket or key not in self._tickets or ticket.refusal(greeting):
            return False
        if greeting.renews:
            ticket.hosts[greeting.agent].renew_lease()
            return False
        ticket.hosts[greeting.agent] = host = Host(stream, controller_address=own_address, lease=ticket.lease)
        ticket.arrived(host)
        return True


def _hash(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
