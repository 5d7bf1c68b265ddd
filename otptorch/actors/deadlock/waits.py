"""The actor's side: telling the controller of the waits that hold this actor up for long."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Protocol

import trio

from otptorch.actors.current import Handling, current_actor, current_handling
from otptorch.actors.deadlock.messages import Blocker, BreakWait, ConfirmWait, WaitReport
from otptorch.actors.errors import Deadlock
from otptorch.runtime.link import current_link

# How often the waits are looked at. One that is seen twice is reported.
_LOOK_SECONDS = 0.5
# How long an actor that is waited for may take to show that it has sent nothing.
CONFIRM_SECONDS = 3.0


class Awaited(Protocol):
    """An actor, as its caller holds it."""

    @property
    def blocker(self) -> Blocker: ...

    async def catch_up(self) -> None:
        """Waits until all that the actor has sent us so far has arrived."""


class _Wait:
    """One block of `waiting_for`. It belongs to the Trio run that made it, which `token` reaches."""

    def __init__(self, handling: Handling, awaited: Callable[[], Sequence[Awaited]], needs_all: bool) -> None:
        self.id = next(_ids)
        self.token = trio.lowlevel.current_trio_token()
        self.scope = trio.CancelScope()
        self.deadlock: Deadlock | None = None
        self._handling = handling
        self._awaited = awaited
        self._needs_all = needs_all
        self._began = time.time()
        self._was_seen = False
        self._reported: tuple[Blocker, ...] = ()

    def _blockers(self) -> tuple[Blocker, ...]:
        # A task may outlive the endpoint that started it, and then it holds nothing up.
        if self._handling.is_over:
            return ()
        return tuple(each.blocker for each in self._awaited())

    def look(self) -> None:
        """Called at intervals. The first look reports nothing, so a quick call costs no message."""
        if self._was_seen:
            self._report(self._blockers())
        self._was_seen = True

    def end(self) -> None:
        self._awaited = list
        self._report(())

    def _report(self, blockers: tuple[Blocker, ...]) -> None:
        """Tell the controller who holds this wait up, if that has changed. Nobody means that it is over."""
        if blockers == self._reported:
            return
        self._reported = blockers
        if blockers:
            _reported[self.id] = self
        else:
            del _reported[self.id]
        doing = self._handling.doing
        has_caller = self._handling.has_caller
        current_link().send(
            WaitReport(self.id, current_actor.name, doing, has_caller, self._began, blockers, self._needs_all)
        )

    def hear(self, order: ConfirmWait | BreakWait) -> None:
        match order:
            case ConfirmWait():
                with suppress(RuntimeError):  # The Trio run is ending, and the wait with it.
                    trio.lowlevel.spawn_system_task(self._confirm, order)
            case BreakWait() if self._blockers():
                self.deadlock = Deadlock(order.message, order.actors)
                self.scope.cancel()

    async def _confirm(self, order: ConfirmWait) -> None:
        """Send the order back if its blockers still hold us up, once we have read all that they have sent."""
        with trio.move_on_after(CONFIRM_SECONDS):
            for each in self._awaited():
                if each.blocker in order.blockers:
                    await each.catch_up()
            if order.blockers <= set(self._blockers()):
                current_link().send(order)


_ids = itertools.count()
# The waits of all of this process's Trio runs that the controller knows of.
_reported: dict[int, _Wait] = {}
# One Trio run's waits, for as long as a task looks at them.
_running = trio.lowlevel.RunVar[set[_Wait] | None]("waits")
_NOT_WATCHED = nullcontext()


def waiting_for(
    awaited: Callable[[], Sequence[Awaited]], *, needs_all: bool = True
) -> AbstractContextManager[None]:
    """A block that waits for other actors. It raises Deadlock if they wait for this one in turn.

    `awaited` says who holds it up at present. Nothing is watched unless the block is part of an actor's
    constructor, endpoint or clean-up, since no other code keeps an actor from its messages.
    """
    handling = current_handling()
    if handling is None:
        return _NOT_WATCHED
    return _watched(_Wait(handling, awaited, needs_all))


@contextmanager
def _watched(wait: _Wait) -> Iterator[None]:
    waits = _running.get(None)
    if waits is None:
        waits = set()
        _running.set(waits)
        trio.lowlevel.spawn_system_task(_look_at, waits)
    waits.add(wait)
    try:
        with wait.scope:
            yield
    finally:
        waits.remove(wait)
        wait.end()
    if wait.deadlock and wait.scope.cancelled_caught:
        raise wait.deadlock from None


async def _look_at(waits: set[_Wait]) -> None:
    """Look at a Trio run's waits until none is left. The next wait then starts this task again."""
    while True:
        await trio.sleep(_LOOK_SECONDS)
        if not waits:
            break
        for wait in waits:
            wait.look()
    _running.set(None)


def hear_orders() -> None:
    """Has this process's link pass the controller's orders on to the waits that they name."""

    def pass_on(order: ConfirmWait | BreakWait) -> None:
        wait = _reported.get(order.id)
        if wait:
            with suppress(trio.RunFinishedError):
                wait.token.run_sync_soon(wait.hear, order)

    current_link().on(ConfirmWait, pass_on)
    current_link().on(BreakWait, pass_on)
