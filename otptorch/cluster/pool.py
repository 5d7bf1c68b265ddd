"""The bookings of one allocator: which request gets which, the spares, and the hosts to stay off.

A request waits until one of its own bookings is ready, or a spare is. A booking then belongs to that request
alone, and is given back to the scheduler when the request ends. It is never reused.

Two kinds of host are kept out of bookings:

banned   It holds a process that could not be killed, or the like. It is never granted again.
suspect  It was blamed for a failure less than `quarantine` seconds ago. It is granted only if the scheduler
         refuses a job that excludes it.
"""

import itertools
import math
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from otptorch.cluster.allocator import Request
from otptorch.cluster.booking import Booking, Scheduler
from otptorch.cluster.claims import Claims
from otptorch.cluster.sharing import SharedFolders
from otptorch.cluster.shipping import CodeShipper
from otptorch.journal.causes import LostHost, Preempted, Refused
from otptorch.journal.events import Event, SpareReady, SpareTaken
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.placement import Machine
from otptorch.tree.node import Shared

# The wait before we book again, after a request was refused, and after a spare failed to become ready.
_RETRY_SECONDS = 5.0
_SPARE_RETRY_SECONDS = 60.0
# Once a request has waited this long while others were granted, a refusal is retried and does not fail it.
_LATE_SECONDS = 300.0
# Spares are kept this long after the last allocation has ended, since its supervisor may be about to restart.
_LINGER_SECONDS = 10.0

# The modules that a warm parent imports, and the environment in which it imports them.
_Preload = tuple[Sequence[str], Mapping[str, str]]


def _parent_path(request: Request) -> str:
    """The path above the supervisor that asks, such as a replica's job. A root stands for itself."""
    return request.path.rpartition("/")[0] or request.path


class _Wakeup:
    """An event that can be set again and again, for one task that waits for it."""

    def __init__(self) -> None:
        self._event = trio.Event()

    def set(self) -> None:
        self._event.set()

    async def wait(self, deadline: float) -> None:
        """Returns once it has been set since the last wait ended, or at the deadline."""
        with trio.move_on_at(deadline):
            await self._event.wait()
        self._event = trio.Event()


@dataclass(eq=False)
class _PendingRequest:
    """A request that has no hosts yet, with what has been tried for it."""

    request: Request
    # The oldest comes first. There are two at most.
    bookings: list[Booking] = field(default_factory=list)
    wakeup: _Wakeup = field(default_factory=_Wakeup)
    # The smallest set of excluded hosts that the scheduler has refused. The next booking must exclude fewer.
    refused: frozenset[str] | None = None
    # Whether the scheduler has refused once already. Only a second refusal is blamed on the excluded hosts.
    was_refused: bool = False
    # No new booking is made before this time.
    not_before: float = 0.0
    made_at: float = field(default_factory=trio.current_time)
    # Why it waits, as last reported.
    reason: str = ""
    _reason_without_name: str = ""

    def report_wait(self, booking: Booking, reason: str) -> None:
        """Report a new reason. One that differs from the last only in the booking's name is not new."""
        without_name = reason.replace(booking.name, "")
        if without_name not in ("", self._reason_without_name):
            self.reason = reason
            self._reason_without_name = without_name
            self.request.waiting(reason)


