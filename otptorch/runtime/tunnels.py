"""Tunnels as a supervised process uses them. See `net/tunnels` for what they are.

A process's agent serves its gates and entrances, since the user's code may hold the GIL for any time. The
process makes the listener, and passes it to the agent over a Unix socket. The agent serves it until that
socket closes, so no listener outlives its process. The controller has no part in this, and may come and go.
Only a store serves its own gate, because every rank of a job may connect to it.

An address on loopback needs neither a gate nor an entrance, so a local run has none.
"""

import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address

import msgspec
import trio

from otptorch.net.accept import HANDSHAKE_SECONDS, Admit, serve_in_tasks
from otptorch.net.frames import framed
from otptorch.net.sockets import IpAndPort, bracketed, check_reachable, cut, is_same_user, listen, listen_unix
from otptorch.net.streams import Stream
from otptorch.net.tunnels.entrance import Entrance
from otptorch.net.tunnels.gate import Gate
from otptorch.net.tunnels.relay import Relay
from otptorch.runtime.network import loopback
from otptorch.tree.exceptions import unwrapped

# It names the Unix socket of a process's agent.
_SERVICE_VARIABLE = "OTPTORCH_TUNNELS"
# A port that is free on the host's address may be taken on loopback.
_PORT_TRIES = 20
# Each takes one of the agent's descriptors. An entrance that is dropped dials again.
_STRANGERS_AT_ONCE = 512


class _ServeGate(msgspec.Struct, tag=True):
    """To the agent: pass connections that prove `key` on to the local `server`."""

    server: IpAndPort
    key: bytes


class _ServeEntrance(msgspec.Struct, tag=True):
    """To the agent: pass local connections on to `gate`, and prove `key` there."""

    gate: IpAndPort
    key: bytes


class _Redirect(msgspec.Struct, tag=True):
    """To the agent: the entrance is to lead to another gate from now on."""

    gate: IpAndPort


class TunnelService:
    """The agent's side. Each of its processes must be given `variables`."""

    def __init__(self) -> None:
        name = f"otptorch-tunnels-{secrets.token_hex(12)}"
        self.variables = {_SERVICE_VARIABLE: name}
        self._listener = listen_unix(name)
        self._relay = Relay()

    async def serve(self) -> None:
        """Runs until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._relay.run)
            await serve_in_tasks(self._listener, self._handle)

    async def _handle(self, sock: socket.socket, admit: Admit) -> None:
        """Take a listener from a process of our own user, and serve it until that process hangs up."""
        with sock, ExitStack() as owned:
            if not is_same_user(sock):
                return
            admit()
            owner = Stream(sock)
            await trio.lowlevel.wait_readable(sock)
            _, descriptors, _, _ = socket.recv_fds(sock, 1, 1)
            if not descriptors:  # The process has died already, or we have run out of descriptors.
                return
            listener = owned.enter_context(socket.socket(fileno=descriptors[0]))
            listener.set_inheritable(False)
            await self._serve_for(owner, listener)

    async def _serve_for(self, owner: Stream, listener: socket.socket) -> None:
        """Serve `listener` as its owner says, until the owner hangs up."""
        order = await owner.hear(_ServeGate | _ServeEntrance)
        with unwrapped():
            async with trio.open_nursery() as nursery:
                match order:
                    case _ServeGate(server, key):
                        serve = Gate(server, key, self._relay).serve
                        nursery.start_soon(partial(serve, listener, strangers=_STRANGERS_AT_ONCE))
                        await owner.receive()
                    case _ServeEntrance(gate, key):
                        entrance = Entrance(gate, key, self._relay)
                        nursery.start_soon(entrance.serve, listener)
                        with suppress(ConnectionError):
                            while True:
                                entrance.redirect((await owner.hear(_Redirect)).gate)
                nursery.cancel_scope.cancel()


class _ServedByAgent:
    """A listener that this process's agent serves, until `close` or until this object is dropped."""

    def __init__(self, listener: socket.socket, order: _ServeGate | _ServeEntrance) -> None:
        with listener, ExitStack() as on_failure:
            self._socket = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            self._socket.settimeout(HANDSHAKE_SECONDS)
            self._socket.connect(f"\0{os.environ[_SERVICE_VARIABLE]}")
            # Anyone may take the name of an agent that has died, and the order holds the key.
            if not is_same_user(self._socket):
                raise ConnectionRefusedError("this host's agent has gone")
            socket.send_fds(self._socket, [b"\0"], [listener.fileno()])
            self.tell(order)
            on_failure.pop_all()

    def tell(self, order: _ServeGate | _ServeEntrance | _Redirect) -> None:
        self._socket.sendall(framed(msgspec.msgpack.encode(order)))

    def close(self) -> None:
        cut(self._socket)
        self._socket.close()


