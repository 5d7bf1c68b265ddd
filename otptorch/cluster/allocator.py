"""What every source of hosts has in common. Schedulers have more in common: see remote.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Self

import trio

from otptorch.cluster.results import keep_results
from otptorch.journal.causes import LostHost, Refused
from otptorch.journal.events import AllocationGranted, AllocationReleased, AllocationWaiting, Event
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.local_agent import releasing
from otptorch.runtime.placement import Allocation, Machine
from otptorch.runtime.takeover.succession import Succession
from otptorch.tree.checks import check_count, check_seconds
from otptorch.tree.exits import SpecError
from otptorch.tree.node import Context, Shared


class AllocationError(Exception):
    """The hosts cannot be had. A scheduler raises it, with the reason in that scheduler's own words.

    Example:
        ```python
        raise AllocationError("partition gpu does not exist")
        ```
    """


@dataclass(frozen=True)
class Request:
    """One request for hosts. How many, and of what size, is in the allocator's own fields."""

    path: str
    attempt: int
    # The host that was blamed for the last attempt. Take it again only if there is no other.
    suspects: frozenset[str]
    # Hosts that must not be granted.
    banned: frozenset[str]
    # Call it with the scheduler's reason whenever the request has to wait in a queue.
    waiting: Callable[[str], None]
    # For what all requests of a tree share, such as one poll for all jobs.
    shared: Shared
    emit: Callable[[Event], None]
    # The number of the replica that asks, if it is one.
    replica: int = 0


@dataclass(frozen=True, kw_only=True)
class Allocator(ABC):
    """A source of hosts, which a supervisor or a job takes as `on=`. Every allocator has these settings.

    Args:
        hosts: How many hosts an allocation has. A `TrainingJob` sets this itself.
        gpus: How many GPUs each host has. The default is one for each process, and 0 asks for none. `Local`
            and `Slurm` default to none where they find none.
        procs: How many processes run on each host. A `TrainingJob` sets this itself.
        lease: After this many seconds of silence from its agent, a host counts as lost.

    Raises:
        SpecError: A setting cannot work. The message says what to change.
    """

    hosts: int = 1
    gpus: int | None = None
    procs: int = 0
    lease: float = 30.0

    def __post_init__(self) -> None:
        check_count(type(self).__name__, "hosts", self.hosts, least=1)
        check_count(type(self).__name__, "gpus", self.gpus or 0, least=0)
        check_count(type(self).__name__, "procs", self.procs, least=0)
        check_seconds(type(self).__name__, "lease", self.lease)

    @abstractmethod
    def allocate(self, request: Request) -> AbstractAsyncContextManager[Sequence[Host]]:
        """Wait for hosts with a connected agent each, and give them back on exit.

        Cancellation withdraws a request that is still waiting. Raise AllocationError to refuse it.
        """

    def adopt(self, request: Request, hosts: Sequence[Host]) -> AbstractAsyncContextManager[Sequence[Host]]:
        """Like `allocate`, for the hosts that an earlier controller of a detached run was granted.

        Their agents are connected, and are dismissed at the end. Override it if there is more to give back.
        """
        return nullcontext(hosts)

    def fitted(self, *, hosts: int, procs: int, ship: Sequence[str] = (), shared: Sequence[str] = ()) -> Self:
        """For a replica of this size, which reads the files in `ship` and writes to the `shared` folders."""
        return replace(self, hosts=hosts, procs=procs)

    async def gpus_asked(self, shared: Shared) -> int | None:
        """How many GPUs each host must have, or None if a host's processes take whichever are there."""
        return self.gpus

    def controller_address(self) -> str | None:
        """Where its hosts reach the controller's machine, if not on loopback."""
        return None

    def request(self, context: Context) -> Allocation:
        """Ask for the hosts of a supervisor's attempt. The result is settled later, in the background."""
        allocation = Allocation()
        inherited = context.shared.service(Succession).take_hosts(context.path, context.attempt)
        context.shared.spawn(self._hold, context, allocation, inherited)
        return allocation

    async def _hold(self, context: Context, allocation: Allocation, inherited: Sequence[Host]) -> None:
        """Settle the allocation with hosts or a refusal, and keep the hosts until its scope is cancelled."""

        def waiting(reason: str) -> None:
            allocation.queue()
            context.emit(AllocationWaiting(reason))

        request = Request(
            path=context.path,
            attempt=context.attempt,
            suspects=_blamed_hosts(context),
            banned=frozenset(context.shared.service(Machine).banned),
            waiting=waiting,
            shared=context.shared,
            emit=context.emit,
            replica=context.node.labels.get("replica", 0),
        )
        names: list[str] = []
        try:
            source = self.adopt(request, inherited) if inherited else self.allocate(request)
            with allocation.scope:
                async with (
                    source as hosts,
                    releasing(inherited),
                    context.shared.service(Succession).recorded(context.path, context.attempt, hosts),
                ):
                    names = [host.name for host in hosts]
                    agents = [host.agent_pid for host in hosts]
                    if not inherited:
                        context.emit(AllocationGranted(names, agents, hosts[0].job))
                    allocation.settle(hosts)
                    try:
                        await trio.sleep_forever()
                    finally:
                        # This is not the allocation's `before_release`. That moves snapshots off the hosts,
                        # and must be the last thing done while they count as the job's, whereas a fetch
                        # may take minutes.
                        with trio.CancelScope(shield=True):
                            await keep_results(context, hosts)
        except CannotStart as error:
            allocation.settle(refusal=error.cause)
        except (AllocationError, SpecError) as error:
            allocation.settle(refusal=Refused(str(error)))
        except OSError as error:
            allocation.settle(refusal=LostHost(f"{type(self).__name__} gave no hosts: {error}"))
        finally:
            if names:
                context.emit(AllocationReleased(names))
            allocation.released.set()


def _blamed_hosts(context: Context) -> frozenset[str]:
    """The host on which the failure began that ended this supervisor's last attempt, if there is one."""
    last_exit = context.node.last_exit
    origin = last_exit and last_exit.origin
    if origin and origin.culprit and origin.culprit.host:
        return frozenset([origin.culprit.host])
    return frozenset()
