"""One attempt of processes that start together and stop together.

A Process, a Command, a mesh of actors and a replica's ranks are all a Group, with different hooks. An attempt
goes through these states, in order:

- Starting: it waits for hosts, starts its store if it has one, and then every member.
- Running, until a member fails, all have ended, a host is preempted, or its supervisor stops it.
- Draining, if it was preempted or stopped: the members get time to finish their work.
- Blaming, if a member failed: it finds the one that failed first-hand.
- Stopping: each member gets the stop signal, and SIGKILL once the grace is over.

When `run` returns, every member is dead, or reported as unkillable. An attempt reports one incident at most.
"""

import math
import secrets
import signal
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from otptorch.journal.causes import Cause, Hung, Party, Preempted, Unkillable, cause_of
from otptorch.journal.events import ChildExited, ChildStarted, Event, Incident
from otptorch.runtime import link, wire
from otptorch.runtime.blame import is_secondhand
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.member import Member
from otptorch.runtime.placement import Machine, hosts_for
from otptorch.runtime.program import Program, pack
from otptorch.runtime.store import StoreListens, serve_store
from otptorch.runtime.takeover.succession import Succession
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import Exit
from otptorch.tree.node import Context, Shared
from otptorch.tree.timeouts import move_on_after_awake

# How long the real culprit may take to show itself after a victim has failed.
_BLAME_SECONDS = 3.0


@dataclass(frozen=True)
class Store:
    """Give the group a new torch.distributed store for each attempt, and torchrun's variables."""

    address: str | None = None
    port: int = 0
    # What another group must prove in order to use the store.
    key: bytes = field(default_factory=secrets.token_bytes, repr=False)


@dataclass
class RankStart:
    """What one member is about to be started with."""

    member: Member
    program: Program
    env: dict[str, str]


class RankHook:
    """A service of the tree. `adjust` may change the starts of each group that has a store, in rank order."""

    def __init__(self, shared: Shared) -> None:
        self.adjust: Callable[[Sequence[RankStart]], None] = lambda starts: None


