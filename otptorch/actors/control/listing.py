"""Where each of a mesh's actors listens now, as the controller knows it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import trio

from otptorch.actors.caller.route import TREE_CLOSED, Location
from otptorch.actors.transport.address import Address
from otptorch.net.sockets import is_loopback
from otptorch.runtime.member import Member
from otptorch.tree.node import Context, Node


@dataclass(frozen=True)
class Listen:
    """To an actor on the controller's machine: another host wants to call. It answers with its Address."""

    host: str


@dataclass
class _ListedActor:
    """A running actor, with its first address and those that it has `opened` for other hosts since."""

    member: Member
    address: Address
    opened: dict[str, Address] = field(default_factory=dict)


class Listing:
    """One mesh's part of the directory. Its handle keeps it alive."""

    def __init__(self, id: str, node: Node) -> None:
        self.id = id
        # Set and replaced whenever an actor gets an address.
        self.changed = trio.Event()
        self._entries: dict[int, _ListedActor] = {}
        self._node = node

    def publish(self, member: Member, address: Address) -> None:
        """Lists an actor that has become ready."""
        self._entries[member.rank or 0] = _ListedActor(member, address)
        self._announce()

    def extend(self, member: Member, address: Address) -> None:
        """Adds the address that an actor has opened in answer to Listen, unless it has been replaced."""
        entry = self._entries.get(member.rank or 0)
        if entry and entry.member is member:
            entry.opened[address.host] = address
            self._announce()

    def withdraw(self, member: Member) -> None:
        """Takes an actor off the list, so that new callers wait for its replacement."""
        self._entries.pop(member.rank or 0, None)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def pid(self, rank: int) -> int | None:
        entry = self._entries.get(rank)
        if entry is None:
            return None
        return entry.member.pid

    def find(self, rank: int, via: str | None) -> Location:
        """Where to call that actor. `via` is the controller's address at which another host asks."""
        entry = self._entries.get(rank)
        if entry is None:
            return self._absence(rank)
        if via is None or not is_loopback(entry.member.host.address):
            return Location(entry.address)
        # Another host wants an actor on our own machine, which may so far listen only on its Unix socket.
        if via not in entry.opened:
            entry.member.tell(Listen(via))
        return Location(entry.opened.get(via))

    def constructors_ahead_of(self, rank: int, constructing: Mapping[Member, Context]) -> list[Member]:
        """Which of the actors that are still in their constructors must finish before this one is up.

        That is the actor itself. If it has no process yet, it is those whose start its supervisor is waiting
        for, since a supervisor does one thing at a time.
        """
        if rank in self._entries:
            return []
        node = self._node_of(rank)
        if node.context:
            ours = (member for member, context in constructing.items() if context is node.context)
            return [member for member in ours if member.rank == rank]
        supervisor = next((above for above in _lineage(node) if above.context), None)
        return [member for member, context in constructing.items() if supervisor in _starters(context)]

    def _node_of(self, rank: int) -> Node:
        """An actor that restarts alone has a node of its own."""
        return self._node.children.get(str(rank), self._node)

    def _absence(self, rank: int) -> Location:
        """For an actor that is not listed: whether it is on its way, or gone for good."""
        node = self._node_of(rank)
        lineage = _lineage(node)
        root = lineage[-1].context
        if root is None or root.scope.cancel_called:
            return TREE_CLOSED
        # Only the nearest running node can bring the actor back, and it will not if it has nothing to do.
        nearest = next(above.context for above in lineage if above.context)
        if nearest in node.shared.busy or nearest.scope.cancel_called:
            return Location()
        last = ""
        if node.last_exit and node.last_exit.failed:
            last = f" ({node.last_exit})"
        return Location(gone=f"has stopped{last}, and no restart is due. Start it with restart_child.")


def _lineage(node: Node) -> list[Node]:
    """The node and those above it, up to the root."""
    lineage = [node]
    while lineage[-1].parent:
        lineage.append(lineage[-1].parent)
    return lineage


def _starters(context: Context) -> list[Node]:
    """The supervisors that are waiting for this attempt to start."""
    starters = []
    for child, parent in pairwise(_lineage(context.node)):
        if child.running:
            break
        starters.append(parent)
    return starters
