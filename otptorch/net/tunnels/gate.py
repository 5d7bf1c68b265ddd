"""The end of a tunnel that stands before a server."""

import socket

import trio

from otptorch.net.accept import Admit, serve_in_tasks
from otptorch.net.sockets import IpAndPort, connect, tune
from otptorch.net.streams import Stream
from otptorch.net.tunnels.dialling import GateRequest
from otptorch.net.tunnels.ident import IdentClient
from otptorch.net.tunnels.relay import Relay

_REQUESTS = {request.value: request for request in GateRequest}


class Gate:
    """Lets the job's connections through to `server`, by way of `relay`, and no others."""

    def __init__(self, server: IpAndPort, key: bytes, relay: Relay) -> None:
        self._server = server
        self._key = key
        self._relay = relay
        self._ident = IdentClient()

    async def serve(self, listener: socket.socket, *, strangers: int) -> None:
        """Admit connections until cancelled, and then close `listener`. Raises AddressTranslated."""
        await serve_in_tasks(listener, self._handle, strangers=strangers)

    async def _handle(self, sock: socket.socket, admit: Admit) -> None:
        """Admit an entrance or a host by its proof, and a bare client once its host has claimed it."""
        with sock:
            client = Stream(sock)
            own_address = sock.getsockname()[:2]
            # A client's own first byte is left unread. torch's store hangs up if it gets that byte alone.
            await trio.lowlevel.wait_readable(sock)
            first_byte = sock.recv(1, socket.MSG_PEEK)
            if not first_byte:
                return
            request = _REQUESTS.get(first_byte)
            if request:
                sock.recv(1)
                await client.prove(self._key, request.purpose(own_address), dialled=False)
            else:
                await self._ident.wait_until_claimed(sock.getpeername()[:2], own_address)
            admit()
            if request is GateRequest.IDENT:
                tune(sock)
                await self._ident.ask_over(client)
                return
            with await connect(self._server) as server:
                self._relay.join(sock, server)
