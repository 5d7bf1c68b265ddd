"""One job of a scheduler, from its submission until it has been given back.

queued   The scheduler has the job, and `reason` says why it waits.
booting  The job runs. Within `boot_timeout`, an agent must join from each host, and the hosts be set up.
ready    `is_ready` is true, and the hosts can be granted.
failed   `failure` says why. This can follow any other state, and only the first failure is kept.

In every state, `cancel` gives the job back to the scheduler.
"""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.journal.causes import Cause, LostHost, Preempted, Refused
from otptorch.runtime import wire
from otptorch.runtime.child import python_argv
from otptorch.runtime.gateway import Gateway, Ticket
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.takeover.succession import Succession
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Shared


@dataclass(kw_only=True)
class Order:
    """A request for one job of a scheduler, as `Cluster.hold` is given it.

    Attributes:
        tag: A DNS label that all jobs of the run share. Put it on the job, so that `reap` can find it.
        name: A DNS label for this job alone.
        exclude: The hosts that the job must not get.
        credentials: One line of JSON. It must reach the agents in a private file, or on their standard input.
        waiting: Call it with the scheduler's reason while the job is in the queue.
        started: Call it when the job runs. From then on, its agents have `boot_timeout` seconds to join.
        preempted: Call it when the scheduler takes the job away. That spends no budget, and blames no host.
        id: Set it to what the scheduler calls the job, if that is not `name`.
        hosts: Set it to the job's hosts, once they are known. Those whose agents never join become suspects.
        is_detached: Whether the job must outlive this controller, for another to take over.
        python: The hosts' interpreter, which `agent_argv` uses.
        shared: What the tree's parts have in common. Use it for what all jobs share, such as a poll.
        is_inside: Set it if the job is a part of the controller's own, and ends with that.
    """

    tag: str
    name: str
    exclude: frozenset[str]
    credentials: bytes = field(repr=False)
    python: str
    shared: Shared
    waiting: Callable[[str], None]
    started: Callable[[], None]
    preempted: Callable[[], None]
    id: str = ""
    hosts: Sequence[str] = ()
    is_detached: bool = False
    is_inside: bool = False

    def agent_argv(self, credentials_path: str) -> list[str]:
        """The command to run once on each host, which starts its agent.

        The agent reads `credentials` from the file at this path, or with `"-"` from its standard input.
        """
        return [self.python, *python_argv("otptorch.runtime.dial:main", credentials_path)[1:]]


