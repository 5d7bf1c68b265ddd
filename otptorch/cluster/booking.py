"""One job of a scheduler, from its submission until it has been given back."""

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import msgspec
import trio

from otptorch.cluster.allocator import AllocationError
from otptorch.journal.causes import Cause, LostHost, Preempted, Refused
from otptorch.runtime.child import python_argv
from otptorch.runtime.gateway import Gateway, Ticket
from otptorch.runtime.host import CannotStart, Host
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.node import Shared


@dataclass(kw_only=True)
class Order:
    """A booking, as its scheduler's module sees it."""

    # Both are DNS labels. The tag is the whole run's.
    tag: str
    name: str
    exclude: frozenset[str]
    # One line of JSON. It must reach the agents in a private file, or on their standard input.
    credentials: bytes = field(repr=False)
    python: str
    shared: Shared
    # The job is in the queue, for this reason.
    waiting: Callable[[str], None]
    # It runs, so its agents are due.
    started: Callable[[], None]
    # It is being taken away through no fault of ours.
    preempted: Callable[[], None]
    # What the scheduler calls it, if not `name`.
    id: str = ""
    # The hosts that it was given, once they are known. Those whose agents never join become suspects.
    hosts: Sequence[str] = ()

    def agent_argv(self, credentials_path: str) -> list[str]:
        """With "-", the agent reads its credentials from standard input."""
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
    @classmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int: ...


class Booking:
    """`changed` is called whenever `reason`, `is_ready` or `failure` has changed."""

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
        self._boot = trio.CancelScope()
        self._complete = trio.Event()

    @property
    def names(self) -> list[str]:
        return [host.name for host in self.hosts]

    @property
    def is_usable(self) -> bool:
        return not (self.failure or any(host.lost or host.preempted.is_set() for host in self.hosts))

    def cancel(self) -> None:
        self._scope.cancel()

    async def run(
        self,
        shared: Shared,
        tag: str,
        name: str,
        address: str,
        equip: Callable[[Host], Awaitable[None]],
    ) -> None:
        cluster, self.name = self._cluster, name
        with self._scope, unwrapped():
            async with trio.open_nursery() as nursery:

                def arrived(host: Host) -> None:
                    self.hosts.append(host)
                    nursery.start_soon(self._serve, host)
                    if len(self.hosts) == cluster.hosts:
                        self._complete.set()

                ticket = Ticket(cluster.hosts, cluster.lease, arrived, lambda why: self._end(Refused(why)))
                try:
                    gateway = shared.service(Gateway)
                    with gateway.admitting(ticket, address, cluster.port, cluster.interface) as credentials:
                        order = Order(
                            tag=tag,
                            name=name,
                            exclude=self.exclude,
                            credentials=msgspec.json.encode(credentials),
                            python=cluster.python,
                            shared=shared,
                            waiting=self._waiting,
                            started=self._started,
                            preempted=self._preempted,
                        )
                        nursery.start_soon(self._prepare, order, equip)
                        self._end_short(order, await cluster.hold(order))
                except (AllocationError, OSError) as error:
                    self._end(Refused(f"{type(cluster).__name__} says: {error}"))

    async def _serve(self, host: Host) -> None:
        await host.serve()
        if not self.is_ready and host.lost:
            self.blamed |= {host.name} if host.name else set()
            self._end(Preempted() if host.preempted.is_set() else host.lost)
        self.changed()

    async def _prepare(self, order: Order, equip: Callable[[Host], Awaitable[None]]) -> None:
        with self._boot:
            await self._complete.wait()
            self._started()
            for host in self.hosts:
                await host.greeted.wait()
                host.job = order.id or order.name
            self.hosts.sort(key=lambda host: host.name)
            async with trio.open_nursery() as nursery:
                for host in self.hosts:
                    nursery.start_soon(self._equip, host, equip)
            self.is_ready = self.failure is None and not any(host.lost for host in self.hosts)
            self.changed()
        if self._boot.cancelled_caught:
            joined = f"{len(self.hosts)} of {self._cluster.hosts} agents joined"
            limit = f"the boot_timeout of {self._cluster.boot_timeout:g} s"
            self._end_short(order, f"{order.id or order.name} started, but only {joined} within {limit}")

    async def _equip(self, host: Host, equip: Callable[[Host], Awaitable[None]]) -> None:
        self.blamed.add(host.name)  # Until it is done: its file system may hang.
        try:
            await equip(host)
            self.blamed.discard(host.name)
        except CannotStart as error:
            self._end(Preempted() if host.preempted.is_set() else error.cause)
        except (AllocationError, OSError) as error:
            self._end(Refused(str(error)))

    def _end_short(self, order: Order, why: str) -> None:
        self.blamed |= set(order.hosts) - set(self.names)
        self._end(LostHost(why))

    def _waiting(self, reason: str) -> None:
        if reason != self.reason:
            self.reason = reason
            self.changed()

    def _started(self) -> None:
        self._boot.deadline = min(self._boot.deadline, trio.current_time() + self._cluster.boot_timeout)

    def _preempted(self) -> None:
        for host in self.hosts:
            host.preempted.set()
        if not self.is_ready:
            self._end(Preempted())
        self.changed()

    def _end(self, cause: Cause) -> None:
        if self.failure is None and not self._scope.cancel_called:
            self.failure = cause
            for host in self.hosts:
                host.give_up(cause.message if isinstance(cause, LostHost | Refused) else "it was taken away")
            self.changed()
        self.cancel()
