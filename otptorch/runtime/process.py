"""Children that are one process: a Python function, or any program."""

import math
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import trio

from otptorch.runtime.child import Terminated
from otptorch.runtime.group import Group
from otptorch.runtime.link import Ready, current_link
from otptorch.runtime.program import Program, check_env, check_preload, check_words, pack
from otptorch.tree.child import Child, ChildOptions, check_options
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import Exit, SpecError
from otptorch.tree.node import Context, Handle, Node
from otptorch.tree.worker import check_call, is_async


class ProcessHandle(Handle):
    """A live `Process` or `Command`, as `tree[path]` gives it.

    Example:
        ```python
        os.kill(tree["root/feeder"].pid, signal.SIGUSR1)
        ```
    """

    @property
    def pid(self) -> int | None:
        """The process's id on its host, while it runs."""
        group = self._node.context and self._node.context.server
        if isinstance(group, Group) and group.members:
            return group.members[0].pid
        return None


@dataclass(frozen=True, eq=False)
class ProcessChild(Child):
    """A child made of processes. They can be killed, so its Group bounds the stop, not its supervisor."""

    @property
    def stop_bound(self) -> float:
        return math.inf


@dataclass(frozen=True, eq=False, init=False)
class _Single(ProcessChild):
    """What a Process and a Command share: each attempt is a Group of one member."""

    program: Program

    def make_handle(self, node: Node) -> Handle:
        return ProcessHandle(node)

    async def run(self, context: Context) -> Exit:
        group = Group(context, self.program)
        context.server = group
        return await group.run()


def _terminate(signum: int, frame: object) -> None:
    raise Terminated


def _call(fn: Callable[..., Any], args: tuple[object, ...]) -> None:
    """Call the user's function in its process, where SIGTERM raises Terminated so that it unwinds."""
    pid = os.getpid()
    signal.signal(signal.SIGTERM, _terminate)

    # A fork that the user's code makes, such as a DataLoader worker, gets the usual SIGTERM back.
    def restore() -> None:
        if os.getppid() == pid and signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=restore)
    current_link().send(Ready())
    try:
        if is_async(fn):
            trio.run(_call_async, fn, args)
        else:
            fn(*args)
    finally:
        if signal.getsignal(signal.SIGTERM) is _terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


async def _call_async(fn: Callable[..., Any], args: tuple[object, ...]) -> None:
    """Run an async function, and cancel it at SIGTERM. An exception from a handler could land inside Trio."""

    async def watch(signals: Any) -> None:
        await anext(signals)
        raise Terminated

    with trio.open_signal_receiver(signal.SIGTERM) as signals, unwrapped():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(watch, signals)
            await fn(*args)
            nursery.cancel_scope.cancel()


@dataclass(frozen=True, eq=False, init=False)
class Process(_Single):
    """Runs `fn(*args)` on the main thread of its own process. It also takes the options of every `Child`.

    It has started when `fn` is about to be called. It is stopped by SIGTERM, which unwinds `fn`, and after
    `shutdown` seconds by SIGKILL.

    Args:
        fn: A plain function, or an async one, which runs under Trio.
        *args: Its arguments. They and `fn` are pickled when the spec is made. For keywords, use
            `functools.partial`.
        preload: Modules to import in the warm parent that the process is forked from.
        env: Variables to add to its environment.

    Raises:
        SpecError: `fn` cannot take `args`, or either cannot be pickled.

    Example:
        ```python
        otp.Process("feeder", feed, "data/train", preload=["torch"], env={"OMP_NUM_THREADS": "1"})
        ```
    """

    def __init__(
        self,
        name: str,
        fn: Callable[..., object],
        *args: Any,
        preload: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        **options: Unpack[ChildOptions],
    ) -> None:
        check_options(f"{type(self).__name__} {name!r}", options)
        ProcessChild.__init__(self, name, **options)
        if not callable(fn):
            raise SpecError(f"{self.label}: {fn!r} is not a function. To run a program, use otp.Command.")
        check_call(self.label, fn, args)
        function = pack(self.label, partial(_call, fn, args))
        preload = check_preload(self.label, preload)
        env = check_env(self.label, env)
        self._set(program=Program(function, preload=preload, env=env))


@dataclass(frozen=True, eq=False, init=False)
class Command(_Single):
    """Runs a program, without a shell. It also takes the options of every `Child`.

    It has started once it has been executed. It is stopped by SIGTERM, and after `shutdown` seconds by
    SIGKILL.

    Args:
        argv: The program and its arguments.
        env: Variables to add to its environment.
        cwd: Its working folder.

    Raises:
        SpecError: `argv` is not a list of words.

    Example:
        ```python
        otp.Command("board", ["tensorboard", "--logdir", "runs"])
        ```
    """

    def __init__(
        self,
        name: str,
        argv: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **options: Unpack[ChildOptions],
    ) -> None:
        check_options(f"{type(self).__name__} {name!r}", options)
        ProcessChild.__init__(self, name, **options)
        if isinstance(argv, str) or not isinstance(argv, Sequence) or not argv:
            raise SpecError(
                f"{self.label}: the command is {argv!r}. Use a list of words, such as ['ls', '-l']."
            )
        words = check_words(self.label, argv)
        env = check_env(self.label, env)
        folder = str(Path(cwd).absolute()) if cwd else None
        self._set(program=Program(argv=words, env=env, cwd=folder))
