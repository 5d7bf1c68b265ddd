"""The bookings of one allocator: which request gets which, the spares, and the hosts to stay off."""

import itertools
import math
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from otptorch.cluster.allocator import Request
from otptorch.cluster.booking import Booking, Scheduler
from otptorch.cluster.claims import Claims
from otptorch.cluster.sharing import SharedFolders
from otptorch.cluster.shipping import Cargo
from otptorch.journal.causes import LostHost, Preempted, Refused
from otptorch.journal.events import Event, SpareReady, SpareTaken
from otptorch.runtime import wire
from otptorch.runtime.host import CannotStart, Host
from otptorch.runtime.placement import Machine
from otptorch.tree.node import Shared

_RETRY_SECONDS = 5.0
_SPARE_RETRY_SECONDS = 60.0
# A refusal that comes later than this, while others train, is no reason to end them.
_LATE_SECONDS = 300.0
# Spares outlast the last holder by this much, since it may be about to ask again.
_LINGER_SECONDS = 10.0


class _Bell:
    def __init__(self) -> None:
        self._rung = trio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self, deadline: float) -> None:
        with trio.move_on_at(deadline):
            await self._rung.wait()
        self._rung = trio.Event()


@dataclass(eq=False)
class _Wish:
    request: Request
    bookings: list[Booking] = field(default_factory=list)
    bell: _Bell = field(default_factory=_Bell)
    # The least exclusion that the scheduler has refused.
    refused: frozenset[str] | None = None
    was_refused: bool = False
    not_before: float = 0.0
    made_at: float = field(default_factory=trio.current_time)
    reason: str = ""
    _gist: str = ""

    def wait_because(self, booking: Booking, reason: str) -> None:
        """Says so once, though each new booking is refused again, in words that may hold its own name."""
        if (gist := reason.replace(booking.name, "")) not in ("", self._gist):
            self.reason, self._gist = reason, gist
            self.request.waiting(reason)


