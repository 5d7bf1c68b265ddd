"""The live side of a tree: a child's place in it, one attempt of that child, and its handle."""

import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Protocol, TypeVar, cast

import trio

from otptorch.journal.causes import Cause, Hung, Party
from otptorch.journal.events import (
    ChildExited,
    ChildStarted,
    Event,
    Incident,
    Reason,
    StopOverdue,
    SupervisorGaveUp,
)
from otptorch.journal.journal import Journal
from otptorch.tree.exceptions import is_own_exit, leaves, release_locals
from otptorch.tree.exits import Exit, GaveUp, Shutdown
from otptorch.tree.past import NodePast, Past
from otptorch.tree.policy import ChildRules
from otptorch.tree.services import run_service
from otptorch.tree.timeouts import move_on_after_awake

T = TypeVar("T")

# Even with no grace, a task needs a few turns of the loop to unwind.
_LEAST_GRACE = 0.1


class Shared:
    """What all of a tree's nodes have in common."""

    def __init__(self, journal: Journal, nursery: trio.Nursery, root: str = ".") -> None:
        self.journal = journal
        # Supervisors that gave up and have not started since.
        self.abandoned: dict[str, Exit] = {}
        # Losses that no restart can mend. The tree runs on, but raises the first of them at its end.
        self.losses: list[Exit] = []
        # Every live attempt, but for supervisors that have nothing to do until a child ends or someone asks.
        self.busy: set[Context] = set()
        self.on_quiet: Callable[[], None] = lambda: None
        # Stops the tree in order, and has it raise this error.
        self.give_up: Callable[[GaveUp], None] = lambda error: None
        # What earlier controllers of this run have done.
        self.past = Past()
        self._root = root
        self._nursery = nursery
        self._services: dict[object, object] = {}

    def service(self, kind: Callable[["Shared"], T]) -> T:
        """The tree's one instance of `kind`, made on first use."""
        if kind not in self._services:
            self._services[kind] = kind(self)
        return cast(T, self._services[kind])

    def provide(self, kind: Callable[["Shared"], T], instance: T) -> None:
        """Make this the tree's instance of `kind`, before anyone has asked for it."""
        self._services[kind] = instance

    def spawn(self, task: Callable[..., Awaitable[object]], *args: object) -> None:
        """Run a task once. It is cancelled only after the last child has stopped.

        An exception from it ends the tree. For a task that can be begun again, use `supervise`.
        """
        self._nursery.start_soon(task, *args)

    def supervise(
        self,
        name: str,
        task: Callable[..., Awaitable[object]],
        *args: object,
        clean_up: Callable[[], None] = lambda: None,
    ) -> None:
        """Like `spawn`, but if `task(*args)` raises, journal that as `service_failed` and call it again.

        At the sixth failure in a minute, the tree stops in order and raises GaveUp. A task that returns is
        done. `clean_up` is called after its last run, to close what the runs share, such as a listener.

            shared.supervise("hang watch", self._watch)
        """

        async def run() -> None:
            try:
                await run_service(self.journal, self._root, name, partial(task, *args))
            except GaveUp as error:
                self.give_up(error)
            finally:
                clean_up()

        self._nursery.start_soon(run, name=name)

    def mark_idle(self, supervisor: "Context") -> None:
        """This supervisor has nothing to do until a child ends or someone asks."""
        self.busy.discard(supervisor)
        if not self.busy:
            self.on_quiet()


class NodeSpec(ChildRules, Protocol):
    """What the live tree needs of a spec. `Child` is the one implementation, and describes each member."""

    @property
    def labels(self) -> Mapping[str, int]: ...
    @property
    def shutdown(self) -> float: ...
    @property
    def start_timeout(self) -> float: ...
    @property
    def stop_bound(self) -> float: ...
    def make_handle(self, node: "Node") -> "Handle": ...
    async def run(self, context: "Context") -> Exit: ...


class Node:
    """A child's place in the tree. It outlives the child's attempts."""

    def __init__(self, spec: NodeSpec, parent: "Node | None", shared: Shared) -> None:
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

    def begin(self, allocation: object) -> "Context":
        """Make the context of a new attempt."""
        past = self._continued_past()
        if past is None:
            self.attempts += 1
        self.context = Context(self, allocation, past)
        self.shared.busy.add(self.context)
        return self.context

    def _continued_past(self) -> NodePast | None:
        """The attempt under an earlier controller, if this start is to go on from it. See past.py."""
        past = self.shared.past.take(self.path)
        if past is None:
            return None
        self.attempts = past.attempt
        above: NodePast | None = NodePast()
        if self.parent:
            supervisor = self.parent.context
            # A child that is started after the boot has been asked for anew, even if it has an old name.
            above = supervisor.past if supervisor and not supervisor.has_started else None
        if not above:
            return None
        if past.is_running:
            return past if past.can_resume else None
        if past.exit is None or past.exited_at < above.exited_at:
            return None
        # A permanent child that was told to stop has not ended by itself, so it is no failure.
        if past.exit.reason == "shutdown" and self.spec.restart == "permanent" and self.parent:
            return None
        return past


