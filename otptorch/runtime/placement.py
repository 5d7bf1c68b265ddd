"""Where a child's processes go: its supervisor's allocation, or else the controller's own machine."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager

import trio

from otptorch.journal.causes import Cause, Unkillable
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.local_agent import open_local_host, releasing
from otptorch.runtime.takeover.succession import MACHINE, Succession
from otptorch.tree.node import Context, Shared

# A frozen agent on the controller's own machine is replaced after this many seconds.
_MACHINE_LEASE = 30.0


class Allocation:
    """The hosts that one attempt of a supervisor holds, or is waiting for.

    It joins two sides. The allocator's task calls `queue` and `settle`, keeps the hosts until `scope` is
    cancelled, and sets `released` once they are given back. The supervisor's children wait in `hosts`, and
    the supervisor calls `release`.
    """

    def __init__(self) -> None:
        self.scope = trio.CancelScope(shield=True)
        self.released = trio.Event()
        self.granted: Sequence[Host] = ()
        # It is awaited while the hosts still count as the job's, just before `scope` is cancelled. It must
        # bound its own waits.
        self.before_release: Callable[[], Awaitable[None]] | None = None
        self._refusal: Cause | None = None
        self._settled = trio.Event()
        self._known = trio.Event()  # This is set once it is settled, or waits in a queue.

    def queue(self) -> None:
        """The scheduler has put the request in its queue, so the wait may be long."""
        self._known.set()

    def settle(self, hosts: Sequence[Host] = (), refusal: Cause | None = None) -> None:
        """End the wait, with the hosts or with the reason why there are none."""
        self.granted = hosts
        self._refusal = refusal
        self._known.set()
        self._settled.set()

    async def hosts(self, queued: Callable[[], None]) -> Sequence[Host]:
        """Wait for the hosts. `queued` is called if that may take long."""
        await self._known.wait()
        if not self._settled.is_set():
            queued()
        await self._settled.wait()
        if self._refusal:
            raise CannotStart(self._refusal)
        return self.granted

    async def release(self) -> None:
        """Give the hosts back, and wait until that is done."""
        if self.before_release:
            await self.before_release()
        self.scope.cancel()
        await self.released.wait()


class Machine:
    """The controller's own machine: its agent starts when first needed, and again if it dies."""

    def __init__(self, shared: Shared) -> None:
        # Hosts on which a process outlived SIGKILL. It may hold a GPU, so nothing new starts there.
        self.banned: dict[str, Unkillable] = {}
        # The signal that is stopping the controller, for scripts that expect to be passed it.
        self.stopped_by: int | None = None
        # Each says how a process on a given host reaches one of the controller's services.
        self.contacts: list[Callable[[Host], object]] = []
        self._shared = shared
        self._current: Allocation | None = None

    @property
    def running(self) -> Host | None:
        """This machine's host, if it has an agent now."""
        hosts = self._current.granted if self._current else ()
        return next((host for host in hosts if not host.lost), None)

    async def host(self) -> Host:
        """This machine's host, whose agent is started if it has none. Raises CannotStart."""
        current = self._current
        if current is None or current.released.is_set() or any(host.lost for host in current.granted):
            current = Allocation()
            self._current = current
            self._shared.spawn(self._hold, current)
        (host,) = await current.hosts(lambda: None)
        return host

    async def warm(self, preload: Sequence[str], env: Mapping[str, str]) -> wire.Warmed:
        """Wait for the machine's shared fork server with these imports. Local hosts branch from it."""
        host = await self.host()
        return await host.warm(preload, env)

    @asynccontextmanager
    async def _open_host(self, succession: Succession) -> AsyncIterator[Host]:
        """The agent that an earlier controller has left on this machine, or else a new one."""
        inherited = succession.take_hosts(MACHINE, 0)
        if inherited:
            async with releasing(inherited):
                yield inherited[0]
        else:
            async with open_local_host(lease=_MACHINE_LEASE) as host:
                yield host

    async def _hold(self, allocation: Allocation) -> None:
        """Keep this machine's agent until it is lost, or the tree ends."""
        try:
            succession = self._shared.service(Succession)
            async with self._open_host(succession) as host, succession.recorded(MACHINE, 0, [host]):
                allocation.settle([host])
                await host.gone.wait()
        except CannotStart as error:
            allocation.settle(refusal=error.cause)
        finally:
            allocation.released.set()


async def hosts_for(context: Context) -> Sequence[Host]:
    """Wait for the hosts on which a child's processes go. Raises CannotStart if there will be none.

    A child that has to wait in a scheduler's queue counts as started, so that it holds up no sibling.
    """
    machine = context.shared.service(Machine)
    allocation = context.allocation
    if isinstance(allocation, Allocation):
        hosts = await allocation.hosts(context.started)
    else:
        hosts = [await machine.host()]
    for host in hosts:
        if host.name in machine.banned:
            raise CannotStart(machine.banned[host.name])
    return hosts