class Group:
    """Runs one attempt. Subclasses override `environment`, `prepare`, `heard`, `drain`, `ending` and
    `report`.

    Without `size`, there is one member. With it, members are ranks, spread evenly over the hosts, and `only`
    runs a single one of them. Hosts that have launchers of their own each say how many ranks they run.

    In a resumed attempt, the members are those that an earlier controller has started, and `inherited` has
    what their agents have kept. They exist at once, but nothing is heard from them before `prepare` is over.
    """

    # False if its processes depend on something that is lost with the controller. They are then restarted.
    can_be_inherited = True

    def __init__(
        self,
        context: Context,
        program: Program,
        *,
        size: int | None = None,
        only: int | None = None,
        store: Store | None = None,
    ) -> None:
        self.context = context
        self.program = program
        self.members: list[Member] = []
        # The members that have yet to be ready, and those that have yet to end. Whether there are any is
        # asked after each such message, and a search of all members would cost the square of their number.
        self._not_ready: set[Member] = set()
        self._not_ended: set[Member] = set()
        # How the members will be stopped. `drain` and `ending` may change both.
        self.grace = context.node.spec.shutdown
        self.stop_signal: int = signal.SIGTERM
        # Stacks to put in the incident, by path. Whoever finds that the group hangs fills this in.
        self.stacks: dict[str, str] = {}
        self._size = size
        self._only = only
        self._store = store
        self._store_member: Member | None = None
        self._store_env: dict[str, str] = {}
        self._hosts: Sequence[Host] = ()
        # For each rank, the number of its host and its local rank there.
        self._places: list[tuple[int, int]] = []
        # For each host, how many ranks it has.
        self._ranks_on_host: list[int] = []
        # An ordered set, with the first failure first.
        self._failed: dict[Member, None] = {}
        # Why the attempt ends, if that is no member's fault.
        self._refusal: Cause | None = None
        # Cancelling this ends the attempt, with no drain.
        self._over = trio.CancelScope()
        self._preempted = trio.Event()
        # Each message from a member sets this, for `_until`.
        self._news = trio.Event()
        # Members that are still handling an exception of their own, and may be the real culprits.
        self._unwinding: dict[Member, Cause] = {}
        self.inherited: dict[Member, wire.Survivor] = {}
        self._inherit()

    def _inherit(self) -> None:
        """Take the processes that an earlier controller has left for this attempt, if there are any."""
        processes = self.context.shared.service(Succession).take_processes(self.context)
        for host, survivor in sorted(processes, key=lambda each: each.survivor.label.rank or 0):
            label = survivor.label
            member = Member(self.context, host, label.path, label.rank, self._hear)
            member.group_size = label.group_size
            self.inherited[member] = survivor
            if self._store and label.rank is None:
                member.inherit(survivor, Program(echo=False))
                self._store_member = member
            else:
                member.inherit(survivor, self.program)
                self._add_member(member)

    def _add_member(self, member: Member) -> None:
        self.members.append(member)
        if not member.ready:
            self._not_ready.add(member)
        if not member.ended.is_set():
            self._not_ended.add(member)

    def _hand_over_members(self) -> list[Member]:
        """Return the members, and from now on have none."""
        members = self.members
        self.members = []
        self._not_ready.clear()
        self._not_ended.clear()
        return members

    def _catch_up(self) -> None:
        """Let the inherited members be heard, beginning with what they did while they had no controller.

        Those that have ended meanwhile are heard in the order of their ends, so that the right one is blamed.
        Those that were stopped through no fault of theirs come last, as the victims of any that has failed.
        """
        inherited, self.inherited = self.inherited, {}
        if not inherited:
            return
        for member in self.members:
            start = self.context.shared.past.latest(ChildStarted, member.path)
            if start is None or start.pid != member.pid:
                self._announce(member)
        self.context.started(host=self.members[0].host.name, pid=self.members[0].pid)

        def turn(member: Member) -> tuple[bool, float]:
            return inherited[member].is_innocent, inherited[member].ended_at or math.inf

        for member in sorted(inherited, key=turn):
            member.told_to_stop = inherited[member].is_innocent and self.has_failed
            member.catch_up(inherited[member])
            if member.cause:  # It may live still, and have nothing to say.
                self.fail(member, member.cause)

    @property
    def _group_size(self) -> int:
        """How many processes a later controller must find to adopt the group, or 0 if it may not."""
        if not self.can_be_inherited:
            return 0
        members = 1 if self._has_one_member else len(self._places)
        return members + bool(self._store)

    @property
    def _has_one_member(self) -> bool:
        """Whether the child is a single process, and not a set of ranks, which may also be of one."""
        return self._size is None or self._only is not None

    def environment(self, rank: int) -> dict[str, str]:
        """Variables for one rank, set after the fork."""
        if not self._store_env:
            return {}
        size = len(self._places)
        host, local_rank = self._places[rank]
        numbers = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": self._ranks_on_host[host],
            "GROUP_RANK": host,
            "GROUP_WORLD_SIZE": len(self._ranks_on_host),
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": size,
            "TORCHELASTIC_RESTART_COUNT": self.context.attempt - 1,
        }
        return {name: str(number) for name, number in numbers.items()} | self._store_env

    async def prepare(self) -> None:
        """Runs before any member is started. It may `fail` the attempt."""

    def resume(self) -> None:
        """Journal what inherited members have missed. Whoever holds up `prepare` for them calls it."""

    def heard(self, member: Member, message: object) -> None:
        """A member said something, or ended (`wire.Ended`)."""

    async def drain(self) -> None:
        """Let the members finish their work before a stop. The time comes out of their grace."""

    def ending(self) -> None:
        """The attempt is over, and its processes are about to be stopped."""

    def report(self, incident: Incident) -> None:
        """Journal the failure that ended this attempt."""
        self.context.emit(incident)

    def fail(self, member: Member, cause: Cause) -> None:
        """End the attempt, for a failure that the member did not report itself."""
        member.cause = member.cause or cause
        self._failed.setdefault(member)
        self._over.cancel()

    @property
    def has_failed(self) -> bool:
        return bool(self._failed)

    @property
    def are_all_ready(self) -> bool:
        return not self._not_ready

    @property
    def have_all_ended(self) -> bool:
        return not self._not_ended

    @property
    def is_running(self) -> bool:
        """Every member has started, and nothing has begun to end the attempt."""
        is_ending = self._over.cancel_called or self._preempted.is_set() or self.context.scope.cancel_called
        are_all_alive = len(self._not_ended) == len(self.members)
        return bool(self.members) and self.are_all_ready and are_all_alive and not is_ending

    @property
    def launchers_signal(self) -> int:
        """The signal that is stopping the controller or the launcher of one of the hosts, or else SIGTERM."""
        received = [
            self.context.shared.service(Machine).stopped_by,
            *(host.warned_by for host in self._hosts),
        ]
        return next(filter(None, received), signal.SIGTERM)

    def adopt(self, other: "Group") -> None:
        """Before `run`: take the processes of a running group on the same hosts, in place of starting any."""
        for member in other._hand_over_members():
            self._add_member(member)
        self._store_member = other._store_member
        other._store_member = None
        for member in filter(None, [self._store_member, *self.members]):
            member.group_size = len(self.members) + bool(self._store_member)
        if self._store_member:
            self._store_member.move(self.context, self._hear, echo=False)
        for member in self.members:
            member.emit(ChildExited("normal", None))  # This closes the record under its old path.
            member.move(self.context, self._hear, echo=self.program.echo)
            self._announce(member)
        other.finish()

    def finish(self) -> None:
        """End the attempt as if its members had returned."""
        self._over.cancel()

    def preempt(self) -> None:
        """Drain and end the attempt, as if a scheduler were taking its hosts away."""
        self._preempted.set()

    async def run(self) -> Exit:
        """Start the members, wait for the end of the attempt, stop them all, and say how it ended."""
        deadline = math.inf
        try:
            with self._over, unwrapped():
                async with trio.open_nursery() as nursery:
                    self._hosts = await hosts_for(self.context)
                    self._place_ranks()
                    await self.prepare()
                    self._catch_up()
                    await self._start()
                    for host in self._hosts:
                        nursery.start_soon(self._relay_preemption, host)
                    await self._preempted.wait()
                    self._refusal = Preempted()
                    nursery.cancel_scope.cancel()
        except CannotStart as error:
            self._refusal = error.cause
        finally:
            with trio.CancelScope(shield=True):
                self._catch_up()  # Even an attempt that is stopped at once must hear its members end.
                for member in self.members:
                    member.leave_debugger()
                if not self._over.cancel_called:
                    deadline = trio.current_time() + self.grace
                    with move_on_after_awake(self.grace):
                        await self.drain()
                self.ending()
                culprit = await self._find_culprit()
                grace_left = min(self.grace, deadline - trio.current_time())
                await self._stop_all(max(0.0, grace_left))
                outcome = self._conclude(culprit)
                # If we are being cancelled, the `return` is never reached, and a failure would be forgotten.
                self.context.outcome = outcome
        return outcome

    def _place_ranks(self) -> None:
        """Give each rank a host. Neighbouring ranks share one, as under torchrun."""
        size = self._size or 1
        per_host = math.ceil(size / len(self._hosts))
        launchers = [host.launcher for host in self._hosts if host.launcher]
        if launchers:
            self._ranks_on_host = [launcher.procs for launcher in launchers]
        else:
            self._ranks_on_host = [min(per_host, size - first) for first in range(0, size, per_host)]
        self._places = [
            (host, local) for host, count in enumerate(self._ranks_on_host) for local in range(count)
        ]

    async def _start(self) -> None:
        """Start the store and the members, and wait until all are ready. Raises CannotStart."""
        if self.members:  # They were adopted from another group, and run already.
            return
        limit = self.context.node.spec.start_timeout
        with move_on_after_awake(limit) as timer:
            if self._store:
                await self._start_store(self._store)
            self._make_members()
            starts = self._plan_starts()
            async with trio.open_nursery() as nursery:
                for start in starts:
                    nursery.start_soon(self._spawn, start)
            await self._until(lambda: self.are_all_ready)
        if timer.cancelled_caught:
            raise CannotStart(Hung(limit, "It did not start within its start_timeout."))

    def _make_members(self) -> None:
        # A lone member has its child's own path. Several have one each, beneath that.
        if self._has_one_member:
            paths = {self._only or 0: self.context.path}
        else:
            paths = {rank: f"{self.context.path}/{rank}" for rank in range(len(self._places))}
        for position, path in paths.items():
            host = self._hosts[self._places[position][0]]
            rank = position if self._size else None
            self._add_member(Member(self.context, host, path, rank, self._hear))

    def _plan_starts(self) -> list[RankStart]:
        """What each member is to be started with. Raises CannotStart if the tree's RankHook fails."""
        starts = [
            RankStart(member, self.program, self.environment(member.rank or 0)) for member in self.members
        ]
        if self._store:
            try:
                self.context.shared.service(RankHook).adjust(starts)
            except Exception as error:  # It may run a plug-in of the user's.
                raise CannotStart(cause_of(error)) from error
        return starts

    async def _spawn(self, start: RankStart) -> None:
        try:
            start.member.group_size = self._group_size
            await start.member.spawn(start.program, start.env, len(self._places))
        except CannotStart as error:
            self.fail(start.member, error.cause)

    async def _start_store(self, store: Store) -> None:
        """Start the store on the first host, and note the variables by which the ranks will find it."""
        host = self._hosts[0]
        address = store.address or host.address
        function = pack("store", partial(serve_store, address, store.port, store.key))
        # Sharing the ranks' warm parent saves a second import of torch.
        if "torch" in self.program.preload and not self.program.cold:
            program = replace(self.program, cwd=None)
            # The other hosts would otherwise begin their imports only once this one had finished its own.
            for other in self._hosts[1:]:
                self.context.shared.spawn(self._warm_early, other)
        else:
            program = Program(preload=["torch"])
        member = Member(self.context, host, f"{self.context.path}/store", None, self._hear)
        member.group_size = self._group_size
        self._store_member = member
        program = replace(
            program, function=function, argv=None, echo=False, needs_clean_parent=False, orphan_grace=0.0
        )
        await member.spawn(program, {}, 1)
        await self._until(lambda: member.ready is not None)
        assert member.ready
        listens: StoreListens = member.ready.value
        if listens.gate:
            for other in self._hosts[1:]:
                other.send(wire.AnswerIdent(listens.gate, store.key))
        self._store_env = {
            "MASTER_ADDR": address,
            "MASTER_PORT": str(listens.port),
            "ROLE_NAME": "default",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            "TORCHELASTIC_RUN_ID": self.context.shared.journal.run_id,
        }

    async def _warm_early(self, host: Host) -> None:
        with suppress(CannotStart):  # Its ranks meet the same error, and report it.
            await host.warm(self.program.preload, self.program.env)

    async def _until(self, condition: Callable[[], bool]) -> None:
        """Wait for `condition`, which only a message from a member can make true."""
        while not condition():
            if self._news.is_set():
                self._news = trio.Event()
            await self._news.wait()

    async def _relay_preemption(self, host: Host) -> None:
        """Drain the attempt when this host is about to be taken away."""
        await host.preempted.wait()
        # Without an allocation, the host is the controller's own machine, which cannot be replaced.
        if self.context.allocation is not None:
            self.preempt()

    def _hear(self, member: Member, message: object) -> None:
        """Every message from a member or the store comes here. Those from members go on to `heard`."""
        self._news.set()
        if member.cause:
            self.fail(member, member.cause)
        if member is self._store_member:
            return
        match message:
            case link.Ready():
                self._not_ready.discard(member)
                self._announce(member)
            case link.Unwinding(cause) if not is_secondhand(cause):
                self._unwinding[member] = cause
            case wire.Ended():
                self._not_ended.discard(member)
                if self.have_all_ended:
                    self._over.cancel()
        self.heard(member, message)

    def _announce(self, member: Member) -> None:
        """Journal a member's start. The attempt has started once all its members have."""
        if member.path != self.context.path:
            member.emit(ChildStarted())
            if self.are_all_ready:
                self.context.started()
        elif self.context.has_started:
            # The child already counted as started while it waited for a host, so only the event is left.
            member.emit(ChildStarted())
        else:
            self.context.started(host=member.host.name, pid=member.pid)

    async def _find_culprit(self) -> Member | None:
        """The member to blame, or None if none has failed.

        That is the first to fail, unless its error only says that a peer has left a collective. The real
        culprit may then still be unwinding, so the members are asked, and it gets a moment to show itself.
        """

        def firsthand() -> Member | None:
            # A lost host takes the store with it, but a rank is the better name for what was lost.
            failed = sorted(self._failed, key=lambda member: member is self._store_member)
            return next((member for member in failed if not is_secondhand(member.cause)), None)

        def unwinding() -> Member | None:
            # One that has failed has given its reason. What it handles now is part of its exit.
            return next((member for member in self._unwinding if not member.cause), None)

        def are_all_down() -> bool:
            return all(member.cause or not member.alive for member in self.members)

        if not self._failed or firsthand():
            return firsthand()
        for member in self.members:
            member.tell(link.AskUnwinding(_BLAME_SECONDS))
        with trio.move_on_after(_BLAME_SECONDS):
            await self._until(lambda: bool(firsthand() or unwinding()) or are_all_down())
        slow = unwinding()
        if slow and not firsthand():
            self.fail(slow, self._unwinding[slow])
        return firsthand() or next(iter(self._failed))

    async def _stop_all(self, grace: float) -> None:
        """Stop all members at once, and then the store, which they may use until they end."""
        async with trio.open_nursery() as nursery:
            for member in self.members:
                # A hung process would not use a grace to unwind, so it gets none.
                its_grace = 0 if isinstance(member.cause, Hung) else grace
                nursery.start_soon(member.stop, its_grace, self.stop_signal)
        if self._store_member and self._store and self._store.port:  # The next attempt needs its port.
            await self._store_member.stop(0, self.stop_signal)
        elif self._store_member:  # It holds nothing else, so a restart need not wait for its memory to go.
            self._store_member.kill()

    def _conclude(self, culprit: Member | None) -> Exit:
        """Journal each member's exit and the incident, if there is one, and return the attempt's exit."""
        # A process that cannot be killed spoils its host, which matters more than who failed first.
        culprit = next((member for member in self._failed if isinstance(member.cause, Unkillable)), culprit)
        for member in self.members:
            if member.path != self.context.path and member.pid and self._is_news(ChildExited, member.path):
                member.emit(ChildExited(member.exit_reason, member.cause))
        # Whatever befalls a process on a host that is being taken away is part of the preemption.
        taken = isinstance(self._refusal, Preempted) or any(host.preempted.is_set() for host in self._hosts)
        if culprit and culprit.cause and not taken:
            victims = [member.party for member in self.members if member is not culprit and member.pid]
            self._report_once(Incident(culprit.party, victims, culprit.cause, 0, self.stacks))
            return self.context.exit("crash", culprit.cause, culprit.party)
        if self.context.scope.cancel_called:
            return self.context.exit("shutdown")
        if taken and (culprit or self._refusal):
            return self.context.exit("crash", Preempted())
        if self._refusal:
            lost = next((host.name for host in self._hosts if host.lost), None)
            party = Party(self.context.path, self.context.node.labels.get("replica"), host=lost)
            self._report_once(Incident(party, [], self._refusal, 0))
            return self.context.exit("crash", self._refusal, party if lost else None)
        if any(member.shut_down for member in self.members):
            return self.context.exit("shutdown")
        return self.context.exit("normal")

    def _report_once(self, incident: Incident) -> None:
        if self._is_news(Incident, self.context.path):
            self.report(incident)

    def _is_news(self, kind: type[Event], path: str) -> bool:
        """False if an earlier controller has journalled this much of the attempt's end before it was lost."""
        context = self.context
        return not (context.is_resumed and context.shared.past.has_event(kind, path, context.attempt))
