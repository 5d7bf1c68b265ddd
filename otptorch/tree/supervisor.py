"""The spec of a supervisor, and the handle of a live one."""

import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence, Set
from dataclasses import KW_ONLY, dataclass
from typing import Protocol, get_args, runtime_checkable

import trio

from otptorch.tree.backoff import Backoff
from otptorch.tree.checks import check_choice, check_count, check_seconds
from otptorch.tree.child import Child
from otptorch.tree.exits import ChildError, Exit, SpecError
from otptorch.tree.node import Context, Handle, Node
from otptorch.tree.policy import AutoShutdown, Decision, GiveUp, Strategy
from otptorch.tree.server import Server
from otptorch.tree.worker import check_call, is_async


class Held(Protocol):
    """The hosts that a supervisor has asked for, and must release."""

    async def release(self) -> None: ...


@runtime_checkable
class Placement(Protocol):
    """What `on=` takes: see otptorch.cluster.Allocator."""

    def request(self, context: Context) -> Held:
        """Ask for hosts and return at once. Children find the result in `context.allocation`."""


def _can_decide(decide: object) -> bool:
    """Whether `decide` is a plain function that takes one argument."""
    if not callable(decide) or is_async(decide):
        return False
    try:
        check_call("", decide, (None,))
    except SpecError:
        return False
    return True


def _backoff_from(seconds: float) -> Backoff | None:
    """What a bare number means as `backoff=`. A first wait above the default maximum raises that maximum."""
    if not seconds:
        return None
    return Backoff(seconds, maximum=max(seconds, Backoff.maximum))


@dataclass(frozen=True, eq=False)
class Supervisor(Child):
    """Starts its children in order, restarts those that fail, and stops them in reverse.

    It also takes the options of every `Child`.

    Args:
        children: Their specs, in the order in which they start.
        strategy: What restarts when a child does. With `"one_for_one"` it is that child alone, with
            `"one_for_all"` all children, and with `"rest_for_one"` that child and those listed after it. With
            `"escalate"`, the supervisor gives up where another strategy would restart.
        max_restarts: Its budget. It gives up when a failure would need more restarts than this in `within`
            seconds.
        within: The budget's window, in seconds.
        auto_shutdown: With `"any_significant"` it shuts down when a significant child has ended for good, and
            with `"all_significant"` when they all have.
        backoff: The wait before each restart. A number is short for `Backoff(number)`.
        decide: A function that is given each failure's `Exit`, and may overrule the child's `restart`.
        on: An allocator from `otptorch.cluster`, which gives hosts to the processes below it.

    Raises:
        SpecError: An option cannot work. The message says what to change.

    Example:
        ```python
        otp.Supervisor("app", [otp.Worker("poller", poll)], max_restarts=5, within=60)
        ```
    """

    children: Sequence[Child] = ()
    _: KW_ONLY
    strategy: Strategy = "one_for_one"
    max_restarts: int = 3
    within: float = 60.0
    auto_shutdown: AutoShutdown = "never"
    backoff: Backoff | float | None = None
    decide: Callable[[Exit], Decision | GiveUp | None] | None = None
    on: Placement | None = None
    # Its children's limits bound both, and a shorter one here would cut theirs short.
    shutdown: float = math.inf
    start_timeout: float = math.inf

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice(self.label, "strategy", self.strategy, get_args(Strategy))
        check_choice(self.label, "auto_shutdown", self.auto_shutdown, get_args(AutoShutdown))
        check_count(self.label, "max_restarts", self.max_restarts, least=0)
        check_seconds(self.label, "within", self.within)
        if isinstance(self.children, str | Set) or not isinstance(self.children, Iterable):
            raise SpecError(f"{self.label}: children go in a list, as in Supervisor(name, [child]).")
        self._set(children=tuple(self.children))
        for child in self.children:
            self.check_child(child)
        for name, count in Counter(child.name for child in self.children).items():
            if count > 1:
                raise SpecError(f"{self.label}: {count} children are named {name!r}. Give each its own name.")
        if self.backoff is not None and not isinstance(self.backoff, Backoff):
            check_seconds(self.label, "backoff", self.backoff, zero=True)
            self._set(backoff=_backoff_from(self.backoff))
        if self.decide is not None and not _can_decide(self.decide):
            raise SpecError(
                f"{self.label}: decide must be a plain function from an Exit to a decision, "
                "such as `lambda exit: 'restart'`."
            )
        if self.on is not None and (isinstance(self.on, type) or not isinstance(self.on, Placement)):
            raise SpecError(f"{self.label}: on is {self.on!r}. Use an allocator, such as cluster.Local().")

    def check_child(self, child: Child) -> None:
        """Raise SpecError unless this supervisor can have `child`, at its start or added later."""
        if not isinstance(child, Child):
            raise SpecError(
                f"{self.label}: {child!r} is not a child spec. Wrap a function in otp.Worker or otp.Process."
            )
        if child.significant and self.auto_shutdown == "never":
            raise SpecError(
                f"{self.label}: {child.name!r} is significant, which means nothing here. "
                "Add auto_shutdown='any_significant' or 'all_significant'."
            )

    def make_handle(self, node: Node) -> Handle:
        return SupervisorHandle(node)

    async def run(self, context: Context, drain: Callable[[], Awaitable[None]] | None = None) -> Exit:
        """`drain` runs when the supervisor is told to stop, before it stops any child."""
        held = self.on.request(context) if self.on else None
        try:
            return await Server(self, context, held or context.allocation).run(drain)
        finally:
            if held:
                with trio.CancelScope(shield=True):
                    await held.release()


class SupervisorHandle(Handle):
    """A live supervisor, through which you add, stop and remove children.

    Requests take turns with its restarts. They spend no budget, are not retried, and touch no sibling. If the
    caller is cancelled, a request that has begun is finished, and any other is withdrawn. A supervisor that
    is not running raises `ChildError` with the code `not_found`.
    """

    def children(self) -> list[Handle]:
        """The listed children, running or not, in start order."""
        return [node.handle for node in self._node.children.values()]

    async def start_child(self, spec: Child) -> Handle:
        """Add a child at the end, start it and return its handle.

        The child is forgotten if this supervisor restarts.

        Raises:
            ChildError: The name is taken. The code is `already_started`, or `already_present` if that child
                is stopped.
            StartFailed: The child did not start, and so is not listed.

        Example:
            ```python
            poller = await tree["root"].start_child(otp.Worker("poller", poll))
            ```
        """
        server = self._server()
        server.spec.check_child(spec)
        return (await server.mailbox.ask(server.start_child, spec)).handle

    async def terminate_child(self, name: str) -> None:
        """Stop a child, and call off any restart that it waits for. It stays listed unless it is temporary.

        Raises:
            ChildError: There is no such child. The code is `not_found`.
        """
        server = self._server()
        await server.mailbox.ask(server.terminate_child, name)

    async def restart_child(self, name: str) -> None:
        """Start a stopped child again, in its old place.

        Raises:
            ChildError: The code is `not_found` or `running`.
            StartFailed: The child did not start.
        """
        server = self._server()
        await server.mailbox.ask(server.restart_child, name)

    async def delete_child(self, name: str) -> None:
        """Take a stopped child off the list.

        Raises:
            ChildError: The code is `not_found` or `running`.
        """
        server = self._server()
        await server.mailbox.ask(server.delete_child, name)

    def _server(self) -> Server:
        context = self._node.context
        if context is None or not isinstance(context.server, Server):
            raise ChildError("not_found", f"{self.path} is not running. Its own supervisor can restart it.")
        return context.server