class Pool:
    def __init__(self, cluster: Scheduler, shared: Shared) -> None:
        self._cluster = cluster
        self._shared = shared
        self._address = cluster.controller_address()
        folders = [str(path) for path in cluster.shared]
        self._cargo = Cargo([str(path) for path in cluster.ship], folders)
        self._shared_folders = SharedFolders(folders)
        self._wishes: dict[_Wish, None] = {}
        self._lent: set[Booking] = set()
        self._served: set[str] = set()
        self._path = ""
        self._suspect_until: dict[str, float] = {}
        self._spares: list[Booking] = []
        self._spares_bell = _Bell()
        self._preloads: list[tuple[Sequence[str], Mapping[str, str]]] = []
        if cluster.spares:
            shared.supervise("keeper of spares", self._keep_spares)

    @asynccontextmanager
    async def lend(self, request: Request) -> AsyncIterator[Sequence[Host]]:
        self._path = request.path.rpartition("/")[0] or request.path
        self._suspect(request.suspects)
        self._wishes[wish := _Wish(request)] = None
        try:
            booking = await self._grant(wish)
        finally:
            del self._wishes[wish]
            for surplus in wish.bookings:
                surplus.cancel()
            self._spares_bell.ring()
        self._lent.add(booking)
        self._served.add(request.path)
        for host in booking.hosts:
            host.warm = partial(self._warm, host)
        try:
            yield booking.hosts
        finally:
            self._lent.remove(booking)
            booking.cancel()
            self._spares_bell.ring()

    def _suspect(self, names: Iterable[str]) -> None:
        self._suspect_until |= dict.fromkeys(names, trio.current_time() + self._cluster.quarantine)

    def _has_new_suspect(self, booking: Booking) -> bool:
        """A host that a failed replica has just given back is the first that a waiting job is granted."""
        since = booking.booked_at + self._cluster.quarantine
        unknown = set(booking.names) - booking.exclude
        return any(name in self._banned() or self._suspect_until.get(name, 0) > since for name in unknown)

    def _suspects(self) -> frozenset[str]:
        now = trio.current_time()
        self._suspect_until = {name: end for name, end in self._suspect_until.items() if end > now}
        return frozenset(self._suspect_until)

    def _banned(self) -> frozenset[str]:
        return frozenset(self._shared.service(Machine).banned)

    def _is_sound(self, spare: Booking) -> bool:
        return spare.is_usable and (self._suspects() | self._banned()).isdisjoint(spare.names)

    async def _grant(self, wish: _Wish) -> Booking:
        limit = trio.current_time() + self._cluster.queue_timeout
        while (now := trio.current_time()) < limit:
            for booking in [each for each in wish.bookings if each.failure or each.is_ready]:
                wish.bookings.remove(booking)
                if booking.is_usable and not self._has_new_suspect(booking):
                    return booking
                booking.cancel()
                self._bear(wish, booking)
            if spare := next((each for each in self._spares if each.is_ready and self._is_sound(each)), None):
                self._spares.remove(spare)
                wish.request.emit(SpareTaken(spare.names))
                return spare
            exclude = self._exclusion(wish)
            # Once a quarantine is over, a second booking races the first, which keeps its place in the queue.
            if now >= wish.not_before and all(exclude < each.exclude for each in wish.bookings):
                for middle in wish.bookings[1:]:
                    middle.cancel()
                wish.bookings[1:] = [self._book(exclude, wish.bell)]
            if wish.bookings:
                wish.wait_because(wish.bookings[-1], wish.bookings[-1].reason)
            retry = wish.not_before if wish.not_before > now else math.inf
            await wish.bell.wait(min(limit, retry, *self._suspect_until.values()))
        waited = f"no hosts came within the queue_timeout of {self._cluster.queue_timeout:g} s"
        raise CannotStart(Refused(f"{waited}: {wish.reason}" if wish.reason else waited))

    def _exclusion(self, wish: _Wish) -> frozenset[str]:
        """All suspects; or if the scheduler has refused that, only this request's own; or else none."""
        banned, suspects = self._banned(), self._suspects()
        wider = (banned | suspects, banned | (suspects & wish.request.suspects))
        return next((names for names in wider if wish.refused is None or names < wish.refused), banned)

    def _bear(self, wish: _Wish, booking: Booking) -> None:
        """Raises, unless another booking may do better than this one, which has failed."""
        now = trio.current_time()
        if not isinstance(booking.failure, Preempted):
            self._suspect(booking.blamed)
        is_late = bool(self._served) and now - wish.made_at > _LATE_SECONDS
        match booking.failure:
            case Refused() if booking.exclude > self._banned() and not booking.hosts:
                # Not at the first refusal: the job that this one replaces may still fill a quota.
                wish.refused = booking.exclude if wish.was_refused else None
                wish.was_refused, wish.not_before = True, now if wish.was_refused else now + 1
            case Refused(message) if wish.request.path in self._served or is_late:
                # These settings have worked, so a quota is full for now, or one host is unfit.
                wish.wait_because(booking, message)
                wish.refused, wish.not_before = None, now + _RETRY_SECONDS
            case Refused() | LostHost() as cause:
                raise CannotStart(cause)
            case Preempted():
                wish.not_before = now + 1

    def _book(self, exclude: frozenset[str], bell: _Bell) -> Booking:
        booking = Booking(self._cluster, exclude, bell.ring)
        self._shared.service(Claims).start(
            self._cluster, partial(booking.run, self._shared, address=self._address, equip=self._equip)
        )
        return booking

    def _emit(self, event: Event) -> None:
        event.path = self._path
        self._shared.journal.emit(event)

    async def _equip(self, host: Host) -> None:
        if shipment := await self._cargo.deliver(host):
            self._emit(shipment)
        await self._shared_folders.check(host)

    async def _warm(self, host: Host, preload: Sequence[str], env: Mapping[str, str]) -> wire.Warmed:
        if (preload, env) not in self._preloads:
            self._preloads.append((preload, env))
            self._spares_bell.ring()
        return await host.warm_own(preload, env)

    async def _keep_spares(self) -> None:
        warmed: dict[Booking, int] = {}
        needed_until = not_before = 0.0
        while True:
            await self._spares_bell.wait(trio.current_time() + 1)
            now = trio.current_time()
            needed_until = now + _LINGER_SECONDS if self._lent or self._wishes else needed_until
            for spare in [each for each in self._spares if now > needed_until or not self._is_sound(each)]:
                self._spares.remove(spare)
                spare.cancel()
                self._suspect(() if isinstance(spare.failure, Preempted | None) else spare.blamed)
                not_before = not_before if spare in warmed else now + _SPARE_RETRY_SECONDS
            # Never ahead of a request, whose hosts it could take.
            while (
                len(self._spares) < self._cluster.spares
                and self._lent
                and not self._wishes
                and now >= not_before
            ):
                self._spares.append(self._book(self._banned() | self._suspects(), self._spares_bell))
            warmed = {spare: warmed.get(spare, -1) for spare in self._spares if spare.is_ready}
            for spare in warmed:
                if warmed[spare] < len(self._preloads):
                    warmed[spare] = len(self._preloads)
                    self._shared.spawn(self._warm_spare, spare, list(self._preloads))
            for wish in itertools.islice(self._wishes, len(warmed)):
                wish.bell.ring()

    async def _warm_spare(
        self,
        spare: Booking,
        preloads: Sequence[tuple[Sequence[str], Mapping[str, str]]],
    ) -> None:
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
        if not (pool := next((pool for known, pool in self._pools if known == cluster), None)):
            self._pools.append((cluster, pool := Pool(cluster, self._shared)))
        return pool
