"""The controller's side of a takeover: it records its agents for the next one, and adopts the last one's.

Before the tree starts, `adopting` reaches every agent in the ledger, and sorts out what runs there. As the
tree boots, each resumed supervisor takes its hosts, and each resumed group its processes. `settle` ends
whatever nobody has taken. An agent that cannot be reached becomes a host that is lost, which the tree then
deals with as it always does.
"""

import secrets
import signal
import socket
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple

import msgspec
import trio

from otptorch.journal.journal import Journal
from otptorch.net.sockets import Unreachable
from otptorch.net.streams import Stream
from otptorch.runtime import link, wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.local_agent import AdoptedAgent
from otptorch.runtime.network import loopback
from otptorch.runtime.reaper import KILL_SECONDS
from otptorch.runtime.takeover.handshake import reach
from otptorch.runtime.takeover.term import Term
from otptorch.runtime.takeover.transcript import topic_in
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Context
from otptorch.tree.past import Past

# The path of the allocation that is the controller's own machine.
MACHINE = ""
_WRITE_SECONDS = 30.0
_RETRY_SECONDS = 0.5


class _HostRecord(msgspec.Struct):
    """Where the agent listens, and those fields of its `Host` that its Hello does not give."""

    contact: wire.Listening
    name: str
    lease: float | None
    job: str | None
    booking: str
    is_independent: bool
    env: dict[str, str]
    moved: dict[str, str]
    sys_path: list[str] | None


class _AllocationRecord(msgspec.Struct):
    """The ledger's entry for the hosts that one attempt of a supervisor holds."""

    path: str
    attempt: int
    hosts: list[_HostRecord]

    @property
    def key(self) -> str:
        return f"{self.path} {self.attempt}"


class Inherited(NamedTuple):
    """A process that an earlier controller has started."""

    host: Host
    survivor: wire.Survivor


class Succession:
    """A service of the tree. In a run that is not detached it has no `term`, and does nothing."""

    def __init__(self, _: object = None) -> None:
        self.term: Term | None = None
        self._journal: Journal | None = None
        # The hosts and the live processes that were adopted, and the hosts whose agents did not answer.
        self.adopted_hosts: list[str] = []
        self.adopted_processes = 0
        self.lost_hosts: list[str] = []
        # The scheduler's jobs that have adopted hosts.
        self.adopted_bookings: set[str] = set()
        # The hosts that the next controller would find.
        self._recorded: set[Host] = set()
        # What the tree has yet to take, by path and attempt.
        self._allocations: dict[tuple[str, int], list[Host]] = {}
        self._groups: dict[tuple[str, int], list[Inherited]] = {}

    def secret(self, context: Context) -> bytes:
        """A key for this attempt's processes, which is the same under every controller."""
        if self.term:
            return self.term.secret(f"{context.path} {context.attempt}")
        return secrets.token_bytes(32)

    # For the next controller.

    @property
    def can_move(self) -> bool:
        """Whether the run has allocations, and all of them would outlive the controller's own job."""
        return bool(self._recorded) and all(host.is_independent for host in self._recorded)

    @asynccontextmanager
    async def recorded(self, path: str, attempt: int, hosts: Sequence[Host]) -> AsyncIterator[None]:
        """Within the block, these hosts outlive this controller, and the next one finds them."""
        term = self.term
        if term is None or self._journal is None:
            yield
            return
        record = _AllocationRecord(path, attempt, [])
        try:
            if not all(host.contact for host in hosts):
                await _write_record(term, self._journal, record, hosts)
            if path != MACHINE:
                self._recorded.update(hosts)
            yield
        finally:
            self._recorded.difference_update(hosts)
            term.ledger.remove(_AllocationRecord, record.key)

    # From the last one.

    def take_hosts(self, path: str, attempt: int) -> list[Host]:
        """The hosts that this attempt of a supervisor had, if any. The caller must release each."""
        return self._allocations.pop((path, attempt), [])

    def take_processes(self, context: Context) -> list[Inherited]:
        """All the processes that this attempt had, if they can be adopted, and otherwise none."""
        if not context.is_resumed:
            return []
        return self._groups.pop((context.path, context.attempt), [])

    def settle(self) -> None:
        """The tree has started. Disown the hosts that it has not taken, and kill such processes."""
        unwanted = [hosts for (path, _), hosts in self._allocations.items() if path != MACHINE]
        disowned = {host for hosts in unwanted for host in hosts}
        for host in disowned:
            host.disown()
        for group in self._groups.values():
            _kill([each for each in group if each.host not in disowned])
        self._groups.clear()

    @asynccontextmanager
    async def adopting(self, term: Term, past: Past, journal: Journal) -> AsyncIterator[None]:
        """Reach the agents that earlier controllers have left, and tell `past` what lives on there."""
        self.term = term
        self._journal = journal
        records = term.ledger.read_all(_AllocationRecord)
        with unwrapped():
            async with trio.open_nursery() as serving:
                found: dict[str, list[Host]] = defaultdict(list)
                async with trio.open_nursery() as reaching:
                    for record in records:
                        for each in record.hosts:
                            reaching.start_soon(_adopt_host, term, journal, each, serving, found[record.key])
                self._sort_allocations(term, records, found, past)
                with suppress(OSError):
                    term.ledger.settle(term.number)
                await self._sort_processes(past)
                try:
                    yield
                except BaseException:
                    self.settle()  # If the tree did not get so far, its ranks must still have time to save.
                    raise
                serving.cancel_scope.cancel()

    def _sort_allocations(
        self, term: Term, records: list[_AllocationRecord], found: dict[str, list[Host]], past: Past
    ) -> None:
        """Keep the allocations that the tree will resume, and have the agents of the others save and end."""
        # If nothing at all is left, the run has been without a controller for too long, or has lost its only
        # machine. That is no failure of each replica, so they all begin anew, and spend no budget.
        allocated = [host for record in records if record.path != MACHINE for host in found[record.key]]
        has_any = not all(host.lost for host in allocated)
        for record in records:
            # The hosts were found as their agents answered, but the ranks need them in their old order.
            order = [each.contact for each in record.hosts]
            hosts = sorted(found[record.key], key=lambda host: order.index(host.contact or order[0]))
            if record.path == MACHINE:
                is_wanted = not hosts[0].lost
            else:
                is_wanted = has_any and not past.has_ended(record.path, record.attempt)
                self.lost_hosts += [host.name for host in hosts if host.lost]
            if not is_wanted:
                term.ledger.remove(_AllocationRecord, record.key)
                for host in hosts:
                    host.disown()
                continue
            self._allocations[record.path, record.attempt] = hosts
            self.adopted_hosts += [host.name for host in hosts if not host.lost]
            self.adopted_bookings.add(hosts[0].booking)
            if record.path != MACHINE:
                past.lives_on(record.path, record.attempt)

    async def _sort_processes(self, past: Past) -> None:
        """Keep the groups that can be adopted, and kill the others' processes.

        A group is adopted whole or not at all. We wait for the others to die, since their ports and GPUs must
        be free for a new start.
        """
        groups: dict[tuple[str, int], list[Inherited]] = defaultdict(list)
        for hosts in self._allocations.values():
            for host in hosts:
                for survivor in host.survivors:
                    groups[survivor.label.child, survivor.label.attempt].append(Inherited(host, survivor))
        newest = dict(sorted(groups))  # The highest attempt of each path.
        unwanted: list[Inherited] = []
        for (path, attempt), group in groups.items():
            is_whole = all(_has_started(each.survivor, len(group)) for each in group)
            if is_whole and attempt == newest[path] and not past.has_ended(path, attempt):
                self._groups[path, attempt] = group
                self.adopted_processes += sum(each.survivor.end is None for each in group)
                past.lives_on(path, attempt)
            else:
                unwanted += group
        ends = _kill(unwanted)
        with trio.move_on_after(KILL_SECONDS):
            for end in ends:
                await end.wait()


