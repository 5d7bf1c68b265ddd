"""One attempt of a supervisor: it carries out what policy.py decides, one message at a time."""

import random
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar, cast, get_args

import trio

from otptorch.journal.causes import Hung
from otptorch.journal.events import RestartDecided, StopOverdue, SupervisorGaveUp
from otptorch.tree import policy
from otptorch.tree.backoff import Backoff
from otptorch.tree.checks import check_choice
from otptorch.tree.child import Child
from otptorch.tree.exits import ChildError, Exit, StartFailed
from otptorch.tree.node import Context, Node

if TYPE_CHECKING:
    from otptorch.tree.supervisor import Supervisor

A = TypeVar("A")
T = TypeVar("T")

# Not the shared generator: a user's random.seed() must neither align the waits nor be disturbed by them.
_jitter = random.Random()


@dataclass(slots=True)
class _Ended:
    """An attempt ended by itself, or failed to start during a restart."""

    context: Context


@dataclass(slots=True, eq=False)
class _Resume:
    """A back-off is over."""

    group: Sequence[Node]


@dataclass(slots=True)
class _Request:
    perform: Callable[[Any], Awaitable[Any]]
    argument: object
    answered: trio.Event = field(default_factory=trio.Event)
    withdrawn: bool = False
    result: object = None
    error: Exception | None = None


async def start(context: Context, nursery: trio.Nursery, ended: Callable[[Context], None]) -> Exit | None:
    """Start an attempt and wait until it is up. Returns its exit if it did not get there."""

    async def run() -> None:
        await context.run()
        if context.has_started:
            ended(context)

    nursery.start_soon(run, name=context.path)
    limit = context.node.spec.start_timeout
    with trio.move_on_after(limit):
        await context.settled.wait()
    if context.has_started:
        return None
    if context.outcome is None:
        context.outcome = context.exit("crash", Hung(limit, "It did not start within its start_timeout."))
        await context.stop()
    return context.outcome


