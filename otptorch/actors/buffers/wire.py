"""What the owner of an RDMA buffer and its users say to each other. None of it is a pickle."""

import os
from dataclasses import dataclass, field

import msgspec

from otptorch.actors.caller.route import Contact
from otptorch.actors.current import current_actor, identity
from otptorch.journal.events import BufferConnected
from otptorch.native.rdma_connection import QueuePairAddress, Remote
from otptorch.runtime.link import current_link

# What the proofs of a connection to an owner cover. See `net/proof.py`.
PURPOSE = b"buffers"
# The time allowed for a request or an answer that moves none of a buffer's bytes.
REQUEST_SECONDS = 10.0


@dataclass(frozen=True)
class OwnerAddress:
    """Where a process serves its buffers. Only those who were handed one of them have the key."""

    name: str
    host: str
    port: int
    key: bytes = field(repr=False)
    # If the owner is on another host than the controller: the directory that will say when the owner is lost,
    # and the owner's name there.
    watch: tuple[Contact, str] | None = None


@dataclass(frozen=True)
class BufferInfo:
    """All that a user needs in order to reach one buffer. It is what an RdmaBuffer pickles."""

    owner: OwnerAddress
    id: int
    size: int
    writable: bool
    # Either the owner's port and the place that it gave the buffer, or the reason why there is none.
    nic: str = ""
    remote: Remote | None = None
    why_not: str = ""


class Connect(msgspec.Struct, tag=True):
    """Answered with the owner's QueuePairAddress, or with the reason why it has none."""

    nic: str
    address: QueuePairAddress


class Move(msgspec.Struct, tag=True):
    """Answered with whether the buffer exists. If so, the bytes follow, and then another True."""

    id: int
    offset: int
    size: int
    write: bool
    seconds: float


class Drop(msgspec.Struct, tag=True):
    """Answered with True, once nothing can touch the buffer's memory any more."""

    id: int


class OpenPort(msgspec.Struct, tag=True):
    """From the controller, to an owner on its machine: listen on this address too. Answered with the port."""

    host: str


class RecordEvent(msgspec.Struct, tag=True):
    """From a user that has no way of its own to the journal."""

    event: BufferConnected


Request = Connect | Move | Drop | OpenPort | RecordEvent


def own_name() -> str:
    """This process, as the journal and errors name it."""
    actor = identity()
    if actor:
        return actor.path
    return f"process {os.getpid()}"


def record(event: BufferConnected) -> bool:
    """Send an event to the journal, and say whether this process could. Only an actor can."""
    if current_actor.mesh is None:
        return False
    current_link().send(event)
    return True
