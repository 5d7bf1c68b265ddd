"""Where each of a mesh's actors listens now, as the controller knows it."""

from dataclasses import dataclass, field

import trio

from otptorch.actors.address import Address
from otptorch.actors.route import TREE_CLOSED, Whereabouts
from otptorch.net.sockets import is_loopback
from otptorch.runtime.member import Member
from otptorch.tree.node import Node


@dataclass(frozen=True)
class Listen:
    """To an actor on the controller's machine: another host wants to call. It answers with its Address."""

    host: str


@dataclass
class _Entry:
    member: Member
    address: Address
    opened: dict[str, Address] = field(default_factory=dict)


class Listing:
    """One mesh's part of the directory. Its handle keeps it alive."""

    def __init__(self, id: str, node: Node) -> None:
        self.id = id
        self.changed = trio.Event()
        self._entries: dict[int, _Entry] = {}
        self._node = node

    def publish(self, member: Member, address: Address) -> None:
        self._entries[member.rank or 0] = _Entry(member, address)
        self._announce()

    def extend(self, member: Member, address: Address) -> None:
        if (entry := self._entries.get(member.rank or 0)) and entry.member is member:
            entry.opened[address.host] = address
            self._announce()

    def withdraw(self, member: Member) -> None:
        self._entries.pop(member.rank or 0, None)

    def _announce(self) -> None:
        self.changed.set()
        self.changed = trio.Event()

    def pid(self, rank: int) -> int | None:
        return entry.member.pid if (entry := self._entries.get(rank)) else None

    def find(self, rank: int, via: str | None) -> Whereabouts:
        """`via` is the controller's address at which another host asks."""
        if (entry := self._entries.get(rank)) is None:
            return self._absence(rank)
        if via is None or not is_loopback(entry.member.host.address):
            return Whereabouts(entry.address)
        if via not in entry.opened:
            entry.member.tell(Listen(via))
        return Whereabouts(entry.opened.get(via))

    def _absence(self, rank: int) -> Whereabouts:
        node = self._node.children.get(str(rank), self._node)
        lineage = [node]
        while parent := lineage[-1].parent:
            lineage.append(parent)
        if (root := lineage[-1].context) is None or root.scope.cancel_called:
            return TREE_CLOSED
        # Only the nearest one that runs can bring it back, and not if that has nothing left to do.
        nearest = next(above.context for above in lineage if above.context)
        if nearest in node.shared.busy or nearest.scope.cancel_called:
            return Whereabouts()
        last = f" ({node.last_exit})" if node.last_exit and node.last_exit.failed else ""
        return Whereabouts(gone=f"has stopped{last}, and no restart is due. Start it with restart_child.")
