"""A whole tree: starting its root, finding its children, and stopping it."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import islice
from typing import Any

import trio

from otptorch.journal.journal import Journal
from otptorch.tree.child import Child
from otptorch.tree.exceptions import leaves, unwrapped
from otptorch.tree.exits import Exit, GaveUp, SpecError, StartFailed
from otptorch.tree.node import Context, Handle, Node, Shared

# How many children the error for a wrong path names.
_MOST_LISTED = 20


class Tree:
    """A live tree, as `otp.open_tree` gives it. `tree["root/child"]` is a child's handle.

    A path that is not in the tree raises KeyError. `path in tree` asks first.

    Example:
        ```python
        async with otp.open_tree(spec) as tree:
            exit = await tree["root/poller"].wait()
        ```
    """

    def __init__(self, root: Node) -> None:
        self._root = root

    def __getitem__(self, path: str) -> Any:
        """The handle's type depends on the spec at `path`; annotate the variable to have it checked."""
        level = {self._root.spec.name: self._root}
        for name in str(path).split("/"):
            if name not in level:
                listed = ", ".join(node.path for node in islice(level.values(), _MOST_LISTED))
                raise KeyError(f"{path!r} is not in the tree. At that level it has: {listed or 'nothing'}")
            node = level[name]
            level = node.children
        return node.handle

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except KeyError:
            return False
        return True

    async def wait(self) -> Exit:
        """Wait for the root's end. If it gave up, the `open_tree` block is cancelled here."""
        outcome = await Handle(self._root).wait()  # On a mesh's own handle, `wait` may be an endpoint.
        await trio.lowlevel.checkpoint_if_cancelled()
        return outcome


async def wait_until_done(tree: Tree) -> None:
    """Wait until the root has ended or nothing is left running.

    A child that has given up can then never start again, so `open_root` will raise GaveUp for it.
    """
    shared = tree._root.shared
    if shared.busy:
        with trio.CancelScope() as scope:
            shared.on_quiet = scope.cancel
            await tree.wait()
    await trio.lowlevel.checkpoint()
    shared.unmended.make_final()


def check_root(spec: object) -> None:
    if not isinstance(spec, Child):
        raise SpecError(f"{spec!r} is not a spec. Pass an otp.Supervisor, a TrainingJob or another child.")


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_root(
    spec: Child, journal: Journal, prepare: Callable[[Shared], None] = lambda shared: None
) -> AsyncIterator[Tree]:
    """Start `spec` as the root of a tree, and stop that tree in order when the block ends, however it does.

    `prepare` is called before the root starts. The tree's services outlast its last child.

    Raises:
        StartFailed: The root did not start, and the block was not entered.
        GaveUp: The root or a service gave up, which cancels the block. Or a failure was left unmended.
    """
    failure: Exception | None = None
    # The scope round the caller's block, and the sign that the caller has left that block.
    block = trio.CancelScope()
    left = trio.Event()
    context: Context | None = None

    def ended(context: Context) -> None:
        nonlocal failure
        if context.has_started and context.outcome and context.outcome.failed:
            failure = GaveUp(context.outcome)
            block.cancel()

    def service_gave_up(error: GaveUp) -> None:
        nonlocal failure
        failure = failure or error
        block.cancel()
        if context:
            context.scope.cancel()

    async def stop(context: Context) -> None:
        """Stop the root. A child that gives up meanwhile, as a job that cannot save does, fails the tree."""
        nonlocal failure
        context.shared.unmended.excuse_mendable()
        context.scope.cancel()
        with trio.CancelScope(shield=True):
            await context.ended.wait()
        unmended = context.shared.unmended.first()
        if unmended and not failure:
            failure = GaveUp(unmended)

    # This task stops the tree, because Ctrl-C reaches the caller's task even through a shield.
    @trio.lowlevel.enable_ki_protection
    async def hold_services(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with trio.CancelScope(shield=True), unwrapped():
            async with trio.open_nursery() as services:
                task_status.started(services)
                try:
                    await left.wait()  # Or until a task of `Shared.spawn` fails, which ends the tree too.
                finally:
                    block.cancel()
                    if context:
                        await stop(context)
                    services.cancel_scope.cancel()

    try:
        with unwrapped():
            async with trio.open_nursery() as nursery:
                try:
                    with trio.CancelScope(shield=True):
                        services: trio.Nursery = await nursery.start(hold_services)
                    shared = Shared(journal, services, spec.name)
                    shared.give_up = service_gave_up
                    prepare(shared)
                    root = Node(spec, None, shared)
                    context = root.begin(None)
                    refusal = await context.start(nursery, ended)
                    if refusal:
                        failure = failure or StartFailed(refusal)
                    else:
                        with block:
                            yield Tree(root)
                finally:
                    left.set()
                    if context:
                        context.scope.cancel()
    except BaseException as error:
        # A failure outranks the cancellation that stopped the tree, which Trio will raise again anyway.
        if failure is None or not all(isinstance(leaf, trio.Cancelled) for leaf in leaves(error)):
            raise
    if failure:
        raise failure
