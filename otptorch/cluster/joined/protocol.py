"""What a host's launcher and the controller say to each other.

1. They start TLS, with a certificate that the controller has just made and the host cannot check.
2. Each proves that it has the user's secret. The proofs cover that certificate, so they fail if anyone stands
   between the two. Nothing else is read or sent before this.
3. The host sends a HostOffer. The answer is `wire.Welcome` or Farewell.
4. For each allocation that the host is in, the controller sends StartAgent. That agent dials the gateway,
   like one that a scheduler has started, and ends with its allocation.
5. The controller's Farewell ends the launcher.
"""

import hashlib

import msgspec

from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.credentials import Credentials

OFFER_LIMIT = 8 << 20


class HostOffer(msgspec.Struct, frozen=True):
    """A host, as its launcher describes it. It is JSON, so that any two versions can compare their terms."""

    # What must be the same on all hosts, by the name that the user knows it by, such as "--nnodes".
    terms: dict[str, str]
    name: str
    # Its place among the hosts, or None to take any.
    node_rank: int | None
    procs: int
    cwd: str
    sys_path: list[str]
    # What it is to run, pickled. See HostLauncher.command.
    command: bytes
    is_controller: bool = False


class StartAgent(wire.Message):
    """Start an agent with these credentials, once the last one has ended."""

    credentials: Credentials


class Farewell(wire.Message):
    """The launcher is to say `why`, and exit with this status."""

    status: int
    why: str


class Leaving(wire.Message):
    """The launcher has got this signal. It exits once its ranks have had the signal and their grace."""

    signum: int


ToLauncher = wire.Ping | wire.Welcome | StartAgent | Farewell
FromLauncher = wire.Ping | Leaving


async def prove_secret(stream: Stream, secret: bytes, certificate: bytes, *, dialled: bool) -> None:
    """Raises PermissionError if the other end has another secret, or another view of the `certificate`."""
    purpose = b"joining " + hashlib.sha256(certificate).digest()
    await stream.prove(secret, purpose, dialled=dialled)
