"""The end of a tunnel that its clients connect to."""

import socket
from contextlib import closing

import trio

from otptorch.net.accept import Admit, serve_in_tasks
from otptorch.net.sockets import IpAndPort
from otptorch.net.tunnels.dialling import GateRequest, dial_gate
from otptorch.net.tunnels.owners import is_own_users
from otptorch.net.tunnels.relay import Relay

# How many clients may be waiting for the gate. An entrance serves one rank, which needs only a few.
_DIALS_AT_ONCE = 256


class Entrance:
    """Has `relay` lead each client to `gate`. To a client, a gate that is gone is a server that hangs up.

    It lends the key to its clients, so they must belong to this process's user.
    """

    def __init__(self, gate: IpAndPort, key: bytes, relay: Relay) -> None:
        self._gate = gate
        self._key = key
        self._relay = relay
        # The connections to the gate that are being made, which `redirect` calls off.
        self._dials: set[trio.CancelScope] = set()

    async def serve(self, listener: socket.socket) -> None:
        """Take clients until cancelled, and then close `listener`."""
        await serve_in_tasks(listener, self._handle)

    def redirect(self, gate: IpAndPort) -> None:
        """Lead to another gate. Present connections end, since the old one's host may never answer."""
        self._gate = gate
        self._relay.cut(self)
        for dial in self._dials:
            dial.cancel()

    async def _handle(self, sock: socket.socket, admit: Admit) -> None:
        with sock, trio.CancelScope() as dial:
            is_ours = is_own_users(sock.getpeername()[:2], sock.getsockname()[:2])
            if not is_ours or len(self._dials) >= _DIALS_AT_ONCE:
                return
            admit()
            self._dials.add(dial)
            try:
                with closing(await dial_gate(self._gate, self._key, GateRequest.CARRY)) as gate:
                    if not dial.cancel_called:
                        self._relay.join(sock, gate.socket, owner=self)
            finally:
                self._dials.remove(dial)
