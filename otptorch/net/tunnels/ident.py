"""Asking a host whose connection it is, as the ident protocol of RFC 1413 does, but with a proof.

MASTER_ADDR and MASTER_PORT cannot name an entrance. Scripts start servers of their own at MASTER_ADDR, so it
must be the first host's real address. And any program may read the two, so no client can be changed.

So each other host of a replica keeps a proven connection to the store's gate. When a client comes from that
host's address, the gate sends the port that it came from. The host asks its kernel, and sends the port back
if the job's user holds that connection.
"""

from collections import defaultdict
from contextlib import closing, suppress

import trio

from otptorch.net.sockets import IpAndPort
from otptorch.net.streams import Stream
from otptorch.net.tunnels.dialling import GateRequest, dial_gate
from otptorch.net.tunnels.owners import is_own_users

_REDIAL_SECONDS = 0.1


class AddressTranslated(RuntimeError):
    """A host's connections reach a gate from another address, so the host cannot tell which are its own."""


class IdentClient:
    """A gate's side, which asks the hosts about the clients that come from them."""

    def __init__(self) -> None:
        # The connections that wait to be claimed, by where they come from.
        self._unclaimed: dict[IpAndPort, trio.Event] = {}
        # What wakes the task of each host that answers, by its address. Several agents may share one.
        self._wakers: defaultdict[str, set[trio.MemorySendChannel[None]]] = defaultdict(set)

    async def wait_until_claimed(self, client: IpAndPort, gate: IpAndPort) -> None:
        """Wait until a host claims `client` for the job's user.

        For a stranger this never returns, so the caller's cancel scope must bound it.
        """
        if client[0] == gate[0] and is_own_users(client, gate):
            return
        claimed = trio.Event()
        self._unclaimed[client] = claimed
        for waker in self._wakers.get(client[0], ()):
            with suppress(trio.WouldBlock):  # It has been woken already.
                waker.send_nowait(None)
        try:
            await claimed.wait()
        finally:
            # A later connection may have come from the same port, once this one had ended.
            if self._unclaimed.get(client) is claimed:
                del self._unclaimed[client]

    async def ask_over(self, stream: Stream) -> None:
        """Ask the host at the other end about its clients, as they come. Raises OSError once it has gone."""
        host = stream.socket.getpeername()[0]
        its_own_view = await stream.hear(str)
        if its_own_view != host:
            raise AddressTranslated(
                f"Connections from {its_own_view} reach the store as if from {host}, so it cannot tell the "
                "job's from a stranger's. Use a network with no address translation or proxy between hosts."
            )
        waker, wakings = trio.open_memory_channel[None](1)
        self._wakers[host].add(waker)
        asked: set[trio.Event] = set()
        try:
            while True:
                waiting = {port: claimed for (ip, port), claimed in self._unclaimed.items() if ip == host}
                new = [port for port, claimed in waiting.items() if claimed not in asked]
                asked = set(waiting.values())
                if new:
                    await stream.tell(new)
                    for port in waiting.keys() & await stream.hear(list[int]):
                        waiting[port].set()
                await wakings.receive()
        finally:
            self._wakers[host].remove(waker)


async def answer_ident(gate: IpAndPort, key: bytes) -> None:
    """A host's side: claim the connections of this process's user, until the gate has gone."""
    while True:
        try:
            stream = await dial_gate(gate, key, GateRequest.IDENT)
        except OSError:
            return
        with closing(stream), suppress(OSError):
            await _answer(stream, gate)
        # A gate may drop a connection just before it has read the proof, to make room. The next dial tells.
        await trio.sleep(_REDIAL_SECONDS)


async def _answer(stream: Stream, gate: IpAndPort) -> None:
    host = stream.socket.getsockname()[0]
    await stream.tell(host)
    while True:
        ours = []
        for port in await stream.hear(list[int]):
            if is_own_users((host, port), gate):
                ours.append(port)
            await trio.lowlevel.checkpoint()
        await stream.tell(ours)
