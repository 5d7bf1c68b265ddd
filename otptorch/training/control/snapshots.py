"""The controller's part in snapshots: it says where ranks keep them, and finds them for a founder.

It asks the agents each time, so a controller that takes over needs to know nothing. No byte of a snapshot
passes through it. The rules are in protocol/snapshots.py.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import trio

from otptorch.cluster import Allocator, Local, Slurm
from otptorch.journal import events
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.keeper.requests import seconds_to_move
from otptorch.runtime.member import Member
from otptorch.runtime.network import loopback
from otptorch.runtime.placement import Allocation, Machine
from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.roster import LiveRoster
from otptorch.training.control.spec import JobSpec
from otptorch.training.protocol import snapshots
from otptorch.training.protocol.roster import Roster
from otptorch.training.protocol.snapshots import SlotLabel, WholeSnapshot
from otptorch.tree.exits import SpecError
from otptorch.tree.node import Shared
from otptorch.tree.timeouts import move_on_after_awake

# The controller's machine may be a login node. It is the second host only for a state of up to so many bytes.
_MOST_BYTES_ON_MACHINE = 256 << 20
# How long an agent may take to answer, beside any time that it needs to copy.
_ANSWER_SECONDS = 30.0
# A rank does without a second host for now, rather than wait longer than this for its agent.
_BRIEF_SECONDS = 2.0


class SnapshotHosts:
    """Knows which hosts one job has, and asks their agents about its snapshots.

    The part of an agent that holds them is its *keeper*. `key` is the job's secret, by which keepers know it.
    """

    def __init__(
        self, job: JobSpec, allocator: Allocator, roster: LiveRoster, shared: Shared, key: bytes
    ) -> None:
        self._job = job
        self._allocator = allocator
        # None in a job that takes no snapshots.
        self._roster = roster.machine if isinstance(roster.machine, Roster) and job.snapshots else None
        self._record = roster.record
        self._shared = shared
        self._machine = shared.service(Machine)
        self._key = key
        self._allocations: dict[int, Allocation] = {}
        # False once all agents have been told to forget their snapshots, until a replica is alone again.
        self._may_exist = True
        # The furthest that the job had got before any of its resumes from a snapshot.
        self._furthest_step = 0

    def use(self, replica: int, allocation: object) -> None:
        """That replica's ranks are about to run on this allocation. Its snapshots are moved before it is
        given back.
        """
        if self._roster and isinstance(allocation, Allocation):
            self._allocations[replica] = allocation
            allocation.before_release = partial(self._hand_over, allocation)

    def note(self, event: events.Event) -> None:
        """Follow the job's events, and free the snapshots that one of them makes useless."""
        if isinstance(event, events.SnapshotRestored):
            self._furthest_step = max(self._furthest_step, event.step + event.steps_discarded)
        before = snapshots.outdated_before(event)
        if before is not None and self._may_exist:
            self._forget(before)
        if isinstance(event, events.QuorumChanged):
            self._may_exist = len(event.participants) < 2

    def close(self) -> None:
        """Free all of the job's snapshots."""
        self._forget(None)

    def _forget(self, before: int | None) -> None:
        """Have every agent free the snapshots of quorums before that one, or with None all of them."""
        if self._roster is None:
            return
        for host in self._all_hosts():
            host.send(wire.ForgetBlocks(self._key, before))

    def hear(self, attempt: ReplicaAttempt, member: Member, question: object) -> None:
        """Answer a rank's question in the background, since that takes asking agents."""
        match question:
            case snapshots.FindKeepers(size):
                second_host = self._second_host(attempt.replica, member.host, size)
                self._shared.spawn(self._tell_keepers, member, second_host)
            case snapshots.FindSnapshot():
                self._shared.spawn(self._tell_newest, attempt.group.members)

    # The hosts.

    def _hosts_of(self, replica: int) -> list[Host]:
        """That replica's live hosts, unless they are being given back."""
        allocation = self._allocations.get(replica)
        if allocation is None or allocation.scope.cancel_called:
            return []
        return [host for host in allocation.granted if not host.lost]

    def _all_hosts(self) -> list[Host]:
        hosts = [host for replica in self._allocations for host in self._hosts_of(replica)]
        return [*hosts, *filter(None, [self._machine.running])]

    def _second_host(self, replica: int, own: Host, size: int) -> Host | None:
        """Where a rank on `own` should keep a copy of its share, which has `size` bytes.

        A host outside the replica's allocation is best, since all of that is given back if one host is lost.
        """
        ours = self._hosts_of(replica)
        if own not in ours:
            return None
        place = ours.index(own)
        for other in sorted(self._allocations.keys() - {replica}):
            theirs = self._hosts_of(other)
            if theirs:
                return theirs[place % len(theirs)]
        if not isinstance(self._allocator, Local) and size * self._job.ranks <= _MOST_BYTES_ON_MACHINE:
            return self._machine.running
        # Slurm ends all agents of an allocation with the first, so a copy on one of them would be of no use.
        if len(ours) > 1 and not isinstance(self._allocator, Slurm):
            return ours[(place + 1) % len(ours)]
        return None

    async def _ask(
        self, host: Host, question: wire.AskKeeper | wire.CopyBlocks, seconds: float = 0.0
    ) -> wire.KeeperState:
        """A lost or slow agent's answer has an `error`. `seconds` adds to the time allowed."""
        with move_on_after_awake(_ANSWER_SECONDS + seconds), suppress(CannotStart):
            return await host.ask(question, wire.KeeperState)
        return wire.KeeperState(0, error=f"the agent on {host.name} did not answer")

    async def _open_keeper(self, host: Host | None) -> wire.KeeperAddress | None:
        """Have that host's keeper listen, and return its address, or None if it cannot."""
        if host is None:
            return None
        address = host.address
        if host is self._machine.running:
            try:
                address = self._allocator.controller_address() or loopback()
            except SpecError:  # The network interface on which hosts reached this machine has gone.
                return None
        return (await self._ask(host, wire.AskKeeper(0, self._key, address))).address

    async def _tell_keepers(self, member: Member, second_host: Host | None) -> None:
        own = await self._open_keeper(member.host)
        second = None
        with move_on_after_awake(_BRIEF_SECONDS):
            second = await self._open_keeper(second_host)
        member.tell(snapshots.RankKeepers(own, second))

    # Finding the newest.

    async def _newest(self) -> WholeSnapshot[tuple[Host, wire.KeeperAddress]] | None:
        """Ask every agent what it holds, and choose the snapshot to resume from, if any."""
        found: list[tuple[tuple[Host, wire.KeeperAddress], SlotLabel]] = []

        async def look(host: Host) -> None:
            keeper = await self._ask(host, wire.AskKeeper(0, self._key))
            for label in map(SlotLabel.decode, keeper.labels.values()):
                if label and keeper.address:
                    found.append(((host, keeper.address), label))

        if self._roster is None:
            return None
        async with trio.open_nursery() as nursery:
            for host in self._all_hosts():
                nursery.start_soon(look, host)
        return snapshots.newest_snapshot(found, self._job.ranks, self._roster.checkpoint_step)

    async def _tell_newest(self, members: Sequence[Member]) -> None:
        """Tell a founder's rank 0 where each rank finds its share, with that rank's own host first."""
        newest = await self._newest()
        roster = self._roster
        if newest is None or roster is None:
            members[0].tell(snapshots.NewestSnapshot(None))
            return
        shares = []
        for member, (label, places) in zip(members, newest.shares, strict=True):
            own = [address for host, address in places if host is member.host]
            others = [address for host, address in places if host is not member.host]
            shares.append((label, own + others))
        # A job that has crashed again without getting further may soon give up, and snapshots end with it.
        saves_first = roster.step <= self._furthest_step and roster.saved_step < newest.name.step
        whole = WholeSnapshot(newest.name, shares)
        members[0].tell(snapshots.NewestSnapshot(whole, roster.saved_step, saves_first))

    async def _hand_over(self, allocation: Allocation) -> None:
        """These hosts are about to be given back. Move what only they have to the controller's machine."""
        roster = self._roster
        if roster is None or roster.is_ending or not self._may_exist:
            return
        if any(entry.version for entry in roster.entries.values()):  # A live replica has the state.
            return
        newest = await self._newest()
        if newest is None:
            return
        # For each host, the blocks to move from it, with their sizes.
        sizes: defaultdict[Host, dict[str, int]] = defaultdict(dict)
        for label, places in newest.shares:
            holders = [host for host, _ in places]
            if all(host in allocation.granted for host in holders):
                sizes[holders[0]][label.snapshot.block(label.rank)] = label.size
        if not sizes:
            return
        machine = await self._open_keeper(self._machine.running)
        if machine is None:
            self._record(events.SnapshotLost(newest.name.step, "no agent there could take it"))
            return
        for host, blocks in sizes.items():
            order = wire.CopyBlocks(0, self._key, blocks, machine)
            answer = await self._ask(host, order, seconds_to_move(sum(blocks.values())))
            if answer.error:
                self._record(events.SnapshotLost(newest.name.step, answer.error))
                return