class Server:
    def __init__(self, spec: "Supervisor", context: Context, allocation: object) -> None:
        self.spec = spec
        self._context = context
        self._allocation = allocation
        node = context.node
        node.declared = {
            child.name: node.declared.get(child.name) or Node(child, node, node.shared)
            for child in spec.children
        }
        for child in spec.children:  # A spec that builds its subtree for each attempt brings new ones.
            node.declared[child.name].spec = child
        node.children = self._listed = dict(node.declared)
        # Children that run or are about to: the attempt whose end matters, or the back-off to wait for.
        self._active: dict[Node, Context | _Resume] = {}
        self._significant = 0
        self._history: list[float] = []
        self._failures: list[Exit] = []
        # Bounded by the number of children plus the number of callers, each of whom waits for an answer.
        self._mailbox: deque[_Ended | _Resume | _Request] = deque()
        self._mail = trio.lowlevel.ParkingLot()
        self._closed = False
        self._nursery: trio.Nursery

    async def run(self, drain: Callable[[], Awaitable[None]] | None) -> Exit:
        self._context.server, self._context.waiting = self, self._is_waiting
        async with trio.open_nursery() as self._nursery:
            try:
                outcome = await self._boot() or await self._serve()
                # Kept now, in case we are cancelled while the children stop.
                self._context.outcome = outcome
            finally:
                self._close_mailbox()
                with trio.CancelScope(shield=True):
                    if drain and self._context.outcome is None:
                        await drain()
                    for node in reversed(list(self._listed.values())):
                        await self._stop(node)
                self._nursery.cancel_scope.cancel()  # Only back-off timers are left.
        return outcome

    async def _boot(self) -> Exit | None:
        for node in list(self._listed.values()):
            if failure := await self._start(node):
                self._deactivate(node)
                why = f"{node.spec.name} did not start"
                return replace(self._context.exit("crash"), why=why, first=failure, last=failure)
        self._context.started()
        return None

    async def _serve(self) -> Exit:
        while True:
            while not self._mailbox:
                self._context.shared.on_wait()
                await self._mail.park()
            await trio.lowlevel.checkpoint_if_cancelled()
            match message := self._mailbox[0]:
                case _Ended(context) if self._active.get(context.node) is context:
                    if outcome := await self._react(context):
                        return outcome
                case _Resume(group):
                    await self._start_group([node for node in group if self._active.get(node) is message])
                case _Request(withdrawn=False):
                    try:
                        message.result = await message.perform(message.argument)
                    except (ChildError, StartFailed) as error:
                        message.error = error
                    message.answered.set()
            # Only now, so that a request cut short by our own stop is still there to be answered.
            self._mailbox.popleft()

    async def _react(self, context: Context) -> Exit | None:
        node, exit, now = context.node, cast(Exit, context.outcome), trio.current_time()
        self._deactivate(node)
        try:
            decision = self._decide(node.spec, exit, started=context.has_started)
        except Exception as error:
            return self._give_up("its decide function failed", self._context.exit("crash", error))
        action = policy.react(
            self.spec,
            self._listed,
            node.spec,
            exit,
            decision,
            other_significant=self._significant,
            history=self._history,
            now=now,
        )
        expired = len(self._history) - policy.recent(self._history, self.spec.within, now)
        del self._history[:expired], self._failures[:expired]
        match action:
            case policy.Leave():
                self._drop_if_temporary(node)
            case policy.ShutDown():
                self._drop_if_temporary(node)
                return self._context.exit("shutdown")
            case policy.GiveUp(why):
                return self._give_up(why, exit)
            case policy.Restart():
                await self._restart(action, node, exit, now)
        return None

    def _decide(self, child: Child, exit: Exit, *, started: bool) -> policy.Decision:
        if self.spec.decide and exit.failed and (decision := self.spec.decide(exit)) is not None:
            check_choice(self.spec.label, "decision", decision, get_args(policy.Decision))
            return decision
        return policy.default_decision(child, exit) if started else "restart"

    def _give_up(self, why: str, exit: Exit) -> Exit:
        # Lost hosts are a crash: even a transient supervisor should then come back, on new ones.
        outcome = Exit(
            self._context.path,
            self._context.attempt,
            "crash" if exit.spoils_allocation else "gave_up",
            why=why,
            first=self._failures[0] if self._failures else exit,
            last=exit,
            spoils_allocation=exit.spoils_allocation and self.spec.on is None,
        )
        self._context.emit(SupervisorGaveUp(why, outcome.cause))
        return outcome

    async def _restart(self, action: policy.Restart, failed: Node, exit: Exit, now: float) -> None:
        backoff = self.spec.backoff
        delay = backoff.delay(len(self._history), _jitter.random()) if isinstance(backoff, Backoff) else 0.0
        if action.counts:
            self._history.append(now)
            self._failures.append(exit)
        if self._context.shared.journal.subscribers:
            spent, budget = len(self._history), self.spec.max_restarts
            self._context.emit(RestartDecided(failed.spec.name, list(action.group), spent, budget, delay))
        group = [self._listed[name] for name in action.group]
        for node in reversed(group):
            if node is not failed:
                await self._stop(node)
                self._drop_if_temporary(node)
        group = [node for node in group if node.spec.name in self._listed]
        if not delay:
            await self._start_group(group)
            return
        resume = _Resume(group)
        for node in group:
            self._activate(node, resume)
        self._nursery.start_soon(self._post_later, delay, resume)

    async def _start_group(self, group: Sequence[Node]) -> None:
        for position, node in enumerate(group):
            if await self._start(node):
                for skipped in group[position + 1 :]:
                    self._deactivate(skipped)
                self._post(_Ended(cast(Context, self._active[node])))
                return

    async def _start(self, node: Node) -> Exit | None:
        if node.context is not None:
            # It outlasted its grace, and Python cannot kill a task. A second copy must not run beside it.
            stale, context = node.context, Context(node, self._allocation)
            self._activate(node, context)
            if not await stale.stop():
                context.outcome = context.exit("crash", Hung(node.spec.stop_bound, "It has not stopped yet."))
                return context.outcome
        context = node.begin(self._allocation)
        self._activate(node, context)
        return await start(context, self._nursery, lambda ended: self._post(_Ended(ended)))

    async def _stop(self, node: Node) -> None:
        self._deactivate(node)
        if (context := node.context) and not await context.stop():
            context.emit(StopOverdue(node.spec.stop_bound))

    def _activate(self, node: Node, token: Context | _Resume) -> None:
        self._significant += node.spec.significant and node not in self._active
        self._active[node] = token

    def _deactivate(self, node: Node) -> None:
        self._significant -= self._active.pop(node, None) is not None and node.spec.significant

    def _drop_if_temporary(self, node: Node) -> None:
        if node.spec.restart == "temporary":
            del self._listed[node.spec.name]

    def _post(self, message: _Ended | _Resume | _Request) -> None:
        self._mailbox.append(message)
        self._mail.unpark()

    async def _post_later(self, delay: float, message: _Resume) -> None:
        await trio.sleep(delay)
        self._post(message)

    def _is_waiting(self) -> bool:
        """Whether there is nothing to do until a child ends or someone asks."""
        idle = self._context.has_started and not self._closed and not self._mailbox
        return idle and all(
            isinstance(token, Context) and not token.outcome for token in self._active.values()
        )

    def _close_mailbox(self) -> None:
        self._closed = True
        for message in self._mailbox:
            if isinstance(message, _Request):
                message.error = self._stopped_error()
                message.answered.set()

    def _stopped_error(self) -> ChildError:
        return ChildError("not_found", f"{self._context.path} stopped before it could answer.")

    async def ask(self, perform: Callable[[A], Awaitable[T]], argument: A) -> T:
        """Have `perform` run in turn. If the caller is cancelled, a request that has begun still ends."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise self._stopped_error()
        self._post(request := _Request(perform, argument))
        try:
            await request.answered.wait()
        finally:
            request.withdrawn = True
        if request.error:
            raise request.error
        return cast(T, request.result)

    async def start_child(self, spec: Child) -> Node:
        if known := self._listed.get(spec.name):
            if known in self._active:
                raise ChildError(
                    "already_started", f"{known.path} is running. Give the new child another name."
                )
            raise ChildError(
                "already_present", f"{known.path} is stopped. Use restart_child or delete_child."
            )
        node = self._listed[spec.name] = Node(spec, self._context.node, self._context.shared)
        try:
            await self._start_once(node)
        except StartFailed:
            del self._listed[spec.name]
            raise
        return node

    async def terminate_child(self, name: str) -> None:
        node = self._find(name)
        await self._stop(node)
        self._drop_if_temporary(node)

    async def restart_child(self, name: str) -> None:
        await self._start_once(self._find_stopped(name))

    async def delete_child(self, name: str) -> None:
        self._deactivate(self._find_stopped(name))
        del self._listed[name]

    async def _start_once(self, node: Node) -> None:
        if failure := await self._start(node):
            self._deactivate(node)
            raise StartFailed(failure)

    def _find(self, name: str) -> Node:
        if name not in self._listed:
            raise ChildError("not_found", f"{self._context.path} has no child {name!r}. See its children().")
        return self._listed[name]

    def _find_stopped(self, name: str) -> Node:
        node = self._find(name)
        if node.context is not None:
            raise ChildError(
                "running", f"{node.path} is running. Stop it first with terminate_child({name!r})."
            )
        return node
