"""Running a mesh's processes: as one Group, or as one Group for each actor, under a supervisor's rules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import trio

from otptorch.actors.address import Address
from otptorch.actors.directory import Directory
from otptorch.actors.listing import Listing
from otptorch.actors.serve import Drain, Leaving
from otptorch.journal.events import BufferConnected
from otptorch.runtime import link, wire
from otptorch.runtime.group import Group, Store
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild, ProcessHandle
from otptorch.runtime.program import Program
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context, Handle, Node
from otptorch.tree.policy import Decision, GiveUp
from otptorch.tree.server import Server
from otptorch.tree.supervisor import Supervisor


@dataclass(frozen=True)
class Cast:
    """The processes of one live mesh."""

    program: Program
    size: int
    listing: Listing


class ActorGroup(Group):
    """One attempt of all of a mesh's actors, or with `only`, of one of them."""

    def __init__(self, context: Context, cast: Cast, *, only: int | None = None, store: Store | None = None):
        super().__init__(context, cast.program, size=cast.size, only=only, store=store)
        self._listing = cast.listing

    def heard(self, member: Member, message: object) -> None:
        match message:
            case link.Ready(address):
                self._listing.publish(member, address)
            case Address():
                self._listing.extend(member, message)
            case BufferConnected():
                member.emit(message)
            case Leaving() | wire.Ended():
                self._listing.withdraw(member)
                self.finish()  # Even if it left of its own accord: callers would wait for it in vain.
        if isinstance(message, wire.Ended) and member.ready:
            self.context.shared.service(Directory).bury(member.ready.value, member.host)

    async def drain(self) -> None:
        """Half the grace is for the mailboxes. The rest is for SIGTERM and the clean-up."""
        self.ending()
        serving = [member for member in self.members if member.ready and member.alive]
        for member in serving:
            member.told_to_stop = True
            member.tell(Drain())
        with trio.move_on_after(self.grace / 2):
            for member in serving:
                await member.ended.wait()

    def ending(self) -> None:
        for member in self.members:
            self._listing.withdraw(member)


@dataclass(frozen=True, eq=False)
class _Seat(ProcessChild):
    cast: Cast
    rank: int

    @property
    def labels(self) -> Mapping[str, int]:
        return {"rank": self.rank}

    def make_handle(self, node: Node) -> Handle:
        return ProcessHandle(node)

    async def run(self, context: Context) -> Exit:
        context.server = group = ActorGroup(context, self.cast, only=self.rank)
        return await group.run()


def supervisor_of(context: Context) -> Server | None:
    above = context.node.parent.context if context.node.parent else None
    return above.server if above and isinstance(above.server, Server) else None


async def run_one_for_one(context: Context, cast: Cast) -> Exit:
    mesh, parent = context.node.spec, supervisor_of(context)
    rules = parent.spec if parent else Supervisor(mesh.name)

    def decide(exit: Exit) -> Decision | GiveUp | None:
        # Its author knows the mesh by name. The culprit says which actor it was.
        return rules.decide(replace(exit, path=context.path)) if rules.decide else None

    seats = [
        _Seat(
            str(rank),
            cast,
            rank,
            restart=mesh.restart,
            significant=mesh.restart != "permanent",
            shutdown=mesh.shutdown,
            start_timeout=mesh.start_timeout,
        )
        for rank in range(cast.size)
    ]
    spec = Supervisor(
        mesh.name,
        seats,
        max_restarts=rules.max_restarts,
        within=rules.within,
        backoff=rules.backoff,
        decide=decide,
        auto_shutdown="all_significant",
    )
    server = Server(spec, context, context.allocation, together=True, spent=parent.spent if parent else None)
    outcome = await server.run(None)
    if outcome.reason == "gave_up":  # A transient mesh that gave up would count as finished.
        context.outcome = outcome = replace(outcome, reason="crash")
    return outcome
