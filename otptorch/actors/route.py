"""How a process finds a mesh's actors: what it holds, and what it asks the controller's directory."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from inspect import Signature
from typing import Any

import msgspec
import trio

from otptorch.actors.address import DIAL_SECONDS, Address
from otptorch.actors.channel import Channel, dial
from otptorch.actors.parcel import Keyed
from otptorch.actors.place import identity
from otptorch.net.sockets import Unreachable

# How long a question is held for news. The caller then asks again, and so notices a supervisor's decision.
HOLD_SECONDS = 0.1

# By directory, for each tree that this process has met.
_keys: dict[str, bytes] = {}


class TreeClosed(Exception):
    pass


@dataclass(frozen=True)
class Contact(Keyed):
    """A tree's directory, and the key that all its processes share."""

    address: Address
    key: bytes = field(repr=False)

    def __post_init__(self) -> None:
        _keys.setdefault(self.address.name, self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return Contact, (self.address, self.key)

    def without_key(self) -> tuple[Any, ...]:
        return _with_known_key, (self.address,)

    async def dial(self) -> Channel:
        """A handle may be older than the tree's first cluster, so only the process knows the way there."""
        known = (contact.address for contact in given_contacts() if contact.address.name == self.address.name)
        address = next(known, self.address)
        try:
            return await dial(address, self.key)
        except Unreachable as error:
            # From afar a refusal may be a firewall's, and a tree that closes stops this process anyway.
            if isinstance(error.__cause__, ConnectionRefusedError) and not address.port:
                raise TreeClosed from None
            raise


def _with_known_key(address: Address) -> Contact:
    return Contact(address, _keys[address.name])


def given_contacts() -> list[Contact]:
    """What this process was told at its start, if it is on another host than its controller."""
    return [one for one in who.contacts if isinstance(one, Contact)] if (who := identity()) else []


@dataclass(frozen=True, repr=False)
class Route:
    """All that a process needs in order to call a mesh."""

    id: str
    path: str
    directory: Contact
    endpoints: Mapping[str, Signature]
    mailbox: int
    message_limit: int
    tcp: bool
    distributed: str | None
    patience: float


class Find(msgspec.Struct, tag=True):
    """Answered with Whereabouts."""

    mesh: str
    rank: int
    # The address that the caller has found dead, which the controller may not know yet.
    stale: Address | None
    hold: bool


class Whereabouts(msgspec.Struct):
    """With neither field, the actor is on its way."""

    address: Address | None = None
    gone: str = ""


class ExposeOwner(msgspec.Struct, tag=True):
    """Have a buffer's owner on the controller's machine listen where the asker reaches it.

    Answered with the host and port, or with None if the owner has ended.
    """

    host: str
    port: int
    key: bytes


class Watch(msgspec.Struct, tag=True):
    """More of these may follow. Each Ended that comes back is about some of the actors so named."""

    names: list[str]


# The seconds for which an answer that is on its way may still come, by the actor's name.
Ended = dict[str, float]
Question = Find | ExposeOwner | Watch

TREE_CLOSED = Whereabouts(gone="has stopped with its tree. Call it while the tree is open.")


async def ask(directory: Contact, question: Find | ExposeOwner, answer: Any) -> Any:
    """Raises TreeClosed, or Unreachable if another try may do better."""
    with closing(await directory.dial()) as channel, trio.move_on_after(DIAL_SECONDS):
        try:
            await channel.say(question)
            return await channel.hear(answer)
        except ConnectionError as error:
            raise Unreachable("the controller hung up") from error
    raise Unreachable("the controller did not answer")
