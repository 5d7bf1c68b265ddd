"""The live side of a tree: a child's place in it (`Node`), one attempt of it (`Context`), and its `Handle`.

An attempt goes through these states:

    starting   its task runs, and its supervisor waits in `Context.start`
    running    it has called `started`
    stopping   `stop` has cancelled it, and waits for its grace
    overdue    it has outlasted that grace. Python cannot kill a task, so its supervisor goes on without it.
    ended      its `run` is over, and `outcome` is set. Any state can lead here.

Its supervisor hears of each end once: as the result of `start` if the attempt never came up, and otherwise
through the `ended` callback. An overdue attempt calls that too, to say that its name is free again.
"""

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
from otptorch.tree.timeouts import wait_awake
from otptorch.tree.unmended import UnmendedFailures
from otptorch.tree.write_ahead import WriteAhead

T = TypeVar("T")

# Even with no grace, a task needs a few turns of the loop to unwind.
_LEAST_GRACE = 0.1


class Shared:
    """What all of a tree's nodes have in common: the journal, the services, and what is still running."""

    def __init__(self, journal: Journal, nursery: trio.Nursery, root: str = ".") -> None:
        self.journal = journal
        self.unmended = UnmendedFailures()
        # Every live attempt, but for supervisors that have nothing to do until a child ends or someone asks.
        self.busy: set[Context] = set()
        # Called when `busy` becomes empty, which is how `otp.run` knows that nothing is left to do.
        self.on_quiet: Callable[[], None] = lambda: None
        # Stops the tree in order, and has it raise this error.
        self.give_up: Callable[[GaveUp], None] = lambda error: None
        # What earlier controllers of this run have done.
        self.past = Past()
        # Set if a later controller may go on from this one's journal.
        self.write_ahead: WriteAhead | None = None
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
        self.path: str = spec.name
        self.labels: dict[str, int] = dict(spec.labels)
        if parent:
            self.path = f"{parent.path}/{spec.name}"
            self.labels = parent.labels | self.labels
        self.attempts = 0
        # The present attempt, from its beginning until its end.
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
        """Whether an attempt has started and has not yet ended."""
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
        """The attempt under an earlier controller, if this start is to go on from it. See past.py.

        Either way, the count of attempts goes on from that controller's.
        """
        past = self.shared.past.take(self.path)
        if past is None:
            return None
        self.attempts = past.attempt
        # The past of the child's supervisor. The root has none, and gets a blank one.
        above: NodePast | None = NodePast()
        if self.parent:
            supervisor = self.parent.context
            # A child that is started after the boot has been asked for anew, even if it has an old name.
            if supervisor is None or supervisor.has_started:
                return None
            above = supervisor.past
        if not above:
            return None
        if past.is_running:
            return past if past.can_resume else None
        # An exit from before its supervisor's last exit belongs to an earlier attempt of that supervisor.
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
        # Set once the attempt has started, or it is certain that it never will.
        self.settled = trio.Event()
        self.ended = trio.Event()
        self.outcome: Exit | None = None
        # Whatever serves this attempt, for its handle to find: a supervisor's Server, or a process's Group.
        self.server: Any = None
        self.grace = max(node.spec.stop_bound, _LEAST_GRACE)
        # When the grace runs out. It counts from the first `stop`, however many follow.
        self._deadline = math.inf
        self._stop_wait: trio.CancelScope | None = None
        self._overdue = False
        # The exit that was reported when the attempt missed its start_timeout.
        self._timed_out: Exit | None = None
        # The host and pid of its `child_started` event, which `child_exited` repeats.
        self._where: dict[str, Any] = {}

    @property
    def is_resumed(self) -> bool:
        """Whether this attempt began under an earlier controller."""
        return self.past is not None

    def started(self, *, host: str | None = None, pid: int | None = None, **budget: Any) -> None:
        """Report that the child is up. The arguments go into its `child_started` event."""
        if self.settled.is_set() or self._timed_out:  # Too late: its supervisor has had another answer.
            return
        self.has_started = True
        self._where = {"host": host, "pid": pid}
        self.shared.unmended.mend(self.path)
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

        `ended` is called when the attempt ends, unless the result of this call has reported that end.
        """
        nursery.start_soon(self._run_and_tell, ended, name=self.path)
        limit = self.node.spec.start_timeout
        await wait_awake(self.settled, limit)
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
            # An outcome that was set beforehand stands. A child that was cancelled has given none.
            outcome = self.outcome or outcome or self.exit("shutdown")
            # A child that was stopped for being late has failed, however cleanly it stopped.
            if self._timed_out and not outcome.failed:
                outcome = self._timed_out
            self._record(outcome)
        return outcome

    def _repeat(self, event: ChildExited, gave_up: SupervisorGaveUp | None) -> Exit:
        """End with the exit that an earlier controller journalled, and do not journal it again."""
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
        """Make `outcome` the end of this attempt, and tell all who wait for it."""
        self.outcome = self.node.last_exit = outcome
        if self.node.context is self:
            self.node.context = None
        self.shared.busy.discard(self)
        # Only an exit by giving up has a `why`. A failed start is reported to whoever asked for the start.
        if outcome.why and self.has_started:
            self.shared.unmended.add(outcome)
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
        """For a supervisor whose last children have outlasted `grace`: stop its parent's wait at once."""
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
        """Subscribe to this child's exits, for the length of a `with` block.

        Args:
            buffer: How many exits may wait to be read. A reader that falls further behind loses the oldest.

        Raises:
            ValueError: `buffer` is not a whole number, 1 or more.

        Example:
            ```python
            with tree["root/poller"].monitor() as exits:
                async for exit in exits:
                    print(exit.reason)
            ```
        """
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