class Pool:
    """Serves all the requests that a tree makes of one `Cluster`."""

    def __init__(self, cluster: Scheduler, shared: Shared) -> None:
        self._cluster = cluster
        self._shared = shared
        self._address = cluster.controller_address()
        folders = [str(path) for path in cluster.shared]
        self._shipper = CodeShipper([str(path) for path in cluster.ship], folders)
        self._shared_folders = SharedFolders(folders)
        # An ordered set, with the oldest request first.
        self._pending: dict[_PendingRequest, None] = {}
        self._in_use: set[Booking] = set()
        # The paths of the supervisors that have been granted hosts at least once.
        self._served: set[str] = set()
        # The path under which the pool's own events go into the journal.
        self._path = ""
        self._suspect_until: dict[str, float] = {}
        self._spares: list[Booking] = []
        self._spares_wakeup = _Wakeup()
        # All that hosts in use have been asked to preload. Spares preload the same.
        self._preloads: list[_Preload] = []
        if cluster.spares:
            shared.supervise("keeper of spares", self._keep_spares)
        for name in shared.service(Claims).take_strays(cluster):
            self._resume(name, [])

    @asynccontextmanager
    async def allocate(self, request: Request) -> AsyncIterator[Sequence[Host]]:
        """Wait for hosts, and give them back on exit. Raises CannotStart if there will be none."""
        self._path = _parent_path(request)
        self._suspect(request.suspects)
        pending = _PendingRequest(request)
        self._pending[pending] = None
        try:
            booking = await self._wait_for_booking(pending)
        finally:
            del self._pending[pending]
            for surplus in pending.bookings:
                surplus.cancel()
            self._spares_wakeup.set()
        with self._using(request, booking):
            yield booking.hosts

    @asynccontextmanager
    async def adopt(self, request: Request, hosts: Sequence[Host]) -> AsyncIterator[Sequence[Host]]:
        """Like `allocate`, for the hosts that an earlier controller was granted."""
        self._path = _parent_path(request)
        for host in hosts:
            self._shared_folders.trust(host)
        with self._using(request, self._resume(hosts[0].booking, hosts)):
            yield hosts

    def _resume(self, name: str, hosts: Sequence[Host]) -> Booking:
        """Watch an earlier controller's job, or remove it if none of its hosts was adopted."""
        booking = Booking(self._cluster, frozenset(), lambda: None)
        booking.hosts = list(hosts)
        resume = partial(booking.resume, self._shared, address=self._address)
        self._shared.service(Claims).start(self._cluster, resume, name)
        return booking

    @contextmanager
    def _using(self, request: Request, booking: Booking) -> Iterator[None]:
        """Count a booking as granted for the length of the block, and then give it back."""
        self._in_use.add(booking)
        self._served.add(request.path)
        for host in booking.hosts:
            host.warm = partial(self._warm, host)
        try:
            yield
        finally:
            self._in_use.remove(booking)
            booking.cancel()
            self._spares_wakeup.set()

    def _suspect(self, names: Iterable[str]) -> None:
        """Begin a quarantine for each of these hosts."""
        self._suspect_until |= dict.fromkeys(names, trio.current_time() + self._cluster.quarantine)

    def _has_new_suspect(self, booking: Booking) -> bool:
        """Whether one of its hosts was blamed or banned while the booking waited in the queue.

        That is common: the host that a failed replica gives back is the first that a waiting job is granted.
        """
        # A quarantine that ends later than this began after the booking was made.
        latest_known = booking.booked_at + self._cluster.quarantine
        for name in set(booking.names) - booking.exclude:
            if name in self._banned() or self._suspect_until.get(name, 0) > latest_known:
                return True
        return False

    def _suspects(self) -> frozenset[str]:
        """The hosts in quarantine now. Those whose quarantine is over are forgotten."""
        now = trio.current_time()
        self._suspect_until = {name: end for name, end in self._suspect_until.items() if end > now}
        return frozenset(self._suspect_until)

    def _banned(self) -> frozenset[str]:
        return frozenset(self._shared.service(Machine).banned)

    def _is_healthy(self, spare: Booking) -> bool:
        """Whether a spare is worth keeping: it is usable, and none of its hosts is to be avoided."""
        return spare.is_usable and (self._suspects() | self._banned()).isdisjoint(spare.names)

    async def _wait_for_booking(self, pending: _PendingRequest) -> Booking:
        """The first booking that is ready for this request. Raises CannotStart after `queue_timeout`."""
        deadline = trio.current_time() + self._cluster.queue_timeout
        while trio.current_time() < deadline:
            booking = self._take_own_booking(pending) or self._take_spare(pending)
            if booking:
                return booking
            wake_at = pending.not_before
            if trio.current_time() >= pending.not_before:
                self._book_if_needed(pending)
                # That has dropped the quarantines that are over. The next to end allows a wider booking.
                wake_at = min(self._suspect_until.values(), default=math.inf)
            if pending.bookings:
                newest = pending.bookings[-1]
                pending.report_wait(newest, newest.reason)
            await pending.wakeup.wait(min(deadline, wake_at))
        message = f"no hosts came within the queue_timeout of {self._cluster.queue_timeout:g} s"
        if pending.reason:
            message += f": {pending.reason}"
        raise CannotStart(Refused(message))

    def _take_own_booking(self, pending: _PendingRequest) -> Booking | None:
        """One of the request's bookings that is ready. Those that have failed are dropped on the way."""
        for booking in [each for each in pending.bookings if each.failure or each.is_ready]:
            pending.bookings.remove(booking)
            if booking.is_usable and not self._has_new_suspect(booking):
                return booking
            booking.cancel()
            self._plan_retry(pending, booking)
        return None

    def _take_spare(self, pending: _PendingRequest) -> Booking | None:
        for spare in self._spares:
            if spare.is_ready and self._is_healthy(spare):
                self._spares.remove(spare)
                pending.request.emit(SpareTaken(spare.names))
                return spare
        return None

    def _book_if_needed(self, pending: _PendingRequest) -> None:
        """Book if the request has no booking, or if a new one could exclude fewer hosts than all that it has.

        That is so when a quarantine has ended. The oldest booking stays, to keep its place in the queue.
        """
        exclude = self._hosts_to_exclude(pending)
        if all(exclude < each.exclude for each in pending.bookings):
            for replaced in pending.bookings[1:]:
                replaced.cancel()
            pending.bookings[1:] = [self._book(exclude, pending.wakeup)]

    def _hosts_to_exclude(self, pending: _PendingRequest) -> frozenset[str]:
        """The banned hosts, with as many suspects as the scheduler has not yet refused to do without."""
        banned = self._banned()
        suspects = self._suspects()
        for avoided in (suspects, suspects & pending.request.suspects):
            if pending.refused is None or (banned | avoided) < pending.refused:
                return banned | avoided
        return banned

    def _plan_retry(self, pending: _PendingRequest, booking: Booking) -> None:
        """Decide when and how to book again after this booking has failed, or raise if that cannot help."""
        now = trio.current_time()
        if not isinstance(booking.failure, Preempted):
            self._suspect(booking.blamed)
        is_late = bool(self._served) and now - pending.made_at > _LATE_SECONDS
        match booking.failure:
            case Refused() if booking.exclude > self._banned() and not booking.hosts:
                # Too few hosts may be left without the suspects. But the first refusal is only retried,
                # since the job that this one replaces may still count against a quota.
                if pending.was_refused:
                    pending.refused = booking.exclude
                    pending.not_before = now
                else:
                    pending.was_refused = True
                    pending.not_before = now + 1
            case Refused(message) if pending.request.path in self._served or is_late:
                # These settings have worked before, so a quota is full for now, or one host is unfit.
                pending.report_wait(booking, message)
                pending.refused = None
                pending.not_before = now + _RETRY_SECONDS
            case Refused() | LostHost() as cause:
                raise CannotStart(cause)
            case Preempted():
                pending.not_before = now + 1

    def _book(self, exclude: frozenset[str], wakeup: _Wakeup) -> Booking:
        """Submit a job in the background. `wakeup` is set whenever there is news of it."""
        booking = Booking(self._cluster, exclude, wakeup.set)
        run = partial(booking.run, self._shared, address=self._address, set_up=self._set_up)
        self._shared.service(Claims).start(self._cluster, run)
        return booking

    def _emit(self, event: Event) -> None:
        event.path = self._path
        self._shared.journal.emit(event)

    async def _set_up(self, host: Host) -> None:
        """Give a new host the user's code, and check that it sees the shared folders."""
        shipped = await self._shipper.deliver(host)
        if shipped:
            self._emit(shipped)
        await self._shared_folders.check(host)

    async def _warm(self, host: Host, preload: Sequence[str], env: Mapping[str, str]) -> wire.Warmed:
        """Start a warm parent on a host in use, and have the spares start the same one."""
        if (preload, env) not in self._preloads:
            self._preloads.append((preload, env))
            self._spares_wakeup.set()
        return await host.warm_own(preload, env)

    async def _keep_spares(self) -> None:
        """Keep `spares` healthy bookings ready and warm, for as long as the tree uses this allocator."""
        # For each spare that is ready, how many of the preloads it has been told to warm.
        warmed: dict[Booking, int] = {}
        needed_until = 0.0
        not_before = 0.0
        while True:
            await self._spares_wakeup.wait(trio.current_time() + 1)
            now = trio.current_time()
            if self._in_use or self._pending:
                needed_until = now + _LINGER_SECONDS

            for spare in [each for each in self._spares if now > needed_until or not self._is_healthy(each)]:
                self._drop_spare(spare)
                if spare not in warmed:  # It never became ready, and the next one might fail alike.
                    not_before = now + _SPARE_RETRY_SECONDS

            # No spare is booked while a request waits, since it could take that request's hosts.
            if self._in_use and not self._pending and now >= not_before:
                while len(self._spares) < self._cluster.spares:
                    self._spares.append(self._book(self._banned() | self._suspects(), self._spares_wakeup))

            # A new spare starts at -1, so that it is announced even if there is nothing to preload.
            warmed = {spare: warmed.get(spare, -1) for spare in self._spares if spare.is_ready}
            for spare in warmed:
                if warmed[spare] < len(self._preloads):
                    warmed[spare] = len(self._preloads)
                    self._shared.spawn(self._warm_spare, spare, list(self._preloads))

            # Each spare that is ready can serve one of the oldest requests.
            for pending in itertools.islice(self._pending, len(warmed)):
                pending.wakeup.set()

    def _drop_spare(self, spare: Booking) -> None:
        self._spares.remove(spare)
        spare.cancel()
        if spare.failure and not isinstance(spare.failure, Preempted):
            self._suspect(spare.blamed)

    async def _warm_spare(self, spare: Booking, preloads: Sequence[_Preload]) -> None:
        """Start these warm parents on a spare's hosts, and announce it unless more are wanted by then."""

        async def warm(host: Host) -> None:
            with suppress(CannotStart):
                for preload, env in preloads:
                    await host.warm_own(preload, env)

        async with trio.open_nursery() as nursery:
            for host in spare.hosts:
                nursery.start_soon(warm, host)
        if spare in self._spares and spare.is_usable and len(preloads) == len(self._preloads):
            self._emit(SpareReady(spare.names))


class Pools:
    """A service of the tree. Equal allocators share a pool, and so their spares and their suspects."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._pools: list[tuple[Scheduler, Pool]] = []

    def of(self, cluster: Scheduler) -> Pool:
        """The pool for this allocator. They are searched and not hashed, since a setting may be a list or a
        dict.
        """
        for known, pool in self._pools:
            if known == cluster:
                return pool
        pool = Pool(cluster, self._shared)
        self._pools.append((cluster, pool))
        return pool
