"""Running an endpoint's coroutine so that it may await Trio and asyncio alike.

Nothing tells beforehand which of them a coroutine will use, so it counts as a task of both. It runs in the
actor's Trio task. Meanwhile asyncio's current task is a *proxy*: a real task, which does nothing but pass on
the requests to cancel it. What the coroutine yields shows whose wait it is in:

    in Trio's       the wait is passed up to Trio, inside a cancel scope through which the proxy can end it
    in asyncio's    we wait under Trio for the future, and cancel it if either library cancels us

So each library's deadlines end the other's waits, and each raises its own kind of cancellation.
"""

import asyncio
import inspect
import sys
import types
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar

import trio

from otptorch.actors.aio.loop import GuestLoop, sniffed_as
from otptorch.tree.exceptions import unwrapped

T = TypeVar("T")

# How long the asyncio tasks that are left at an actor's end get to unwind.
_UNWIND_SECONDS = 1.0


def library_of(cls: type) -> str:
    """Which library an actor is written for: Trio if the code of its own methods has imported that."""
    for base in cls.__mro__:
        for method in filter(inspect.isfunction, vars(base).values()):
            code = inspect.unwrap(method)
            if not inspect.isfunction(code) or str(code.__module__).startswith("otptorch."):
                continue
            if "trio" in code.__code__.co_names or any(map(_is_from_trio, code.__globals__.values())):
                return "trio"
    return "asyncio"


def _is_from_trio(value: object) -> bool:
    if type(value) is types.ModuleType:
        return value.__name__.partition(".")[0] == "trio"
    return type(value) is types.FunctionType and str(value.__module__).partition(".")[0] == "trio"


class _CancelRelay(asyncio.Future[None]):
    """What the proxy waits for. A task that is cancelled cancels its future at once, and so we hear of it."""

    def __init__(self, loop: GuestLoop, relay: Callable[[object], None]) -> None:
        super().__init__(loop=loop)
        self._relay = relay

    def cancel(self, msg: object = None) -> bool:
        self._relay(msg)
        return True


@types.coroutine
def _yield_to_trio(request: object) -> Generator[object, Any, Any]:
    return (yield request)


