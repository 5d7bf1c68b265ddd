"""How an agent and its controller know each other. It is JSON, so that any two versions can read it."""

import hashlib
import ssl
import sys
from functools import cache
from importlib.metadata import version

import msgspec

from otptorch.net.frames import HEADER, framed, payload_size
from otptorch.net.streams import Stream
from otptorch.runtime import wire

# All that is read from a peer before it has proved anything.
GREETING_LIMIT = 4096


class Credentials(msgspec.Struct, frozen=True):
    """What the agents of one allocation need in order to find their controller, and be let in."""

    address: str
    port: int
    # The controller's own, made for this run. An agent trusts no other.
    certificate: str
    token: str
    # The network interface that the user chose for collectives, if any.
    interface: str | None = None
    # The address at which other hosts reach this agent's, if the user chose one. It outranks `interface`.
    own_address: str | None = None


class Greeting(msgspec.Struct):
    """An agent's first message on each connection to the gateway. The answer is Reply."""

    token: str
    software: str
    # Names the agent, so that it can come back to renew its lease.
    agent: str
    # Whether the agent has a connection already, and this one only shows that it still lives.
    renews: bool = False


class Reply(msgspec.Struct):
    """The gateway's answer to a Greeting. An empty `refusal` lets the agent in."""

    refusal: str = ""


@cache
def software() -> str:
    """What must be equal on both sides. Pickled functions load only in the Python that made them."""
    python = f"Python {sys.version_info.major}.{sys.version_info.minor}"
    return f"otptorch {version('otptorch')} (protocol {wire.PROTOCOL}) on {python}"


def token_digest(token: str) -> bytes:
    """What stands for a token wherever the token itself must not be given away."""
    return hashlib.sha256(token.encode()).digest()


def trusting(certificate: str) -> ssl.SSLContext:
    """A TLS context for an agent, which trusts this certificate of its controller's and no other."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.load_verify_locations(cadata=certificate)
    return context


async def tell(stream: Stream, message: msgspec.Struct) -> None:
    """Send one message of a handshake, as a frame of JSON."""
    await stream.send(framed(msgspec.json.encode(message)))


async def hear(stream: Stream, limit: int = GREETING_LIMIT) -> bytes:
    """Receive one frame of a handshake. Raises FrameError if it is over `limit`.

    It reads not a byte more, since what follows belongs to whoever gets the stream next.
    """
    header = await stream.receive_exactly(HEADER.size)
    return await stream.receive_exactly(payload_size(header, limit))
