"""How blocking code waits for async code: another thread's Trio run does the work."""

import os
import queue
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import trio

from otptorch.actors.current import current_actor

T = TypeVar("T")

# The token of the helper thread's Trio run, once that has started. The lock guards its start.
_lock = threading.Lock()
_token: trio.lowlevel.TrioToken | None = None


def run_in(token: trio.lowlevel.TrioToken, action: Callable[[], Awaitable[T]]) -> T:
    """Runs `action` in another thread's Trio run, and waits for its result.

    Unlike trio.from_thread.run, this cancels `action` if the waiting thread is interrupted.
    """
    outcome: Future[T] = Future()
    scope = trio.CancelScope()

    async def work() -> None:
        try:
            with scope:
                outcome.set_result(await action())
        except trio.Cancelled:
            outcome.set_exception(RuntimeError("The tree was closed while this was waiting for it."))
        except BaseException as error:
            # Any exception that left a system task would end the whole Trio run.
            outcome.set_exception(error)

    def begin() -> None:
        try:
            trio.lowlevel.spawn_system_task(work)
        except RuntimeError:
            outcome.set_exception(trio.RunFinishedError())

    token.run_sync_soon(begin)
    try:
        return outcome.result()
    finally:
        if not outcome.done():
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(scope.cancel)


def block_on(action: Callable[[], Awaitable[T]]) -> T:
    """Runs `action` on a helper thread, which starts on first use and keeps the connections to actors."""
    global _token
    # A plain endpoint may block its actor's Trio run. Any other run may be the tree's, which has to answer.
    if trio.lowlevel.in_trio_run() and current_actor.mesh is None:
        raise RuntimeError("A blocking call would stall Trio. Leave out .blocking(), and await the call.")
    with _lock:
        if _token is None:
            tokens: queue.SimpleQueue[trio.lowlevel.TrioToken] = queue.SimpleQueue()
            threading.Thread(
                target=trio.run, args=(_idle, tokens), name="otptorch-calls", daemon=True
            ).start()
            _token = tokens.get(timeout=60)
    return run_in(_token, action)


async def _idle(tokens: "queue.SimpleQueue[trio.lowlevel.TrioToken]") -> None:
    tokens.put(trio.lowlevel.current_trio_token())
    await trio.sleep_forever()


def _forget() -> None:
    global _lock, _token
    _lock = threading.Lock()
    _token = None


# A fork, such as a DataLoader worker, has no such thread and must start its own.
os.register_at_fork(after_in_child=_forget)
