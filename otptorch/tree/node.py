"""The live side of a tree: a child's place in it, one attempt of that child, and its handle."""

import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

import trio

from otptorch.journal.causes import Cause, Party
from otptorch.journal.events import ChildExited, ChildStarted, Event, Reason
from otptorch.journal.journal import Journal
from otptorch.tree.exits import Exit, Shutdown

if TYPE_CHECKING:
    from otptorch.tree.child import Child

T = TypeVar("T")


class Shared:
    """What all of a tree's nodes have in common."""

    def __init__(self, journal: Journal, nursery: trio.Nursery) -> None:
        self.journal = journal
        # Supervisors that gave up and have not started since.
        self.abandoned: dict[str, Exit] = {}
        # Called whenever a supervisor has nothing left to do.
        self.on_wait: Callable[[], None] = lambda: None
        self._nursery = nursery
        self._services: dict[object, object] = {}

    def service(self, kind: Callable[["Shared"], T]) -> T:
        """The tree's one instance of `kind`, made on first use."""
        if kind not in self._services:
            self._services[kind] = kind(self)
        return cast(T, self._services[kind])

    def spawn(self, task: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a task that is cancelled only after the last child has stopped."""
        self._nursery.start_soon(task, *args)


class Node:
    """A child's place in the tree. It outlives the child's attempts."""

    def __init__(self, spec: "Child", parent: "Node | None", shared: Shared) -> None:
        self.spec = spec
        self.parent = parent
        self.shared = shared
        self.path: str = f"{parent.path}/{spec.name}" if parent else spec.name
        self.labels: dict[str, int] = {**(parent.labels if parent else {}), **spec.labels}
        self.attempts = 0
        self.context: Context | None = None
        self.last_exit: Exit | None = None
        # The children listed now, and those of the spec, which come back when this node starts afresh.
        self.children: dict[str, Node] = {}
        self.declared: dict[str, Node] = {}
        self.monitors: list[Callable[[Exit], None]] = []

    @cached_property
    def handle(self) -> "Handle":
        return self.spec.make_handle(self)

    @property
    def running(self) -> bool:
        return self.context is not None and self.context.has_started

    @property
    def quiet(self) -> bool:
        """Whether nothing runs here or below, and nothing is about to."""
        if self.context is None:
            return True
        return self.context.waiting() and all(child.quiet for child in self.children.values())

    def begin(self, allocation: object) -> "Context":
        self.attempts += 1
        self.context = Context(self, allocation)
        return self.context


class Context:
    """One attempt of a child, as its `run` sees it."""

    def __init__(self, node: Node, allocation: object) -> None:
        self.node = node
        self.path = node.path
        self.shared = node.shared
        self.attempt = node.attempts
        # What the nearest supervisor with `on=` holds.
        self.allocation = allocation
        # Shielded, because cancelling a nursery would stop its children in no order.
        self.scope = trio.CancelScope(shield=True)
        self.has_started = False
        self.settled = trio.Event()  # It has started, or never will.
        self.ended = trio.Event()
        self.outcome: Exit | None = None
        # A supervisor replaces these two, to take requests and to say when it has nothing to do.
        self.server: Any = None
        self.waiting: Callable[[], bool] = bool
        self._where: dict[str, Any] = {}

    def started(self, *, host: str | None = None, pid: int | None = None) -> None:
        if self.has_started:
            return
        self.has_started = True
        self._where = {"host": host, "pid": pid}
        self.shared.abandoned.pop(self.path, None)
        if self.shared.journal.subscribers:
            self.emit(ChildStarted(**self._where))
        self.settled.set()

    def emit(self, event: Event) -> None:
        event.path = event.path or self.path
        event.attempt = self.attempt
        for field, value in self.node.labels.items():
            setattr(event, field, value)
        self.shared.journal.emit(event)

    def exit(
        self, reason: Reason, error: Cause | BaseException | None = None, culprit: Party | None = None
    ) -> Exit:
        spoils = self.allocation is not None and getattr(error, "needs_new_hosts", False)
        return Exit(self.path, self.attempt, reason, error, culprit, spoils_allocation=spoils)

    async def run(self) -> Exit:
        """Run the child to its end, however that comes, and record it."""
        # KeyboardInterrupt and its like pass through: they end the tree and restart nothing.
        outcome = None
        try:
            with self.scope:
                outcome = await self.node.spec.run(self)
        except (Exception, SystemExit) as error:
            outcome = self.exit_by(error)
        finally:
            outcome = self._record(self.outcome or outcome or self.exit("shutdown"))
        return outcome

    def exit_by(self, error: BaseException) -> Exit:
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        if isinstance(error, SystemExit) and not error.code:
            return self.exit("normal")
        return self.exit("shutdown") if isinstance(error, Shutdown) else self.exit("crash", error)

    def _record(self, outcome: Exit) -> Exit:
        self.outcome = self.node.last_exit = outcome
        if self.node.context is self:
            self.node.context = None
        if outcome.why and self.has_started:
            self.shared.abandoned[self.path] = outcome
        if self.shared.journal.subscribers:
            self.emit(ChildExited(outcome.reason, outcome.cause, **self._where))
        for monitor in list(self.node.monitors):
            monitor(outcome)
        self.settled.set()
        self.ended.set()
        return outcome

    async def stop(self) -> bool:
        """Tell the child to stop, and wait. False if it is still there after its grace."""
        self.scope.cancel()
        # Even with no grace, a task needs a few turns of the loop to unwind.
        bound = max(self.node.spec.stop_bound, 0.1)
        with trio.move_on_after(bound):
            await self.ended.wait()
        return self.ended.is_set()


class Handle:
    """A child of a live tree. It stays valid across the child's restarts."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.path} {'running' if self.running else 'stopped'}>"

    @property
    def name(self) -> str:
        return self._node.spec.name

    @property
    def path(self) -> str:
        return self._node.path

    @property
    def running(self) -> bool:
        return self._node.running

    @property
    def attempt(self) -> int:
        """How many times the child has been started."""
        return self._node.attempts

    async def wait(self) -> Exit:
        """Wait for the running attempt to end. If none runs, return the last exit at once."""
        context = self._node.context
        if context is not None:
            await context.ended.wait()
        else:
            await trio.lowlevel.checkpoint()
        outcome = context.outcome if context else self._node.last_exit
        return outcome or Exit(self.path, 0, "shutdown")

    @contextmanager
    def monitor(self, buffer: int = 1024) -> Iterator[trio.MemoryReceiveChannel[Exit]]:
        """Subscribe to this child's exits. A reader that falls `buffer` behind loses the oldest."""
        if not 1 <= buffer < math.inf:
            raise ValueError(f"buffer is {buffer!r}. Use a whole number, 1 or more.")
        send, receive = trio.open_memory_channel[Exit](buffer)

        def deliver(outcome: Exit) -> None:
            with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                if send.statistics().current_buffer_used == buffer:
                    receive.receive_nowait()
                send.send_nowait(outcome)

        self._node.monitors.append(deliver)
        try:
            with send, receive:
                yield receive
        finally:
            self._node.monitors.remove(deliver)
