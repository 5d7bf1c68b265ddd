"""Running a mesh's processes: as one Group, or as one Group for each actor, under a supervisor's rules."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import trio

from otptorch.actors.control.directory import Directory
from otptorch.actors.control.listing import Listing
from otptorch.actors.deadlock.detector import DeadlockDetector
from otptorch.actors.deadlock.messages import ConfirmWait, WaitReport
from otptorch.actors.serving.serve import ActorEnding, DrainMailbox
from otptorch.actors.transport.address import Address
from otptorch.journal.events import BufferConnected
from otptorch.runtime import link, wire
from otptorch.runtime.group import Group, Store
from otptorch.runtime.member import Member
from otptorch.runtime.process import ProcessChild, ProcessHandle
from otptorch.runtime.program import Program
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context, Handle, Node
from otptorch.tree.policy import Decision, GiveUp
from otptorch.tree.server import Server, SupervisorSpec
from otptorch.tree.supervisor import Supervisor


@dataclass(frozen=True)
class LiveMesh:
    """What every attempt of a mesh's actors shares: their program, their number and their listing."""

    program: Program
    size: int
    listing: Listing


class ActorGroup(Group):
    """One attempt of all of a mesh's actors, or with `only`, of one of them."""

    # Callers find an actor through the controller's directory, so a new controller starts it anew.
    can_be_inherited = False

    def __init__(
        self, context: Context, mesh: LiveMesh, *, only: int | None = None, store: Store | None = None
    ):
        super().__init__(context, mesh.program, size=mesh.size, only=only, store=store)
        self._listing = mesh.listing
        self._detector = context.shared.service(DeadlockDetector)

    def heard(self, member: Member, message: object) -> None:
        """Keeps the listing in step with what the actors and their agents report."""
        match message:
            case link.Ready(address):
                self._listing.publish(member, address)
            case Address():
                self._listing.extend(member, message)
            case BufferConnected():
                member.emit(message)
            case WaitReport() | ConfirmWait():
                self._detector.hear(member, self.context, message)
            case ActorEnding() | wire.Ended():
                self._listing.withdraw(member)
                # The group ends even if this actor left of its own accord, or its callers would wait in vain.
                self.finish()
        if isinstance(message, wire.Ended):
            self._detector.forget(member)
            if member.ready:
                self.context.shared.service(Directory).record_end(member.ready.value, member.host)

    async def drain(self) -> None:
        """Let the actors empty their mailboxes, for half the grace. The rest is for their clean-up."""
        self.ending()
        serving = [member for member in self.members if member.ready and member.alive]
        for member in serving:
            member.told_to_stop = True
            member.tell(DrainMailbox())
        with trio.move_on_after(self.grace / 2):
            for member in serving:
                await member.ended.wait()

    def ending(self) -> None:
        """Take the actors off the list, so that new callers wait for their replacements."""
        for member in self.members:
            self._listing.withdraw(member)


@dataclass(frozen=True, eq=False)
class _ActorChild(ProcessChild):
    """One actor as a child of its own, so that it can restart alone."""

    mesh: LiveMesh
    rank: int

    @property
    def labels(self) -> Mapping[str, int]:
        return {"rank": self.rank}

    def make_handle(self, node: Node) -> Handle:
        return ProcessHandle(node)

    async def run(self, context: Context) -> Exit:
        group = ActorGroup(context, self.mesh, only=self.rank)
        context.server = group
        return await group.run()


def supervisor_of(context: Context) -> Server | None:
    """The running supervisor directly above, or None for the root."""
    parent = context.node.parent
    if parent and parent.context and isinstance(parent.context.server, Server):
        return parent.context.server
    return None


async def run_one_for_one(context: Context, mesh: LiveMesh) -> Exit:
    """Runs the actors under a hidden supervisor, which has the rules and the budget of the mesh's own."""
    spec = context.node.spec
    parent = supervisor_of(context)
    rules: SupervisorSpec = Supervisor(spec.name)
    budget = None
    if parent:
        rules = parent.spec
        budget = parent.budget

    def decide(exit: Exit) -> Decision | GiveUp | None:
        if not rules.decide:
            return None
        # The user's `decide` knows the mesh by its name. The exit's culprit still says which actor it was.
        return rules.decide(replace(exit, path=context.path))

    children = [
        _ActorChild(
            str(rank),
            mesh,
            rank,
            restart=spec.restart,
            significant=spec.restart != "permanent",
            shutdown=spec.shutdown,
            start_timeout=spec.start_timeout,
        )
        for rank in range(mesh.size)
    ]
    supervisor = Supervisor(
        spec.name,
        children,
        max_restarts=rules.max_restarts,
        within=rules.within,
        backoff=rules.backoff,
        decide=decide,
        auto_shutdown="all_significant",
    )
    server = Server(supervisor, context, context.allocation, together=True, budget=budget)
    outcome = await server.run(None)
    if outcome.reason == "gave_up":
        # We report a crash, because a transient mesh that gave up would count as finished.
        outcome = replace(outcome, reason="crash")
        context.outcome = outcome
    return outcome
