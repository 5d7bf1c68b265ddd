"""Allocations made of the hosts whose launchers have joined the rendezvous."""

import math
import pickle
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, cast

import trio

from otptorch.cluster.allocator import AllocationError, Allocator, Request
from otptorch.cluster.joined.protocol import StartAgent
from otptorch.cluster.joined.rendezvous import JoinedLauncher, Rendezvous
from otptorch.cluster.sharing import SharedFolders
from otptorch.net.sockets import is_loopback
from otptorch.runtime.gateway import Gateway, Ticket
from otptorch.runtime.host import CannotStart, Host, HostLauncher
from otptorch.tree.exceptions import unwrapped

# An agent dials for a minute, and may first have to wait for the last one to kill its processes.
_AGENT_SECONDS = 150.0
# Hosts that were started together come within this time, so a wait is told only if it lasts longer.
_QUIET_SECONDS = 3.0
# While other replicas have hosts, one waits this long for its own, as it would in a scheduler's queue.
_REJOIN_SECONDS = 30 * 86400.0
# A message lists at most this many missing node ranks.
_RANKS_NAMED = 16


@dataclass(frozen=True, kw_only=True)
class JoinedHosts(Allocator):
    """An allocation has `hosts` hosts, or as many more as have joined, up to `most_hosts`.

    address        where hosts reach the controller.
    by_node_rank   whether each replica has its own run of node ranks. Otherwise it takes any free hosts.
    join_timeout   seconds that the job waits for hosts while none of its replicas has any.
    last_call      seconds that it waits for more hosts, once it could start or grow.
    """

    rendezvous: Rendezvous
    address: str
    most_hosts: int
    by_node_rank: bool
    join_timeout: float
    last_call: float
    shared_folders: SharedFolders = field(default_factory=lambda: SharedFolders([]))

    def fitted(self, *, hosts: int, procs: int, ship: Sequence[str] = (), shared: Sequence[str] = ()) -> Self:
        """Nothing is shipped, since each host runs its own script."""
        return replace(self, hosts=hosts, procs=procs, shared_folders=SharedFolders(list(shared)))

    def controller_address(self) -> str:
        return self.address

    @asynccontextmanager
    async def allocate(self, request: Request) -> AsyncIterator[Sequence[Host]]:
        is_granted = False
        while not is_granted:  # A host may go while the agents start, and then we begin again.
            launchers = await self._wait_for_launchers(request)
            with ExitStack() as held, unwrapped():
                for launcher in launchers:
                    launcher.is_taken = True
                    held.callback(self._give_back, launcher)
                async with trio.open_nursery() as nursery:
                    hosts = await self._start_agents(request, launchers, nursery, held)
                    if hosts and await self._share_folders(request, launchers):
                        is_granted = True
                        nursery.start_soon(self._end_when_more_join, request, hosts)
                        yield hosts
                    nursery.cancel_scope.cancel()

    def _give_back(self, launcher: JoinedLauncher) -> None:
        launcher.is_taken = False
        launcher.host = None
        self.rendezvous.changes.notify()

    def _node_ranks(self, request: Request) -> range:
        """The values of --node-rank that belong to the replica that asks."""
        return range(request.replica * self.hosts, (request.replica + 1) * self.hosts)

    def _free(self, request: Request) -> list[JoinedLauncher]:
        """Those that this request could take, in the order that their ranks would have."""
        free = [each for each in self.rendezvous.launchers if each.is_staying and not each.is_taken]
        if self.by_node_rank:
            node_ranks = self._node_ranks(request)
            own = [each for each in free if each.offer.node_rank in node_ranks]
            return sorted(own, key=lambda each: each.offer.node_rank or 0)

        def preference(launcher: JoinedLauncher) -> tuple[object, ...]:
            """Suspects come last, and the controller's own host first among the others."""
            offer = launcher.offer
            return offer.name in request.suspects, not offer.is_controller, offer.name

        return sorted(free, key=preference)

    async def _wait_for_launchers(self, request: Request) -> list[JoinedLauncher]:
        """Wait until enough hosts are free, and a little longer if the replica could use more."""
        rendezvous = self.rendezvous
        for launcher in rendezvous.launchers:
            if launcher.offer.name in request.banned and not launcher.is_taken:
                launcher.send_away(1, "A process on this host has outlived SIGKILL, and may hold a GPU.")
        began = trio.current_time()
        idle_since = began
        # A later attempt has no last call, since it can still grow once it runs.
        last_call_ends = math.inf if request.attempt == 1 else began
        told = ""
        while True:
            now = trio.current_time()
            free = self._free(request)
            if len(free) >= self.hosts:
                last_call_ends = min(last_call_ends, now + self.last_call)
                if len(free) >= self.most_hosts or now >= last_call_ends:
                    return free[: self.most_hosts]
            if any(each.is_taken for each in rendezvous.launchers):
                idle_since = now
            reason = self._why_waiting(request, free)
            is_overdue = now - idle_since > self.join_timeout or now - began > _REJOIN_SECONDS
            if is_overdue and len(free) < self.hosts:
                raise AllocationError(
                    f"after {now - began:.0f} s, {reason}. "
                    "To wait longer, give --rdzv-conf join_timeout=SECONDS"
                )
            if reason != told and (now - began >= _QUIET_SECONDS or request.attempt > 1):
                request.waiting(reason)
                told = reason
            with trio.move_on_after(1):
                await rendezvous.changes.until(lambda: len(self._free(request)) >= self.most_hosts)

    def _why_waiting(self, request: Request, free: Sequence[JoinedLauncher]) -> str:
        """What to tell the user while too few hosts have joined."""
        address, port = self.rendezvous.address
        reason = f"{len(free)} of {self.most_hosts} hosts have joined at {self.address}, port {port}"
        if self.by_node_rank:
            missing = sorted(set(self._node_ranks(request)) - {each.offer.node_rank or 0 for each in free})
            reason += f" (missing: --node-rank {', '.join(map(str, missing[:_RANKS_NAMED]))})"
        if is_loopback(address):
            reason += ", which no other machine can reach"
        return reason

    async def _start_agents(
        self, request: Request, launchers: Sequence[JoinedLauncher], nursery: trio.Nursery, held: ExitStack
    ) -> list[Host]:
        """Have each launcher start an agent. Returns their hosts, or none if a launcher is lost meanwhile.

        `nursery` serves the hosts, and `held` keeps their tickets at the gateway valid.
        """

        def arrived(launcher: JoinedLauncher, host: Host) -> None:
            offer = launcher.offer
            host.launcher = HostLauncher(
                offer.cwd, offer.procs, offer.is_controller, pickle.loads(offer.command)
            )
            host.sys_path = offer.sys_path
            launcher.host = host
            nursery.start_soon(serve, launcher, host)
            nursery.start_soon(notify_when_greeted, host)

        async def serve(launcher: JoinedLauncher, host: Host) -> None:
            await host.serve()
            # The whole host may have fallen silent. If only its agent has died, its launcher joins again.
            launcher.drop()

        async def notify_when_greeted(host: Host) -> None:
            await host.greeted.wait()
            self.rendezvous.changes.notify()

        def absent() -> list[JoinedLauncher]:
            return [each for each in launchers if not (each.host and each.host.greeted.is_set())]

        def all_stay() -> bool:
            return all(each.is_staying for each in launchers)

        gateway = request.shared.service(Gateway)
        for launcher in launchers:
            ticket = Ticket(1, self.lease, partial(arrived, launcher), partial(launcher.send_away, 2))
            credentials = held.enter_context(gateway.admitting(ticket, self.address, 0, None))
            launcher.connection.send(StartAgent(credentials))
        with trio.move_on_after(_AGENT_SECONDS):
            await self.rendezvous.changes.until(lambda: not absent() or not all_stay())
        if all_stay():
            for launcher in absent():
                launcher.send_away(
                    1,
                    f"This host's agent did not reach {self.address}. Open all TCP ports there to it.",
                )
        if not all_stay():
            return []
        return [launcher.host for launcher in launchers if launcher.host]

    async def _share_folders(self, request: Request, launchers: Sequence[JoinedLauncher]) -> bool:
        """Whether all their hosts see the job's shared folders. At the start, a difference raises."""
        for launcher in launchers:
            problem = f"a shared folder does not answer on {launcher.offer.name}. Check its mount"
            try:
                with trio.move_on_after(_AGENT_SECONDS):
                    await self.shared_folders.check(cast(Host, launcher.host))
                    continue
            except CannotStart:  # The host was lost meanwhile.
                return False
            except AllocationError as error:
                problem = str(error)
            if request.attempt == 1:
                raise AllocationError(problem)
            launcher.send_away(2, f"{problem}.")  # One unfit replacement must not end a job that trains.
            return False
        return True

    async def _end_when_more_join(self, request: Request, hosts: Sequence[Host]) -> None:
        """End this allocation once more hosts could be part of it.

        A group of ranks cannot grow. So it is preempted, which spends no budget, and the next one is larger.
        """
        room = self.most_hosts - len(hosts)
        while room:
            await self.rendezvous.changes.until(lambda: self._free(request))
            with trio.move_on_after(self.last_call):
                await self.rendezvous.changes.until(lambda: len(self._free(request)) >= room)
            names = [each.offer.name for each in self._free(request)[:room]]
            if names:
                request.waiting(f"its ranks restart to take in {', '.join(names)}")
                hosts[0].preempted.set()
                return
