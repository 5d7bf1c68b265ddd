"""How a connection to a gate opens."""

from contextlib import ExitStack
from enum import Enum

import trio

from otptorch.net.accept import HANDSHAKE_SECONDS
from otptorch.net.sockets import IpAndPort, connect, tune
from otptorch.net.streams import Stream

# TorchFT waits as long for a connection of its own.
_DIAL_SECONDS = 60.0
_REDIAL_SECONDS = 0.1


class GateRequest(Enum):
    """The first byte that is sent to a gate. No client of a store, gRPC or HTTP begins with one of these."""

    CARRY = b"\xf0"
    IDENT = b"\xf1"

    def purpose(self, gate: IpAndPort) -> bytes:
        """What the proofs cover.

        They name the gate, or whoever took the port of a dead one could pass them on to a live one.
        """
        return self.value + f"gate {gate[0]} {gate[1]}".encode()


async def dial_gate(gate: IpAndPort, key: bytes, request: GateRequest) -> Stream:
    """Connect and exchange proofs. A cut in the network, or a flood of strangers at the gate, is waited out.

    Raises ConnectionRefusedError if nothing listens there, PermissionError if what does has another key, and
    TimeoutError after a minute.
    """
    with trio.move_on_after(_DIAL_SECONDS):
        while True:
            try:
                with trio.move_on_after(HANDSHAKE_SECONDS):
                    return await _dial_once(gate, key, request)
            except (ConnectionRefusedError, PermissionError):
                raise
            except OSError:
                await trio.sleep(_REDIAL_SECONDS)
    raise TimeoutError(f"{gate[0]}, port {gate[1]}, did not answer within {_DIAL_SECONDS:g} s")


async def _dial_once(gate: IpAndPort, key: bytes, request: GateRequest) -> Stream:
    with ExitStack() as on_failure:
        stream = Stream(on_failure.enter_context(await connect(gate)))
        tune(stream.socket)
        await stream.send(request.value)
        await stream.prove(key, request.purpose(gate), dialled=True)
        on_failure.pop_all()
    return stream
