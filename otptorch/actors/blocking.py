"""How blocking code and asyncio wait for Trio code: another thread's Trio run does the work."""

import asyncio
import os
import queue
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio

from otptorch.actors.current import current_actor, handling

T = TypeVar("T")

# The token of the helper thread's Trio run, once that has started. The lock guards its start.
_lock = threading.Lock()
_token: trio.lowlevel.TrioToken | None = None


class _Submission(Generic[T]):
    """An action that has been handed to another thread's Trio run. Its result comes in `outcome`.

    One run's submissions begin in the order given, so that a thread's messages to an actor keep their order.
    """

    def __init__(self, token: trio.lowlevel.TrioToken, action: Callable[[], Awaitable[T]]) -> None:
        self.outcome: Future[T] = Future()
        self._token = token
        self._action = action
        # An endpoint that waits for this action holds its actor up, which deadlock detection must know.
        self._handling = handling.get()
        self._scope = trio.CancelScope()
        token.run_sync_soon(self._enqueue)

    def cancel(self) -> None:
        if not self.outcome.done():
            with suppress(trio.RunFinishedError):
                self._token.run_sync_soon(self._scope.cancel)

    def _enqueue(self) -> None:
        """Runs on the Trio run's own thread, as `do` does."""
        submissions = _submissions.get(None) or deque()
        _submissions.set(submissions)
        try:
            # Trio starts new tasks in a random order. So each takes the oldest submission, and not its own.
            trio.lowlevel.spawn_system_task(_do_oldest, submissions)
        except RuntimeError:
            self.outcome.set_exception(trio.RunFinishedError())
        else:
            submissions.append(self)

    async def do(self) -> None:
        handling.set(self._handling)
        try:
            with self._scope:
                self.outcome.set_result(await self._action())
        except trio.Cancelled:
            self.outcome.set_exception(RuntimeError("The tree was closed while this was waiting for it."))
        except BaseException as error:
            # Any exception that left a system task would end the whole Trio run.
            self.outcome.set_exception(error)
        if self._scope.cancelled_caught:
            self.outcome.cancel()


# The submissions of a Trio run that have not begun.
_submissions = trio.lowlevel.RunVar[deque[_Submission[Any]] | None]("submissions")


async def _do_oldest(submissions: deque[_Submission[Any]]) -> None:
    await submissions.popleft().do()


def run_in(token: trio.lowlevel.TrioToken, action: Callable[[], Awaitable[T]]) -> T:
    """Runs `action` in another thread's Trio run, and waits for its result.

    Unlike trio.from_thread.run, this cancels `action` if the waiting thread is interrupted.
    """
    submission = _Submission(token, action)
    try:
        return submission.outcome.result()
    finally:
        submission.cancel()


def block_on(action: Callable[[], Awaitable[T]]) -> T:
    """Runs `action` on the helper thread, and waits for its result."""
    # A plain endpoint may block its actor's Trio run. Any other run may be the tree's, which has to answer.
    if trio.lowlevel.in_trio_run() and current_actor.mesh is None:
        raise RuntimeError("A blocking call would stall Trio. Leave out .blocking(), and await the call.")
    return run_in(_helper_token(), action)


async def under_trio(action: Callable[[], Awaitable[T]]) -> T:
    """Awaits `action`: in this task if it is Trio's, and on the helper thread if it is asyncio's."""
    if _is_trio_task():
        return await action()
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(ended.set)

    submission = _Submission(_helper_token(), action)
    submission.outcome.add_done_callback(wake)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        # As under Trio, a cancelled action has let go of the caller's memory by the time that this raises.
        submission.cancel()
        await ended.wait()
        raise
    return submission.outcome.result()


def _is_trio_task() -> bool:
    """Either library can run inside a task of the other. The innermost has set the generator hooks last."""
    innermost = getattr(sys.get_asyncgen_hooks().firstiter, "__self__", None)
    return trio.lowlevel.in_trio_task() and not isinstance(innermost, asyncio.AbstractEventLoop)


def _helper_token() -> trio.lowlevel.TrioToken:
    """The helper thread starts on first use, and keeps the connections to actors."""
    global _token
    with _lock:
        if _token is None:
            tokens: queue.SimpleQueue[trio.lowlevel.TrioToken] = queue.SimpleQueue()
            threading.Thread(
                target=trio.run, args=(_idle, tokens), name="otptorch-calls", daemon=True
            ).start()
            _token = tokens.get(timeout=60)
        return _token


async def _idle(tokens: "queue.SimpleQueue[trio.lowlevel.TrioToken]") -> None:
    """The helper thread's main task, which only keeps its Trio run open."""
    tokens.put(trio.lowlevel.current_trio_token())
    await trio.sleep_forever()


def _forget() -> None:
    global _lock, _token
    _lock = threading.Lock()
    _token = None


# A fork, such as a DataLoader worker, has no such thread and must start its own.
os.register_at_fork(after_in_child=_forget)
