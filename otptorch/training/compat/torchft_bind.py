"""torchft 0.2.0: a Manager and an HTTPTransport listen on every interface, and admit anyone.

Each makes its server in its constructor, which takes no address to bind. Here they go behind gates.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import torchft.manager
from torchft._torchft import ManagerClient, ManagerServer
from torchft.checkpointing import http_transport

from otptorch.net.sockets import bracketed
from otptorch.runtime.tunnels import Tunnels


@contextmanager
def manager_behind_gate(tunnels: Tunnels, store: str) -> Iterator[None]:
    """Construct a Manager inside this. It offers its peers `store`, whichever its own ranks meet at."""

    def serve(*, bind: str, **options: Any) -> Any:
        with tunnels.behind_gate(int(bind.rpartition(":")[2])) as place:
            options.update(hostname=bracketed(tunnels.host), store_addr=store)
            return ManagerServer(bind=f"{bracketed(place.host)}:{place.port}", **options)

    def connect(address: str, **options: Any) -> Any:
        return ManagerClient(tunnels.reach("own Manager", address), **options)

    module = torchft.manager
    before = module.ManagerServer, module.ManagerClient
    module.ManagerServer, module.ManagerClient = serve, connect
    try:
        yield
    finally:
        module.ManagerServer, module.ManagerClient = before


class _GatedHttpServer(ThreadingHTTPServer):
    """An HTTPTransport's server, which peers reach only through a gate. It closes `tunnels` when it shuts
    down.
    """

    request_queue_size = socket.SOMAXCONN

    def __init__(self, tunnels: Tunnels, handler: Any) -> None:
        self.tunnels = tunnels
        with tunnels.behind_gate(0) as place:
            if ":" in place.host:
                self.address_family = socket.AF_INET6
            super().__init__((place.host, place.port), handler)

    def shutdown(self) -> None:
        super().shutdown()
        self.tunnels.close()
        self.server_close()


def confine_http_transports(new_tunnels: Callable[[], Tunnels]) -> None:
    """Put every HTTPTransport behind a gate, and have it reach its donors through tunnels.

    Our Manager replaces one that it is given, but that listens until then, and a script may use one itself.
    """
    transport = http_transport.HTTPTransport
    receive = transport.recv_checkpoint

    def address(self: Any) -> str:
        return f"http://{bracketed(self._server.tunnels.host)}:{self._server.server_port}/checkpoint/"

    def recv_checkpoint(self: Any, src_rank: int, metadata: str, *args: Any, **kwargs: Any) -> Any:
        url = urlsplit(metadata)
        nearby = url._replace(netloc=self._server.tunnels.reach("donor", url.netloc))
        return receive(self, src_rank, nearby.geturl(), *args, **kwargs)

    http_transport._IPv6HTTPServer = lambda _, handler: _GatedHttpServer(new_tunnels(), handler)
    transport.address = address
    transport.recv_checkpoint = recv_checkpoint