class Scheduler(Protocol):
    """What bookings, their pool and their claims need of a `Cluster`, which describes each member."""

    @property
    def hosts(self) -> int: ...
    @property
    def lease(self) -> float: ...
    @property
    def spares(self) -> int: ...
    @property
    def python(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def interface(self) -> str | None: ...
    @property
    def ship(self) -> Sequence[str | os.PathLike[str]]: ...
    @property
    def shared(self) -> Sequence[str | os.PathLike[str]]: ...
    @property
    def quarantine(self) -> float: ...
    @property
    def boot_timeout(self) -> float: ...
    @property
    def queue_timeout(self) -> float: ...
    def controller_address(self) -> str: ...
    def scope(self) -> dict[str, str]: ...
    async def hold(self, order: Order) -> str: ...
    async def resume(self, order: Order) -> str: ...
    @classmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int: ...


class Booking:
    """One job, and the hosts whose agents have joined from it. The job must not get the hosts in `exclude`.

    `changed` is called whenever `reason`, `is_ready` or `failure` has changed.
    """

    def __init__(self, cluster: Scheduler, exclude: frozenset[str], changed: Callable[[], None]) -> None:
        self.exclude = exclude
        self.changed = changed
        self.name = ""
        self.hosts: list[Host] = []
        self.reason = ""
        self.is_ready = False
        self.failure: Cause | None = None
        # The hosts that kept it from becoming ready.
        self.blamed: set[str] = set()
        self.booked_at = trio.current_time()
        self._cluster = cluster
        self._scope = trio.CancelScope()
        self._boot_scope = trio.CancelScope()
        self._all_joined = trio.Event()

    @property
    def names(self) -> list[str]:
        return [host.name for host in self.hosts]

    @property
    def is_usable(self) -> bool:
        """Whether nothing has happened that would keep it from being granted. It need not be ready yet."""
        return not (self.failure or any(host.lost or host.preempted.is_set() for host in self.hosts))

    def cancel(self) -> None:
        self._scope.cancel()

    async def run(
        self,
        shared: Shared,
        tag: str,
        name: str,
        address: str,
        set_up: Callable[[Host], Awaitable[None]],
    ) -> None:
        """Hold the job until it fails or is cancelled. Agents dial `address`, and each host gets `set_up`."""
        cluster = self._cluster
        self.name = name
        with self._scope, unwrapped():
            async with trio.open_nursery() as nursery:

                def arrived(host: Host) -> None:
                    self.hosts.append(host)
                    nursery.start_soon(self._serve, host)
                    if len(self.hosts) == cluster.hosts:
                        self._all_joined.set()

                ticket = Ticket(cluster.hosts, cluster.lease, arrived, lambda why: self._fail(Refused(why)))
                try:
                    gateway = shared.service(Gateway)
                    with gateway.admitting(ticket, address, cluster.port, cluster.interface) as credentials:
                        order = self._order(shared, tag, msgspec.json.encode(credentials))
                        nursery.start_soon(self._boot, order, set_up)
                        self._fail_and_blame_absent_hosts(order, await cluster.hold(order))
                except (AllocationError, OSError) as error:
                    self._fail(Refused(f"{type(cluster).__name__} says: {error}"))

    def _order(self, shared: Shared, tag: str, credentials: bytes) -> Order:
        """What the scheduler is given. Its callbacks move this booking from state to state."""
        return Order(
            tag=tag,
            name=self.name,
            exclude=self.exclude,
            credentials=credentials,
            python=self._cluster.python,
            shared=shared,
            waiting=self._waiting,
            started=self._started,
            preempted=self._preempted,
            is_detached=shared.service(Succession).term is not None,
        )

    async def resume(self, shared: Shared, tag: str, name: str, address: str) -> None:
        """Like `run`, for an earlier controller's job, with its `hosts`. With none, only remove the job."""
        cluster = self._cluster
        self.name = name
        order = self._order(shared, tag, b"")
        order.hosts = self.names
        if self.hosts:
            order.id = self.hosts[0].job or ""
            self.is_ready = True
        else:
            self.cancel()
        # The agents' names for renewing a lease were lost with the last controller, so they get new ones.
        agents = {str(number): host for number, host in enumerate(self.hosts)}
        ticket = Ticket(len(agents), cluster.lease, lambda host: None, lambda why: None, agents)
        with self._scope, ExitStack() as stack:
            # The gateway only helps the agents through a network cut, so they can do without it.
            with suppress(OSError):
                gateway = shared.service(Gateway)
                admitting = gateway.admitting(ticket, address, cluster.port, cluster.interface)
                credentials = msgspec.json.encode(stack.enter_context(admitting))
                for agent, host in agents.items():
                    host.send(wire.RenewElsewhere(credentials, agent))
            try:
                self._fail(LostHost(await cluster.resume(order)))
            except (AllocationError, OSError) as error:
                self._fail(LostHost(f"{type(cluster).__name__} says: {error}"))
        for host in self.hosts:
            host.release()

    async def _serve(self, host: Host) -> None:
        """Talk to one host's agent. Before the booking is ready, the loss of that host fails it."""
        await host.serve()
        if not self.is_ready and host.lost:
            if host.name:  # An agent that was lost before its greeting has not told its name.
                self.blamed.add(host.name)
            self._fail(Preempted() if host.preempted.is_set() else host.lost)
        self.changed()

    async def _boot(self, order: Order, set_up: Callable[[Host], Awaitable[None]]) -> None:
        """Wait for all agents and set their hosts up. The time limit begins when the job starts to run."""
        with self._boot_scope:
            await self._all_joined.wait()
            self._started()
            for host in self.hosts:
                await host.greeted.wait()
                host.job = order.id or order.name
                host.booking = order.name
                host.is_independent = not order.is_inside
            self.hosts.sort(key=lambda host: host.name)
            async with trio.open_nursery() as nursery:
                for host in self.hosts:
                    nursery.start_soon(self._set_up_host, host, set_up)
            self.is_ready = self.failure is None and not any(host.lost for host in self.hosts)
            self.changed()
        if self._boot_scope.cancelled_caught:
            joined = f"{len(self.hosts)} of {self._cluster.hosts} agents joined"
            limit = f"the boot_timeout of {self._cluster.boot_timeout:g} s"
            self._fail_and_blame_absent_hosts(
                order, f"{order.id or order.name} started, but only {joined} within {limit}"
            )

    async def _set_up_host(self, host: Host, set_up: Callable[[Host], Awaitable[None]]) -> None:
        """Run `set_up`, and fail the booking if that fails."""
        # The host is blamed until its set-up is done, in case that hangs on a file system until the timeout.
        self.blamed.add(host.name)
        try:
            await set_up(host)
            self.blamed.discard(host.name)
        except CannotStart as error:
            self._fail(Preempted() if host.preempted.is_set() else error.cause)
        except (AllocationError, OSError) as error:
            self._fail(Refused(str(error)))

    def _fail_and_blame_absent_hosts(self, order: Order, why: str) -> None:
        self.blamed |= set(order.hosts) - set(self.names)
        self._fail(LostHost(why))

    def _waiting(self, reason: str) -> None:
        if reason != self.reason:
            self.reason = reason
            self.changed()

    def _started(self) -> None:
        """The job runs, so `boot_timeout` begins. Later calls do not extend it."""
        self._boot_scope.deadline = min(
            self._boot_scope.deadline, trio.current_time() + self._cluster.boot_timeout
        )

    def _preempted(self) -> None:
        for host in self.hosts:
            host.preempted.set()
        if not self.is_ready:
            self._fail(Preempted())
        self.changed()

    def _fail(self, cause: Cause) -> None:
        """Keep the first cause, tell the hosts' processes of it, and give the job back."""
        if self.failure is None and not self._scope.cancel_called:
            self.failure = cause
            why = cause.message if isinstance(cause, LostHost | Refused) else "it was taken away"
            for host in self.hosts:
                host.give_up(why)
            self.changed()
        self.cancel()
