"""How a process finds a mesh's actors: what it holds, and what it asks the controller's directory."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any

import msgspec
import trio

from otptorch.actors.current import identity
from otptorch.actors.transport.address import DIAL_SECONDS, Address
from otptorch.actors.transport.channel import CallChannel, dial
from otptorch.actors.transport.packing import HoldsKey
from otptorch.net.sockets import Unreachable

# How long a question is held for news. The caller then asks again, and so notices a supervisor's decision.
HOLD_SECONDS = 0.1

# The key of each tree that this process has met, by the name of its directory.
_keys: dict[str, bytes] = {}


class TreeClosed(Exception):
    """The tree's directory no longer listens."""


@dataclass(frozen=True)
class Contact(HoldsKey):
    """A tree's directory, and the key that all its processes share."""

    address: Address
    key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        _keys.setdefault(self.address.name, self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Contact, (self.address, self.key)

    def without_key(self) -> tuple[Any, ...]:
        return _with_known_key, (self.address,)

    async def dial(self) -> CallChannel:
        """Connects to the directory. Raises TreeClosed or Unreachable.

        A handle may be older than its tree's first cluster, and hold only a Unix address. So we prefer the
        address that this process was given at its start.
        """
        known = (contact.address for contact in given_contacts() if contact.address.name == self.address.name)
        address = next(known, self.address)
        try:
            return await dial(address, self.key)
        except Unreachable as error:
            # Only a Unix socket's refusal proves that the tree has closed. Over TCP it may be a firewall's,
            # and a tree that closes stops its processes on other hosts anyway.
            if isinstance(error.__cause__, ConnectionRefusedError) and not address.port:
                raise TreeClosed from None
            raise


def _with_known_key(address: Address) -> Contact:
    """Unpickles a Contact that was sent without its key."""
    return Contact(address, _keys[address.name])


def given_contacts() -> list[Contact]:
    """What this process was told at its start, if it is on another host than its controller."""
    process = identity()
    if process is None:
        return []
    return [contact for contact in process.contacts if isinstance(contact, Contact)]


@dataclass(frozen=True, repr=False)
class Route:
    """All that a process needs in order to call a mesh."""

    # Names the mesh in its tree's directory. It lasts across the mesh's restarts.
    id: str
    path: str
    directory: Contact
    endpoints: Mapping[str, Signature]
    mailbox: int
    message_limit: int
    tcp: bool
    distributed: str | None
    # How long a call waits for an actor that is not running: the mesh's start_timeout.
    patience: float


class Find(msgspec.Struct, tag=True):
    """Asks where an actor listens. It is answered with a Location."""

    mesh: str
    rank: int
    # The address that the caller has found dead, which the controller may not know yet.
    stale: Address | None
    # Whether the directory should wait a moment for news, if it has no better address than that.
    hold: bool


class Location(msgspec.Struct):
    """An actor's `address`, or the words that say why it is `gone`. With neither, it is on its way."""

    address: Address | None = None
    gone: str = ""


class ExposeOwner(msgspec.Struct, tag=True):
    """Have a buffer's owner on the controller's machine listen where the asker reaches it.

    Answered with the host and port, or with None if the owner has ended.
    """

    host: str
    port: int
    key: bytes


class Subscribe(msgspec.Struct, tag=True):
    """Asks to hear when these actors end. More of these may follow, and each answer is an Ended."""

    names: list[str]


# The seconds for which an answer that is on its way may still come, by the actor's name.
Ended = dict[str, float]
Question = Find | ExposeOwner | Subscribe

TREE_CLOSED = Location(gone="has stopped with its tree. Call it while the tree is open.")


async def ask(directory: Contact, question: Find | ExposeOwner, answer: Any) -> Any:
    """Puts one question, and returns a value of the type `answer`.

    Raises TreeClosed, or Unreachable if another try may do better.
    """
    with closing(await directory.dial()) as channel, trio.move_on_after(DIAL_SECONDS):
        try:
            await channel.say(question)
            return await channel.hear(answer)
        except ConnectionError as error:
            raise Unreachable("the controller hung up") from error
    raise Unreachable("the controller did not answer")