class CoroutineRunner:
    """Runs one coroutine at a time, inside `serving`. `library` is what anyio and its like are to use."""

    def __init__(self, library: str) -> None:
        self.loop = GuestLoop()
        self._library = library
        self._proxy: asyncio.Task[None]
        # What the coroutine waits for now: a future of asyncio, or the scope round a wait in Trio.
        self._awaited: asyncio.Future[Any] | trio.CancelScope | None = None
        # A cancellation by asyncio that the coroutine has yet to see.
        self._cancellation: asyncio.CancelledError | None = None

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """asyncio's tasks run during the block, between messages too. Those left at its end are cancelled."""
        relay = _CancelRelay(self.loop, self._cancel)

        async def stand_by() -> None:
            await relay

        self._proxy = self.loop.create_task(stand_by(), name="endpoint")
        # The proxy must be waiting before anything can cancel it.
        self.loop.turn()
        with unwrapped():
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.loop.keep_turning)
                try:
                    yield
                finally:
                    relay.set_result(None)
                    await self._unwind_tasks()
                    nursery.cancel_scope.cancel()

    async def _unwind_tasks(self) -> None:
        tasks = asyncio.all_tasks(self.loop)
        for task in tasks - {self._proxy}:
            task.cancel()
        with trio.move_on_after(_UNWIND_SECONDS):
            for task in tasks:
                await _until_done(task)

    def interrupt(self) -> bool:
        """Cancels the coroutine as asyncio would, if it is in one of asyncio's waits."""
        return isinstance(self._awaited, asyncio.Future) and self._proxy.cancel()

    async def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Drive `coroutine` to its end by hand, passing each of its waits to the library that it is from."""
        # Whatever has cancelled an earlier coroutine is not meant for this one.
        while self._proxy.uncancel():
            pass
        resume: Callable[[], Any] = partial(coroutine.send, None)
        while True:
            try:
                with self._as_asyncio_task():
                    request = resume()
            except StopIteration as stop:
                result: T = stop.value
                return result
            try:
                if request is None or asyncio.isfuture(request):
                    resume = partial(coroutine.send, await self._wait_in_asyncio(request))
                else:
                    resume = partial(coroutine.send, await self._wait_in_trio(request))
            except (Exception, asyncio.CancelledError, trio.Cancelled, KeyboardInterrupt) as error:
                resume = partial(coroutine.throw, error)
            finally:
                self._awaited = None

    @contextmanager
    def _as_asyncio_task(self) -> Iterator[None]:
        """Make the proxy asyncio's current task, so that `asyncio.timeout` and its like work."""
        hooks = sys.get_asyncgen_hooks()
        with self.loop.as_running(), sniffed_as(self._library):
            asyncio.tasks._enter_task(self.loop, self._proxy)
            if self._library == "asyncio":
                sys.set_asyncgen_hooks(None, self._close_generator)
            try:
                yield
            finally:
                sys.set_asyncgen_hooks(*hooks)
                asyncio.tasks._leave_task(self.loop, self._proxy)

    def _close_generator(self, generator: AsyncGenerator[Any, Any]) -> None:
        """An async generator was dropped unfinished, and its clean-up may await asyncio."""
        self.loop.call_soon_threadsafe(self.loop.create_task, generator.aclose())

    def _cancel(self, message: object) -> None:
        """Does for the coroutine what `Task.cancel` does for a task."""
        if isinstance(self._awaited, asyncio.Future) and self._awaited.cancel(message):
            return
        self._cancellation = asyncio.CancelledError(*filter(None, [message]))
        if isinstance(self._awaited, trio.CancelScope):
            self._awaited.cancel()

    def _take_cancellation(self) -> asyncio.CancelledError | None:
        """The cancellation by asyncio that the coroutine should now see, if any. It is given only once."""
        cancellation = self._cancellation
        self._cancellation = None
        # A timeout takes its request back if its block has ended meanwhile.
        if self._proxy.cancelling():
            return cancellation
        return None

    def _repeat_cancellation(self) -> None:
        """Applies to a new wait the cancellation that came when there was none to end."""
        cancellation = self._take_cancellation()
        if cancellation:
            self._cancel(next(iter(cancellation.args), None))

    async def _wait_in_asyncio(self, future: asyncio.Future[Any] | None) -> Any:
        """Wait for the future that the coroutine has yielded. None is a bare `yield`, as in `sleep(0)`."""
        if future is None:
            future = self.loop.create_future()
            future.set_result(None)
        elif future.get_loop() is not self.loop:
            raise RuntimeError(f"{future!r} belongs to another event loop. Make it in an async endpoint.")
        # A task clears this when it takes a future over. The next to await that future would fail otherwise.
        future._asyncio_future_blocking = False
        self._awaited = future
        self._repeat_cancellation()
        try:
            await _until_done(future)
        except trio.Cancelled:
            future.cancel()
            raise
        cancellation = self._take_cancellation()
        if cancellation:
            raise cancellation

    async def _wait_in_trio(self, request: object) -> Any:
        """Pass the coroutine's wait up to Trio. If asyncio cancels it, raise asyncio's cancellation."""
        with trio.CancelScope() as scope:
            self._awaited = scope
            self._repeat_cancellation()
            # Trio raises nothing here. It answers with an outcome, which the coroutine unwraps.
            outcome = await _yield_to_trio(request)
        if scope.cancel_called and isinstance(getattr(outcome, "error", None), trio.Cancelled):
            raise self._take_cancellation() or asyncio.CancelledError
        return outcome


async def _until_done(future: asyncio.Future[Any]) -> None:
    done = trio.Event()
    future.add_done_callback(lambda _: done.set())
    await done.wait()
