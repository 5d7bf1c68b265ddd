"""A whole tree: starting its root, finding its children, and stopping it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import trio

from otptorch.journal.journal import Journal
from otptorch.tree.child import Child
from otptorch.tree.exits import Exit, GaveUp, SpecError, StartFailed
from otptorch.tree.node import Context, Node, Shared
from otptorch.tree.server import start


class Tree:
    """A live tree. `tree["root/child"]` gives a child's handle."""

    def __init__(self, root: Node) -> None:
        self._root = root

    def __getitem__(self, path: str) -> Any:
        """The handle's type depends on the spec at `path`; annotate the variable to have it checked."""
        level = {self._root.spec.name: self._root}
        for name in path.split("/"):
            if name not in level:
                listed = ", ".join(node.path for node, _ in zip(level.values(), range(20), strict=False))
                raise KeyError(f"{path!r} is not in the tree. At that level it has: {listed or 'nothing'}")
            node = level[name]
            level = node.children
        return node.handle

    async def wait(self) -> Exit:
        """Wait for the root's end."""
        return await self._root.handle.wait()


async def run_out(tree: Tree) -> None:
    """Wait until the root has ended or nothing is left running. Raises if a part gave up for good."""
    root = tree._root
    with trio.CancelScope() as scope:
        root.shared.on_wait = lambda: scope.cancel() if root.quiet else None
        root.shared.on_wait()
        await tree.wait()
    for outcome in root.shared.abandoned.values():
        raise GaveUp(outcome)


@contextmanager
def unwrapped() -> Iterator[None]:
    """Take a lone error out of the group that one nursery puts round it."""
    try:
        yield
    except BaseExceptionGroup as group:
        interrupts, _ = group.split(KeyboardInterrupt)
        if len(group.exceptions) > 1 and not interrupts:
            raise
        error = KeyboardInterrupt() if interrupts else group.exceptions[0]
    else:
        return
    raise error  # Outside the handler, so that the group does not become its context.


def check_root(spec: object) -> None:
    if not isinstance(spec, Child):
        raise SpecError(f"{spec!r} is not a spec. Pass an otp.Supervisor, a TrainingJob or another child.")


@asynccontextmanager
async def open_root(spec: Child, journal: Journal) -> AsyncIterator[Tree]:
    failure: Exception | None = None
    block = trio.CancelScope()

    def ended(context: Context) -> None:
        nonlocal failure
        if context.outcome and context.outcome.failed:
            failure = GaveUp(context.outcome)
            block.cancel()

    async def hold_services(task_status: trio.TaskStatus[trio.Nursery]) -> None:
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as services:
                task_status.started(services)
                await trio.sleep_forever()

    with unwrapped():
        async with trio.open_nursery() as nursery:
            with trio.CancelScope(shield=True):
                services: trio.Nursery = await nursery.start(hold_services)
            root = Node(spec, None, Shared(journal, services))
            context = root.begin(None)
            try:
                if refusal := await start(context, nursery, ended):
                    raise StartFailed(refusal)
                with block:
                    yield Tree(root)
            finally:
                context.scope.cancel()
                with trio.CancelScope(shield=True):
                    await context.ended.wait()
                services.cancel_scope.cancel()
    if failure:
        raise failure
