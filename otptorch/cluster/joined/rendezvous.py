"""The controller's listener for launchers, and its list of those that have joined.

A launcher that has joined is *free*, until an allocation takes it, and again once that has ended. It is
*leaving* after a signal, and *gone* when its connection has ended. Neither of those is taken again, but the
same host may join anew at any time.
"""

import socket
import ssl
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial

import msgspec
import trio

from otptorch.cluster.joined.protocol import (
    OFFER_LIMIT,
    Farewell,
    FromLauncher,
    HostOffer,
    Leaving,
    ToLauncher,
    prove_secret,
)
from otptorch.net.accept import Admit, serve_in_tasks, stop_listening
from otptorch.net.frames import FrameError
from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.child import limit_files
from otptorch.runtime.connection import LeasedConnection
from otptorch.runtime.credentials import hear
from otptorch.runtime.gateway import STRANGERS_AT_ONCE
from otptorch.runtime.host import Host
from otptorch.runtime.identity import new_identity
from otptorch.tree.changes import Changes
from otptorch.tree.node import Shared

# A launcher's lease is this many of its agent's.
# An agent's connection can outlast three leases of silence, and its launcher's must not end before that.
_LEASES = 4
_FAREWELL_SECONDS = 5.0


class JoinedLauncher:
    """One host's `otptorch launch`, as the controller sees it."""

    def __init__(self, offer: HostOffer, stream: Stream) -> None:
        self.offer = offer
        self.connection = LeasedConnection[FromLauncher, ToLauncher](
            stream, msgspec.msgpack.Decoder(FromLauncher).decode
        )
        self.is_taken = False
        # While it is taken, its agent's host, once that has dialled.
        self.host: Host | None = None
        # False once it is leaving or gone.
        self.is_staying = True
        # Cancelling this ends the connection. A launcher that still lives then joins again.
        self.scope = trio.CancelScope()

    def send_away(self, status: int, why: str) -> None:
        """Have the launcher show its user `why`, and exit with this status."""
        self.is_staying = False
        self.connection.send(Farewell(status, why))
        # It hangs up first, so that our closing cannot overtake the message.
        self.scope.deadline = trio.current_time() + _FAREWELL_SECONDS

    def drop(self) -> None:
        """Hang up. If the launcher still lives, it joins again."""
        self.is_staying = False
        self.scope.cancel()


class Rendezvous:
    """Admits, on `listener`, the launchers that prove `secret` and whose terms are `terms`."""

    def __init__(
        self, listener: socket.socket, secret: bytes, terms: Mapping[str, str], lease: float
    ) -> None:
        self.address: tuple[str, int] = listener.getsockname()[:2]
        # In the order in which they joined.
        self.launchers: list[JoinedLauncher] = []
        self._listener = listener
        self._secret = secret
        self._terms = terms
        self._lease = _LEASES * lease
        self._is_finished = False
        self.changes = Changes()

    def start(self, shared: Shared) -> None:
        """Begin to admit launchers, as a service of the tree."""
        certificate, context = new_identity()
        limit_files(None)  # Each host takes two descriptors.
        greet = partial(self._greet, context, ssl.PEM_cert_to_DER_cert(certificate))
        serve = partial(serve_in_tasks, strangers=STRANGERS_AT_ONCE, keep_open=True)
        shared.supervise(
            "rendezvous", serve, self._listener, greet, clean_up=partial(stop_listening, self._listener)
        )

    async def finish(self, status: int, why: str) -> None:
        """Have every launcher exit with this status, and wait a bounded time for them to hang up."""
        self._is_finished = True
        for launcher in self.launchers:
            launcher.send_away(status, why)
        await self.changes.until(lambda: not self.launchers)

    async def _greet(
        self, context: ssl.SSLContext, certificate: bytes, sock: socket.socket, admit: Admit
    ) -> None:
        """Let a stranger prove the secret and make its offer, and then serve it."""
        with sock, closing(Stream(sock)) as stream, suppress(FrameError, msgspec.DecodeError):
            await stream.start_tls(context, server_side=True)
            await prove_secret(stream, self._secret, certificate, dialled=False)
            offer = msgspec.json.decode(await hear(stream, OFFER_LIMIT), type=HostOffer)
            # One that comes now belongs to the next job on this port. It finds no welcome, and dials again.
            if not self._is_finished:
                admit()
                await self._serve(JoinedLauncher(offer, stream))

    async def _serve(self, launcher: JoinedLauncher) -> None:
        """Welcome or refuse a launcher, and keep it listed until its connection ends."""
        refusal = self._refusal(launcher.offer)
        if refusal:
            launcher.send_away(2, refusal)
        else:
            self._replace_earlier(launcher.offer)
            launcher.connection.set_lease(self._lease)
            launcher.connection.send(wire.Welcome(self._lease))
        self.launchers.append(launcher)
        self.changes.notify()
        try:
            with launcher.scope:
                await launcher.connection.serve(partial(self._hear, launcher))
        finally:
            launcher.is_staying = False
            self.launchers.remove(launcher)
            self.changes.notify()

    def _refusal(self, offer: HostOffer) -> str:
        """Why this host's command cannot belong to the job, or nothing if it can."""
        for name, ours in self._terms.items():
            theirs = offer.terms.get(name)
            if theirs != ours:
                return (
                    f"This host has {name} {theirs}, and the controller {ours}. Make them the same, "
                    "or if these are two jobs, give each its own port."
                )
        return ""

    def _replace_earlier(self, offer: HostOffer) -> None:
        """Send away any earlier launcher with this offer's node rank, since it may have died unnoticed."""
        if offer.node_rank is None:
            return
        for earlier in self.launchers:
            if earlier.is_staying and earlier.offer.node_rank == offer.node_rank:
                earlier.send_away(
                    2,
                    f"{offer.name} has --node-rank {offer.node_rank} too. Give each host its own.",
                )

    def _hear(self, launcher: JoinedLauncher, message: FromLauncher) -> None:
        if isinstance(message, Leaving):
            launcher.is_staying = False
            if launcher.host:
                launcher.host.warn(message.signum)
            self.changes.notify()