def _has_started(survivor: wire.Survivor, group_size: int) -> bool:
    """Whether a process has been ready, and its group has exactly the `group_size` that we have found."""
    topics = map(topic_in, survivor.transcript)
    is_ready = survivor.has_link_closed or link.Ready.__name__ in topics
    return is_ready and survivor.label.group_size == group_size


def _kill(processes: Sequence[Inherited]) -> list[trio.Event]:
    """Send SIGKILL to each that is alive, and return an event for the end of each."""

    def hear(end: trio.Event, news: object) -> None:
        if isinstance(news, wire.Ended):
            end.set()

    ends = []
    for host, survivor in processes:
        end = trio.Event()
        # Even one that has ended needs a listener, or its host would never acknowledge anything.
        host.listen(survivor.id, partial(hear, end))
        if survivor.end is None:
            host.send(wire.Signal(survivor.id, signal.SIGKILL, whole_group=True))
            ends.append(end)
    return ends


async def _write_record(
    term: Term, journal: Journal, record: _AllocationRecord, hosts: Sequence[Host]
) -> None:
    """Tell each agent to outlive this controller, and write down where they listen.

    If this fails, the job still runs. These hosts are then lost with their controller.
    """
    with suppress(OSError, CannotStart), trio.move_on_after(_WRITE_SECONDS):
        for host in hosts:
            contact = await host.outlive(term, journal)
            record.hosts.append(
                _HostRecord(
                    contact,
                    host.name,
                    host.lease,
                    host.job,
                    host.booking,
                    host.is_independent,
                    host.env,
                    host.moved,
                    host.sys_path,
                )
            )
        await trio.to_thread.run_sync(term.ledger.write, record, record.key, abandon_on_cancel=True)


async def _adopt_host(
    term: Term, journal: Journal, record: _HostRecord, serving: trio.Nursery, found: list[Host]
) -> None:
    """Reach a recorded agent, serve it in `serving`, and add its host to `found`.

    An agent that cannot be reached gives a host all the same, which is lost from the start.
    """
    stream, why = await _reach(term, record)
    is_local = not record.contact.port
    agent = None
    address = loopback()
    if stream is None:
        # A Host needs a stream, so this one gets a stream that has ended.
        ours, theirs = socket.socketpair()
        theirs.close()
        stream = Stream(ours)
    elif is_local:
        agent = AdoptedAgent(stream)
    else:
        address = stream.socket.getsockname()[0]
    host = Host(stream, controller_address=address, lease=record.lease, local_agent=agent)
    host.name = record.name
    host.job = record.job
    host.booking = record.booking
    host.is_independent = record.is_independent
    host.moved = record.moved
    host.sys_path = record.sys_path
    host.follow(term, record.contact, journal)
    if why:
        host.give_up(f"the agent on {record.name} {why} when a new controller took over")
    serving.start_soon(host.serve)
    with trio.move_on_after(record.lease or _WRITE_SECONDS):
        await host.greeted.wait()
    if not host.greeted.is_set():
        host.give_up(f"the agent on {record.name} did not greet the new controller")
        host.release()
    host.env |= record.env
    found.append(host)


async def _reach(term: Term, record: _HostRecord) -> tuple[Stream | None, str]:
    """The connection, or else why there is none. As ever, a host is lost after a lease of silence."""
    with trio.move_on_after(record.lease or _WRITE_SECONDS):
        while True:
            try:
                return await reach(record.contact, term.tls, term.number), ""
            except Unreachable:
                await trio.sleep(_RETRY_SECONDS)
            except OSError:
                return None, "was gone"
    return None, "did not answer"
