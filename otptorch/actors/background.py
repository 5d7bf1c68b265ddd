"""A tree on a thread of its own, for scripts and notebooks that do not run Trio."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, ParamSpec, Self, TypeVar

import trio

from otptorch.actors.blocking import run_in
from otptorch.tree.root import Tree

P = ParamSpec("P")
T = TypeVar("T")


class BackgroundTree:
    """What `otp.start_tree` returns. Use it in a `with` block, or call `close`.

    `tree[path]` gives a child's handle, as it does for the tree of `otp.open_tree`.

    Example:
        ```python
        with otp.start_tree(spec) as tree:
            tree["root/counters"].add.blocking().call(1)
        ```
    """

    def __init__(self, opener: AbstractAsyncContextManager[Tree]) -> None:
        # The tree's thread sets these two: when its Trio run begins, and when the tree has started.
        self._token: Future[trio.lowlevel.TrioToken] = Future()
        self._started: Future[Tree] = Future()
        self._scope = trio.CancelScope()
        self._failure: BaseException | None = None
        self._closed = False
        self._pid = os.getpid()
        self._ended = threading.Event()
        # The thread is a daemon, because Python joins others before it runs the exit handler that ends it.
        threading.Thread(target=self._main, args=(opener,), name="otptorch-tree", daemon=True).start()
        atexit.register(self.close)
        try:
            self._tree = self._started.result()
        except BaseException:
            self.close()
            raise

    def _main(self, opener: AbstractAsyncContextManager[Tree]) -> None:
        try:
            trio.run(self._hold, opener)
        except BaseException as error:  # Such as a worker's KeyboardInterrupt, which ends the whole tree.
            self._fail(error)
        finally:
            self._ended.set()

    def _fail(self, error: BaseException) -> None:
        """Before the start, the constructor raises the error. After it, `close` does."""
        if self._started.done():
            self._failure = error
        else:
            self._started.set_exception(error)

    async def _hold(self, opener: AbstractAsyncContextManager[Tree]) -> None:
        """Keeps the tree open until `close` cancels our scope."""
        self._token.set_result(trio.lowlevel.current_trio_token())
        with self._scope:
            try:
                async with opener as tree:
                    self._started.set_result(tree)
                    await trio.sleep_forever()
            except Exception as error:
                self._fail(error)
            # The tree has ended, but this Trio run goes on, so that `run` still gets the tree's own errors.
            await trio.sleep_forever()

    def __getitem__(self, path: str) -> Any:
        return self._tree[path]

    def run(self, fn: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Wait for any async function of the library, which runs on the tree's thread.

        Raises:
            RuntimeError: The tree has been closed, or this is called on the tree's own thread.

        Example:
            ```python
            tree.run(tree["root"].restart_child, "counters")
            ```
        """
        if self._closed:
            raise RuntimeError("This tree has been closed. Start another with otp.start_tree.")
        token = self._token.result()
        if trio.lowlevel.in_trio_run() and trio.lowlevel.current_trio_token() is token:
            raise RuntimeError("tree.run would block the tree's own thread. Await the function instead.")
        return run_in(token, partial(fn, *args, **kwargs))

    def close(self) -> None:
        """Stop the tree in order. Raises GaveUp if its root gave up meanwhile."""
        if os.getpid() != self._pid:  # A fork has the exit handler, but not the tree.
            return
        if not self._closed:
            self._closed = True
            with suppress(trio.RunFinishedError):
                self._token.result().run_sync_soon(self._scope.cancel)
        self._ended.wait()  # The children's graces bound this wait.
        atexit.unregister(self.close)
        failure = self._failure
        self._failure = None
        if failure is not None:
            raise failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