class Context:
    """One attempt of a child, as its `run` sees it."""

    def __init__(self, node: Node, allocation: object, past: NodePast | None = None) -> None:
        self.node = node
        # Set if this attempt began under an earlier controller.
        self.past = past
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
        # Whatever serves this attempt, for its handle to find.
        self.server: Any = None
        self.grace = max(node.spec.stop_bound, _LEAST_GRACE)
        self._deadline = math.inf
        self._stop_wait: trio.CancelScope | None = None
        self._overdue = False
        self._timed_out: Exit | None = None
        self._where: dict[str, Any] = {}

    @property
    def is_resumed(self) -> bool:
        return self.past is not None

    def started(self, *, host: str | None = None, pid: int | None = None, **budget: Any) -> None:
        """Report that the child is up. The arguments go into its `child_started` event."""
        if self.settled.is_set() or self._timed_out:  # Too late: its supervisor has had another answer.
            return
        self.has_started = True
        self._where = {"host": host, "pid": pid}
        self.shared.abandoned.pop(self.path, None)
        self.settled.set()
        if self.shared.journal.subscribers and not (self.past and self.past.is_announced):
            self.emit(ChildStarted(**self._where, **budget))

    def emit(self, event: Event) -> None:
        """Journal an event, stamped with this attempt's path, number and labels."""
        event.path = event.path or self.path
        event.attempt = self.attempt
        for field, value in self.node.labels.items():
            setattr(event, field, value)
        self.shared.journal.emit(event)

    def exit(
        self, reason: Reason, error: Cause | BaseException | None = None, culprit: Party | None = None
    ) -> Exit:
        """Make an exit of this attempt. It takes effect when `run` returns it."""
        spoils = self.allocation is not None and getattr(error, "needs_new_hosts", False)
        return Exit(self.path, self.attempt, reason, error, culprit, spoils_allocation=spoils)

    async def start(self, nursery: trio.Nursery, ended: Callable[["Context"], None]) -> Exit | None:
        """Run this attempt in `nursery` and wait until it is up. Returns its exit if it did not get there.

        `ended` is called at an end that this has not already reported.
        """
        nursery.start_soon(self._run_and_tell, ended, name=self.path)
        limit = self.node.spec.start_timeout
        with move_on_after_awake(limit):
            await self.settled.wait()
        if self.has_started:
            return None
        if self.outcome is None:
            cause = Hung(limit, "It did not start within its start_timeout.")
            self.outcome = self._timed_out = self.exit("crash", cause)
            self.emit(Incident(Party(self.path), [], cause, 0))
        if not self.ended.is_set():
            await self.stop()
        return self.outcome

    # Ctrl-C must not land in the bookkeeping: a shielded child that nobody stops would run for ever.
    @trio.lowlevel.enable_ki_protection
    async def _run_and_tell(self, ended: Callable[["Context"], None]) -> None:
        await self.run()
        if self.has_started or self._overdue:
            ended(self)

    async def run(self) -> Exit:
        """Run the child to its end, however that comes, and record it."""
        if self.past and self.past.exit:
            return self._repeat(self.past.exit, self.past.gave_up)
        outcome = None
        try:
            with self.scope:
                outcome = await self.node.spec.run(self)
        except BaseException as error:
            if not is_own_exit(error):
                raise
            outcome = self.exit_by(error)
        finally:
            outcome = self.outcome or outcome or self.exit("shutdown")
            if self._timed_out and not outcome.failed:  # It only saw that it was told to stop.
                outcome = self._timed_out
            self._record(outcome)
        return outcome

    def _repeat(self, event: ChildExited, gave_up: SupervisorGaveUp | None) -> Exit:
        """End as this attempt has under an earlier controller, whose journal has that already."""
        outcome = self.exit(event.reason, event.cause)
        if gave_up and outcome.failed:
            outcome = replace(outcome, why=gave_up.reason)
        self.has_started = True
        self._record(outcome, is_news=False)
        return outcome

    def exit_by(self, error: BaseException) -> Exit:
        """The exit that an exception means. Shutdown and `sys.exit(0)` are no failures."""
        errors = leaves(error)
        others = [leaf for leaf in errors if not isinstance(leaf, SystemExit) or leaf.code]
        failures = [leaf for leaf in others if not isinstance(leaf, Shutdown)]
        if failures:
            return self.exit("crash", failures[0] if len(failures) == 1 else error)
        return self.exit("shutdown" if others else "normal")

    def _record(self, outcome: Exit, *, is_news: bool = True) -> None:
        self.outcome = self.node.last_exit = outcome
        if self.node.context is self:
            self.node.context = None
        self.shared.busy.discard(self)
        if outcome.why and self.has_started:
            self.shared.abandoned[self.path] = outcome
        # Before any subscriber runs: if one raises, nobody may be left waiting.
        self.settled.set()
        self.ended.set()
        if isinstance(outcome.error, BaseException):
            release_locals(outcome.error)
        for monitor in list(self.node.monitors):
            monitor(outcome)
        if self.shared.journal.subscribers and is_news:
            self.emit(ChildExited(outcome.reason, outcome.cause, **self._where))

    async def stop(self) -> bool:
        """Tell the child to stop, and wait. False if it outlasts its grace, which it gets only once."""
        self.scope.cancel()
        self._deadline = min(self._deadline, trio.current_time() + self.grace)
        if not self._overdue:
            with trio.move_on_at(self._deadline) as self._stop_wait:
                await self.ended.wait()
        if not self._overdue and not self.ended.is_set():
            self._overdue = True
            self.emit(StopOverdue(self.grace))
        return self.ended.is_set()

    def mark_overdue(self, grace: float) -> None:
        """All that is left of this supervisor has outlasted `grace`, so its own stop need wait no longer."""
        self.grace = min(self.grace, grace)
        self._overdue = True
        if self._stop_wait:
            self._stop_wait.cancel()


class Handle:
    """A child of a live tree, as `tree[path]` gives it. It stays valid across the child's restarts.

    Attributes:
        name: The child's name.
        path: Its path in the tree.
        running: Whether an attempt is running now.
    """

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
        if not isinstance(buffer, int) or buffer < 1:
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
