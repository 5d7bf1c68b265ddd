"""One attempt of a supervisor: it carries out what policy.py decides, one message at a time.

    booting    it starts its children in order. If one does not start, the supervisor's own start has failed.
    serving    it reads its mailbox, until it gives up, shuts down or is told to stop
    stopping   it drains, and then stops its children in reverse

Each listed child is *active* (it runs, or its exit is still in the mailbox), *waiting* (for a back-off, or
behind a sibling that did not start), or *stopped*. Two invariants hold:

- No child ever has two attempts running at once.
- A message counts only if it is the one that `_active` holds for its child. So an exit that the supervisor
  has itself asked for restarts nothing, and a back-off that has been called off starts nothing.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Protocol, cast, get_args

import trio

from otptorch.journal.causes import Hung
from otptorch.journal.events import Reason, RestartDecided, SupervisorGaveUp
from otptorch.tree import policy
from otptorch.tree.backoff import Backoff
from otptorch.tree.checks import check_choice
from otptorch.tree.child import Child
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import ChildError, Exit, StartFailed
from otptorch.tree.mailbox import AttemptEnded, HandleRequest, Mailbox, Resume
from otptorch.tree.node import Context, Node
from otptorch.tree.restart_budget import RestartBudget


class SupervisorSpec(policy.Rules, Protocol):
    """What a server needs of its spec. `Supervisor` is the one implementation, and describes each member."""

    @property
    def label(self) -> str: ...
    @property
    def children(self) -> Sequence[Child]: ...
    @property
    def backoff(self) -> Backoff | float | None: ...
    @property
    def decide(self) -> Callable[[Exit], policy.Decision | policy.GiveUp | None] | None: ...
    @property
    def on(self) -> object: ...
    def check_child(self, child: Child) -> None: ...


class Server:
    """Runs the children of `spec`. With `together`, they start and stop all at once.

    Servers that are given the same `budget` share it.
    """

    def __init__(
        self,
        spec: SupervisorSpec,
        context: Context,
        allocation: object,
        *,
        together: bool = False,
        budget: RestartBudget | None = None,
    ) -> None:
        self.budget = budget or RestartBudget(spec.max_restarts, spec.within)
        if context.past and not budget:
            self.budget.recall(context.past.restarts, trio.current_time())
        self._together = together
        self.spec = spec
        self._context = context
        self._allocation = allocation
        node = context.node
        # The nodes of earlier attempts are kept, so that their handles and their counts of attempts go on.
        earlier = node.declared
        node.declared = {}
        for child in spec.children:
            below = earlier.get(child.name) or Node(child, node, node.shared)
            below.spec = child  # A spec that builds its subtree for each attempt brings new child specs.
            node.declared[child.name] = below
        node.children = self._listed = dict(node.declared)
        self.mailbox = Mailbox(context)
        # Children that run or are about to: the attempt whose end matters, or the message to wait for.
        self._active: dict[Node, Context | Resume] = {}
        # How many of those are significant, and how many wait. Counting them would cost a pass for each exit.
        self._significant = 0
        self._waiting = 0
        # Children that are off the list but have outlasted their grace. Their names are not free yet.
        self._unlisted: dict[str, Node] = {}
        self._nursery: trio.Nursery

    async def run(self, drain: Callable[[], Awaitable[None]] | None) -> Exit:
        """Run the supervisor to its end, and return its exit. `drain` runs before any child is stopped."""
        self._context.server = self
        with unwrapped():
            async with trio.open_nursery() as self._nursery:
                try:
                    outcome = await self._boot() or self._given_up_before() or await self._serve()
                    # Kept now, in case we are cancelled while the children stop.
                    self._context.outcome = outcome
                    if outcome.failed:
                        await self._wait_for_journal()
                finally:
                    self.mailbox.close()
                    with trio.CancelScope(shield=True):
                        try:
                            # A supervisor that gives up drains too, since its other children are healthy.
                            if drain and (self._context.outcome is None or self._context.outcome.failed):
                                await drain()
                        finally:
                            await self._stop_all()
                    # This ends the back-off timers. The children are shielded from it.
                    self._nursery.cancel_scope.cancel()
        return outcome

    async def _each(self, act: Callable[[Node], Awaitable[Exit | None]], nodes: list[Node]) -> Exit | None:
        """Act on each node, in order or all together, until the first failure. Returns that failure."""
        if not self._together:
            for node in nodes:
                failure = await act(node)
                if failure:
                    return failure
            return None
        failures: list[Exit] = []

        async def one(node: Node) -> None:
            failure = await act(node)
            if failure:
                failures.append(failure)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for node in nodes:
                nursery.start_soon(one, node)
        return next(iter(failures), None)

    async def _boot(self) -> Exit | None:
        """Start all the children. Returns this supervisor's exit if one of them does not start."""
        # A supervisor that had started under an earlier controller cannot fail to start now.
        has_started = self._context.past is not None and self._context.past.is_announced
        start = self._start_or_report if has_started else self._start
        failure = await self._each(start, list(self._listed.values()))
        if failure:
            return self._failed_by(failure, f"{failure.name} did not start", "crash")
        self._context.started(max_restarts=self.spec.max_restarts, within=self.spec.within)
        return None

    async def _start_or_report(self, node: Node) -> None:
        """Start a child, and leave a failure to the restart rules, as if the child had crashed."""
        if await self._start(node):
            self.mailbox.post(AttemptEnded(cast(Context, self._active[node])))

    def _given_up_before(self) -> Exit | None:
        """This supervisor's exit, if it had given up and was stopping when an earlier controller was lost."""
        event = self._context.past.gave_up if self._context.past else None
        if event is None:
            return None
        needs_new_hosts = getattr(event.cause, "needs_new_hosts", False)
        reason: Reason = "crash" if needs_new_hosts and self._allocation else "gave_up"
        return replace(self._context.exit(reason, event.cause), why=event.reason)

    async def _stop_all(self) -> None:
        """Stop the children in reverse. Any that outlasts its grace is left running, and reported upward."""
        await self._each(self._stop, list(reversed(self._listed.values())))
        nodes = (*self._listed.values(), *self._unlisted.values())
        graces = [node.context.grace for node in nodes if node.context]
        if graces:
            self._context.mark_overdue(max(graces))

    async def _serve(self) -> Exit:
        """Handle messages until one ends this supervisor, and return its exit. Stale ones match no case."""
        while True:
            message = await self.mailbox.peek(idle=not self._waiting)
            match message:
                case AttemptEnded(context) if self._active.get(context.node) is context:
                    outcome = await self._react(context)
                    if outcome:
                        return outcome
                case AttemptEnded(Context(node=node)) if self._unlisted.get(node.spec.name) is node:
                    del self._unlisted[node.spec.name]
                case Resume(group):
                    await self._start_group([node for node in group if self._active.get(node) is message])
                case HandleRequest(withdrawn=False):
                    await message.answer()
            self.mailbox.pop()

    async def _react(self, context: Context) -> Exit | None:
        """Deal with a child's own exit. Returns this supervisor's exit if that ends it."""
        node = context.node
        exit = cast(Exit, context.outcome)
        now = trio.current_time()
        self._deactivate(node)
        self.budget.expire(now)
        try:
            decision = self._decide(node.spec, exit, started=context.has_started)
        except Exception as error:
            fault = self._context.exit("crash", error)
            return self._give_up(f"its decide function {fault.cause}", exit, last=fault)
        action = policy.react(
            self.spec,
            self._listed,
            node.spec,
            exit,
            decision,
            other_significant=self._significant,
            history=self.budget.history,
            now=now,
        )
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

    def _decide(
        self, child: policy.ChildRules, exit: Exit, *, started: bool
    ) -> policy.Decision | policy.GiveUp:
        """Ask the spec's `decide` about a failure. Without an answer, the child's `restart` applies."""
        if self.spec.decide and exit.failed:
            decision = self.spec.decide(exit)
            if isinstance(decision, policy.GiveUp):
                return decision
            if decision is not None:
                check_choice(self.spec.label, "decision", decision, get_args(policy.Decision))
                return decision
        if not started:  # As in OTP, a start that fails during a restart is always tried again.
            return "restart"
        return policy.default_decision(child, exit)

    def _give_up(self, why: str, exit: Exit, last: Exit | None = None) -> Exit:
        """Journal that the child's `exit` ends this supervisor, and return the supervisor's own exit."""
        # Lost hosts are a crash: even a transient supervisor should then come back, on new ones.
        outcome = self._failed_by(exit, why, "crash" if exit.spoils_allocation else "gave_up", last)
        self._context.emit(SupervisorGaveUp(why, outcome.cause))
        # If a supervisor below gave up first, this exit now answers for it.
        self._context.shared.unmended.mend(exit.path)
        return outcome

    def _failed_by(self, exit: Exit, why: str, reason: Reason, last: Exit | None = None) -> Exit:
        """This supervisor's exit, chained to the oldest failure still in its budget, and to the latest."""
        return Exit(
            self._context.path,
            self._context.attempt,
            reason,
            why=why,
            first=self.budget.failures[0] if self.budget.failures else exit,
            last=last or exit,
            spoils_allocation=exit.spoils_allocation and self.spec.on is None,
        )

    async def _restart(self, action: policy.Restart, failed: Node, exit: Exit, now: float) -> None:
        """Stop the rest of the group, and start it again. A back-off does not hold up the mailbox."""
        backoff = self.spec.backoff
        delay = 0.0
        if isinstance(backoff, Backoff):
            delay = backoff.delay(len(self.budget.history))
        if action.counts:
            self.budget.charge(exit, now)
        if self._context.shared.journal.subscribers:
            spent = len(self.budget.history)
            names = list(action.group)
            self._context.emit(
                RestartDecided(failed.spec.name, names, spent, self.budget.allowed, delay, action.counts)
            )
        await self._wait_for_journal()
        group = [self._listed[name] for name in action.group]
        for node in reversed(group):
            if node is not failed:
                await self._stop(node)
                self._drop_if_temporary(node)
        group = [node for node in group if node.spec.name in self._listed]
        if delay:
            self._nursery.start_soon(self.mailbox.post_later, delay, self._postpone(group))
        else:
            await self._start_group(group)

    async def _wait_for_journal(self) -> None:
        """Let a failure and the decision on it reach the run folder, before acting on them."""
        if self._context.shared.write_ahead:
            await self._context.shared.write_ahead.wait()

    async def _start_group(self, group: Sequence[Node]) -> None:
        """Start these children in order, as far as the first that fails. Its failure becomes a message."""
        for position, node in enumerate(group):
            if await self._start(node):
                self.mailbox.post(AttemptEnded(cast(Context, self._active[node])))
                # The next restart takes the rest over. If none comes, because `decide` or a request
                # leaves the failed child stopped, they must not stay down with it.
                self.mailbox.post(self._postpone(group[position + 1 :]))
                return

    def _postpone(self, group: Sequence[Node]) -> Resume:
        """Mark these children as waiting. They start when the message that this returns is served."""
        resume = Resume(group)
        for node in group:
            self._activate(node, resume)
        return resume

    async def _start(self, node: Node) -> Exit | None:
        """Start a child and wait until it is up. Returns its exit if it does not get there."""
        stale = node.context
        if stale:
            # It outlasted its grace, and Python cannot kill a task. A second copy must not run beside it.
            with trio.move_on_after(stale.grace):
                await stale.ended.wait()
            if node.context:
                refused = Context(node, self._allocation)
                self._activate(node, refused)
                refused.outcome = refused.exit("crash", Hung(stale.grace, "It has not stopped yet."))
                return refused.outcome
        await trio.lowlevel.checkpoint_if_cancelled()
        context = node.begin(self._allocation)
        self._activate(node, context)
        return await context.start(self._nursery, self._ended)

    def _ended(self, context: Context) -> None:
        self.mailbox.post(AttemptEnded(context))

    async def _stop(self, node: Node) -> None:
        """Stop a child. It is no longer active, so its exit will cause no restart."""
        self._deactivate(node)
        if node.context:
            await node.context.stop()

    def _activate(self, node: Node, token: Context | Resume) -> None:
        """Make `token` the one attempt or Resume that counts for this child."""
        self._deactivate(node)
        self._active[node] = token
        self._significant += node.spec.significant
        self._waiting += isinstance(token, Resume)

    def _deactivate(self, node: Node) -> None:
        token = self._active.pop(node, None)
        if token:
            self._significant -= node.spec.significant
            self._waiting -= isinstance(token, Resume)

    def _drop_if_temporary(self, node: Node) -> None:
        if node.spec.restart == "temporary":
            self._drop(node)

    def _drop(self, node: Node) -> None:
        """Take a child off the list. If it is overdue, its name stays taken until it ends."""
        self._deactivate(node)
        del self._listed[node.spec.name]
        if node.context:
            self._unlisted[node.spec.name] = node

    def _is_running(self, node: Node) -> bool:
        """An exit that is still in the mailbox has not happened yet, or a request could make it vanish."""
        return node.context is not None or isinstance(self._active.get(node), Context)

    async def start_child(self, spec: Child) -> Node:
        """This and the next three are the requests of `SupervisorHandle`, which describes them."""
        known = self._listed.get(spec.name) or self._unlisted.get(spec.name)
        if known and self._is_running(known):
            raise ChildError("already_started", f"{known.path} is running. Give the new child another name.")
        if known and spec.name in self._listed:
            raise ChildError(
                "already_present", f"{known.path} is stopped. Use restart_child or delete_child."
            )
        node = self._listed[spec.name] = Node(spec, self._context.node, self._context.shared)
        failure = await self._start(node)
        if failure:
            self._drop(node)
            raise StartFailed(failure)
        return node

    async def terminate_child(self, name: str) -> None:
        node = self._find(name)
        await self._stop(node)
        self._drop_if_temporary(node)

    async def restart_child(self, name: str) -> None:
        node = self._find_stopped(name)
        failure = await self._start(node)
        if failure:
            self._deactivate(node)
            self._drop_if_temporary(node)
            raise StartFailed(failure)

    async def delete_child(self, name: str) -> None:
        self._drop(self._find_stopped(name))

    def _find(self, name: str) -> Node:
        if name not in self._listed:
            raise ChildError("not_found", f"{self._context.path} has no child {name!r}. See its children().")
        return self._listed[name]

    def _find_stopped(self, name: str) -> Node:
        node = self._find(name)
        if self._is_running(node):
            raise ChildError(
                "running", f"{node.path} is running. Stop it first with terminate_child({name!r})."
            )
        return node