@dataclass(frozen=True)
class ServerPlace:
    """Where a server is to listen, and the listener for its gate if it needs one."""

    host: str
    port: int
    gate: socket.socket | None = None


@contextmanager
def place_for_server(address: str, port: int) -> Iterator[ServerPlace]:
    """Find a place for a server that others are to reach at `address` and `port`. Bind it inside the block.

    With port 0, any free one will do. Raises OSError if `address` is not this host's, or the port is taken.
    """
    host = _resolved(address)
    check_reachable(host)  # The servers' own errors name no address.
    if ip_address(host).is_loopback:
        yield ServerPlace(host, port)
        return
    for tries_left in reversed(range(_PORT_TRIES)):
        gate = listen(host, port)
        place = ServerPlace(loopback(), gate.getsockname()[1], gate)
        try:
            reservation = _reserve(place.host, place.port)
            break
        except OSError as error:
            gate.close()
            if port or not tries_left:
                raise OSError(
                    f"Cannot listen on {place.host}, port {place.port} ({error.strerror}). Use a free port."
                ) from None
    with reservation, ExitStack() as on_failure:
        on_failure.enter_context(gate)
        yield place
        on_failure.pop_all()


def _reserve(host: str, port: int) -> socket.socket:
    """Keep the kernel from giving this port to anyone who asks for a free one. A server can still bind it."""
    with ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((host, port))
        on_failure.pop_all()
    return sock


def _resolved(host: str) -> str:
    """The IP address of a name. A client that is told "any address" connects to loopback."""
    try:
        ip = ip_address(socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror as error:
        raise OSError(f"Cannot find the address of {host} ({error.strerror}). Use an IP address.") from None
    if not ip.is_unspecified:
        return str(ip)
    return "127.0.0.1" if ip.version == 4 else "::1"


def _split(address: str) -> tuple[str, IpAndPort]:
    """The scheme of "host:port" or "http://host:port", with its slashes, and where that leads."""
    scheme, slashes, rest = address.rpartition("://")
    host, _, port = rest.rpartition(":")
    return scheme + slashes, (_resolved(host.strip("[]")), int(port))


class Tunnel:
    """This process's way to the gate at `remote`, which is "host:port" or "http://host:port".

    Clients connect to `address`, which has the same form, for as long as this object is kept and not closed.
    A server at `own_host`, or on loopback, is reached directly. Leave `own_host` out if the server may move.
    """

    def __init__(self, remote: str, key: bytes, own_host: str | None = None) -> None:
        self.remote = remote
        self.address = remote
        self._entrance: _ServedByAgent | None = None
        scheme, (host, port) = _split(remote)
        if ip_address(host).is_loopback:
            return
        local = loopback()
        if host != own_host:
            listener = listen(local)
            gate = host, port
            port = listener.getsockname()[1]
            self._entrance = _ServedByAgent(listener, _ServeEntrance(gate, key))
        self.address = f"{scheme}{bracketed(local)}:{port}"

    def redirect(self, remote: str) -> None:
        """Make `address` lead to a server that has moved. Raises ValueError if clients reach it directly."""
        if remote == self.remote:
            return
        if self._entrance is None:
            raise ValueError(f"Clients connect straight to {self.remote}, so it cannot move to {remote}.")
        _, gate = _split(remote)
        self._entrance.tell(_Redirect(gate))
        self.remote = remote

    def close(self) -> None:
        """Take no more clients. The connections that it carries go on until either end closes them."""
        if self._entrance:
            self._entrance.close()


class Tunnels:
    """The gates of a process's own servers, and its tunnels to others'. `host` is the process's address."""

    def __init__(self, host: str, key: bytes) -> None:
        self.host = host
        self._key = key
        self._gates: list[_ServedByAgent] = []
        self._tunnels: dict[str, Tunnel] = {}

    @contextmanager
    def behind_gate(self, port: int) -> Iterator[ServerPlace]:
        """Like `place_for_server`, and the agent then serves the gate."""
        with place_for_server(self.host, port) as place:
            yield place
        if place.gate:
            self._gates.append(_ServedByAgent(place.gate, _ServeGate((place.host, place.port), self._key)))

    def reach(self, role: str, remote: str) -> str:
        """The address at which this host reaches `remote`. It lasts until another server has that `role`."""
        tunnel = self._tunnels.get(role)
        if tunnel is None or tunnel.remote != remote:
            self._tunnels[role] = Tunnel(remote, self._key, self.host)
            if tunnel:
                tunnel.close()
        return self._tunnels[role].address

    def close(self) -> None:
        while self._gates:
            self._gates.pop().close()
        while self._tunnels:
            _, tunnel = self._tunnels.popitem()
            tunnel.close()
