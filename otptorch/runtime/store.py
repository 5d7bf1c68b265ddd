"""The rendezvous store of one attempt, in a process of its own, as torchrun keeps it in its agent."""

import socket
import threading
from typing import NamedTuple

import trio

from otptorch.net.sockets import IpAndPort, listen
from otptorch.net.tunnels.gate import Gate
from otptorch.net.tunnels.relay import Relay
from otptorch.runtime.child import ignore_stop_signals, limit_files
from otptorch.runtime.link import Ready, current_link
from otptorch.runtime.tunnels import place_for_server
from otptorch.tree.exceptions import unwrapped

# Every rank of a job may connect in the same moment, and each is a stranger at first.
_STRANGERS_AT_ONCE = 4096


class StoreListens(NamedTuple):
    """What a store sends in Ready. One that is only for its own host has no `gate`."""

    port: int
    gate: IpAndPort | None


def serve_store(address: str, port: int, key: bytes) -> None:
    """Serve a TCPStore until the process is killed. From other hosts, only holders of `key` reach it."""
    ignore_stop_signals()
    limit_files(None)  # Through the gate, each client takes three descriptors.
    with place_for_server(address, port) as place:
        # Left to itself, TCPStore listens on every interface.
        listener = listen(place.host, place.port)
    port = listener.getsockname()[1]
    gate = place.gate.getsockname()[:2] if place.gate else None
    # The ranks can be started already, since the kernel holds their connections until we accept them.
    current_link().send(Ready(StoreListens(port, gate)))
    from torch.distributed import TCPStore

    # It serves on threads of its own, for as long as this name keeps it alive.
    _store = TCPStore(
        place.host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    if place.gate:
        trio.run(_serve_gate, place.gate, (place.host, port), key)
    else:
        threading.Event().wait()


async def _serve_gate(listener: socket.socket, store: IpAndPort, key: bytes) -> None:
    """Pass connections from the job's other hosts on to the store, which listens only on loopback."""
    relay = Relay()
    with unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(relay.run)
            await Gate(store, key, relay).serve(listener, strangers=_STRANGERS_AT_ONCE)
