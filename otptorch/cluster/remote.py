"""What all schedulers have in common. A new one is a subclass with `hold`, `scope` and `reap`."""

import os
import socket
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import trio

from otptorch.cluster.allocator import Allocator, Request
from otptorch.cluster.booking import Order
from otptorch.cluster.pool import Pools
from otptorch.net.sockets import listen
from otptorch.runtime import network
from otptorch.runtime.host import Host
from otptorch.tree.checks import check_count, check_seconds
from otptorch.tree.exits import SpecError

Paths = Sequence[str | os.PathLike[str]]


@dataclass(frozen=True, kw_only=True)
class Cluster(Allocator):
    """Hosts from a scheduler, each with an agent that dials the controller.

    Every scheduler has these settings, and those of `Allocator`. To add a scheduler, subclass this as a
    `@dataclass(frozen=True, kw_only=True)`, and write `hold`, `scope` and `reap`.

    Args:
        spares: How many allocations to keep warm, to replace a failed one at once.
        python: The hosts' interpreter. It needs the same versions of otptorch and Python as the controller.
            The default is the controller's own path.
        address: The address on which the controller listens for agents. The default is that of its host name,
            or else of its default route.
        port: The port on which it listens. The default is a free one.
        interface: The network interface for Gloo, NCCL's bootstrap, stores, healing and actors. The default
            is the one through which a host reaches the controller.
        ship: Files and folders to copy to hosts that lack them, besides the Python code.
        shared: Folders that must be one and the same on all hosts. A job adds its checkpoint folder. Each
            gets a file `.otptorch-folder`, by which that is checked.
        quarantine: For how many seconds a host that was blamed for a failure is avoided.
        boot_timeout: The seconds allowed from the start of the scheduler's job until its agents have joined.
        queue_timeout: The seconds that a request may wait for hosts. The default is 30 days.
    """

    spares: int = 0
    python: str = sys.executable
    address: str | None = None
    port: int = 0
    interface: str | None = None
    ship: Paths = ()
    shared: Paths = ()
    quarantine: float = 600.0
    boot_timeout: float = 300.0
    queue_timeout: float = 30 * 86400.0

    def __post_init__(self) -> None:
        super().__post_init__()
        owner = type(self).__name__
        check_count(owner, "spares", self.spares, least=0)
        check_count(owner, "port", self.port, least=0)
        if self.port > 65535:
            raise SpecError(f"{owner}: port is {self.port}. Use one below 65536, or 0 for a free one.")
        check_seconds(owner, "quarantine", self.quarantine, zero=True)
        for name in ("boot_timeout", "queue_timeout"):
            check_seconds(owner, name, getattr(self, name))
        self.check_text("python", "address", "interface")
        for name in ("ship", "shared"):
            paths = getattr(self, name)
            is_list = isinstance(paths, list | tuple)
            if not is_list or not all(isinstance(path, str | os.PathLike) for path in paths):
                raise SpecError(f"{owner}: {name} is {paths!r}. Use a list of paths, such as ['configs'].")
            object.__setattr__(self, name, tuple(os.path.abspath(path) for path in paths))  # noqa: PTH100
        for path in self.ship:
            if not Path(path).exists():
                raise SpecError(f"{owner}: there is no {path} to ship. Check the path.")

    def check_text(self, *names: str) -> None:
        """Raise SpecError unless each of the fields with these names is None, or one line of text."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and value and value.isprintable()):
                raise SpecError(f"{type(self).__name__}: {name} is {value!r}. Use one line of text.")

    @abstractmethod
    async def hold(self, order: Order) -> str:
        """Submit one job that runs an agent on each of `self.hosts` hosts, and watch it.

        When this is cancelled, it must remove the job. That happens in the background, so it holds up no
        restart.

        Returns:
            Why the job ended, if it ends by itself.

        Raises:
            AllocationError: The scheduler refused the job.
        """

    async def resume(self, order: Order) -> str:
        """Like `hold`, for a job that an earlier controller of a detached run has submitted.

        `order.id` and `order.hosts` are set if the job was granted. Otherwise it may not exist, and this is
        cancelled from the start, only to remove it. The default leaves the job to end with its agents, and
        their leases to tell of its loss.
        """
        await trio.sleep_forever()
        return ""

    @abstractmethod
    def scope(self) -> dict[str, str]:
        """What `reap` needs in order to find these jobs. It is stored in the run folder."""

    @classmethod
    @abstractmethod
    async def reap(cls, tag: str, scope: Mapping[str, str]) -> int:
        """Remove every job with this tag, and return their number.

        `otptorch stop` calls it after a controller was killed, so it must be able to import your class.

        Raises:
            AllocationError: The jobs could not be removed.
        """

    def allocate(self, request: Request) -> AbstractAsyncContextManager[Sequence[Host]]:
        return request.shared.service(Pools).of(self).allocate(request)

    def adopt(self, request: Request, hosts: Sequence[Host]) -> AbstractAsyncContextManager[Sequence[Host]]:
        return request.shared.service(Pools).of(self).adopt(request, hosts)

    def fitted(self, *, hosts: int, procs: int, ship: Sequence[str] = (), shared: Sequence[str] = ()) -> Self:
        return replace(
            self, hosts=hosts, procs=procs, ship=[*self.ship, *ship], shared=[*self.shared, *shared]
        )

    def controller_address(self) -> str:
        """The address on which the controller listens for agents. Raises SpecError if none will do."""
        try:
            if self.interface and not self.address:
                return network.address_of(self.interface)
            if not self.address:
                return network.routable_address()
            with listen(self.address) as probe:
                address: str = probe.getsockname()[0]
            if not any(socket.inet_pton(probe.family, address)):  # It is 0.0.0.0 or ::.
                raise LookupError(f"hosts cannot dial {address}. Set address= to one of this host's own")
            return address
        except (LookupError, OSError) as error:
            raise SpecError(f"{type(self).__name__}: {str(error).rstrip('.')}.") from None
