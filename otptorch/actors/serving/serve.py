"""The main loop of an actor's process: construct it, run its endpoints one at a time, clean up.

    constructing   it is not listed yet, so callers wait for it
    serving        it takes one message after another from its inbox
    draining       after DrainMailbox, it finishes the messages that it has and takes no more
    cleaning up    its inbox is closed, and `__cleanup__` runs

SIGTERM, or an exception that no caller can be given, takes it straight to the clean-up. The controller always
knows of the end before the clean-up begins, so that it can bound one that hangs.
"""

import asyncio
import concurrent.futures
import inspect
import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import trio

from otptorch.actors.actor import Actor
from otptorch.actors.aio.runner import CoroutineRunner, library_of
from otptorch.actors.caller.route import Route
from otptorch.actors.control.listing import Listen
from otptorch.actors.current import Handling, current_actor
from otptorch.actors.deadlock.waits import hear_orders
from otptorch.actors.handle import Actors
from otptorch.actors.serving.inbox import Inbox, ReceivedMessage
from otptorch.actors.shape import Region
from otptorch.actors.transport.address import new_name
from otptorch.actors.transport.channel import Kind
from otptorch.actors.transport.exceptions import pack_exception, pack_text_of
from otptorch.actors.transport.packing import EMPTY, PackedValue, pack, unpack
from otptorch.journal.causes import Exited, cause_of
from otptorch.runtime.child import Terminated
from otptorch.runtime.link import Failed, Ready, ShuttingDown, current_link
from otptorch.tree.exits import Shutdown
from otptorch.tree.worker import is_async

AnyFuture = asyncio.Future[Any] | concurrent.futures.Future[Any]


@dataclass(frozen=True)
class DrainMailbox:
    """From the controller: handle what is in the mailbox, then stop."""


@dataclass(frozen=True)
class ActorEnding:
    """To the controller: the actor has chosen to end. Its grace starts now."""


def serve(route: Route, region: Region, packed: bytes) -> None:
    """The whole of an actor's process. `packed` is the pickled call that constructs the actor."""
    rank = current_link().identity.rank
    current_actor.mesh = Actors(route, region)
    current_actor.mesh_id = route.id
    current_actor.rank = rank
    current_actor.name = new_name()
    current_actor.coordinates = dict(zip(region.names, list(region.points)[rank], strict=True))
    if route.distributed:
        from otptorch.actors.serving import spmd

        spmd.join(route.distributed, region)
    hear_orders()
    _ActorLoop(route).run(pickle.loads(packed))
    if route.distributed:
        # A failure skips this on purpose, since leaving the group could wait for a peer that has gone.
        spmd.leave()


class _ActorLoop:
    """Runs one actor: under Trio and asyncio if an endpoint or its clean-up is async, and else plainly."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._pid = os.getpid()
        # This is set while the main thread is inside Trio, where a signal must cancel and not raise.
        self._cancel: Callable[[], None] | None = None
        self._is_terminated = False
        self._cleaning = False
        self._actor: Actor
        self._inbox: Inbox

    def run(self, construct: "partial[Actor]") -> None:
        """Construct the actor, and serve it until it ends."""
        signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._restore_sigterm)
        cls: Any = construct.func
        if any(is_async(getattr(cls, name)) for name in [*self._route.endpoints, "__cleanup__"]):
            runner = CoroutineRunner(library_of(cls))
            # The constructor may start asyncio tasks, and make objects that look for their loop.
            with runner.loop.as_running():
                self._construct(construct)
            trio.run(self._run_async, runner)
        else:
            # We start no event loop, so that its endpoints can do all that plain Python can.
            self._construct(construct)
            self._run_plain()

    def _construct(self, construct: Callable[[], Actor]) -> None:
        """Make the actor and then its inbox, so that nobody can call an actor that is half made."""
        with Handling("its constructor"):
            self._actor = construct()
        self._inbox = Inbox(self._route, current_actor.name, current_link().identity.address)
        current_link().on(Listen, lambda order: self._inbox.open_on(order.host, current_link().send))
        current_link().on(DrainMailbox, self._drain)

    def _terminate(self, signum: int, frame: object) -> None:
        """The handler of SIGTERM: interrupt whatever runs, unless that is the clean-up."""
        if not self._cleaning:  # The clean-up may finish, since SIGKILL follows at the end of the grace.
            current_actor.stopping = True
            if self._cancel is None:
                raise Terminated
            self._cancel()

    def _restore_sigterm(self) -> None:
        """A fork, such as a DataLoader's worker, is no actor, and should simply die of SIGTERM."""
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _drain(self, _: DrainMailbox) -> None:
        current_actor.stopping = True
        self._inbox.drain()

    def _close(self) -> None:
        """Tells the controller why we end, and closes the inbox. Call it from a `finally` block."""
        self._cleaning = True
        current_actor.stopping = True
        error = sys.exception()
        match error:
            case None | Terminated():
                pass
            case Shutdown():
                current_link().send(ShuttingDown())
                current_link().send(ActorEnding())
            case SystemExit(code=None | 0):
                current_link().send(ActorEnding())
            case SystemExit(code=int(code)):
                current_link().send(Failed(Exited(code)))
            case BaseException():
                current_link().send(Failed(cause_of(_without_our_frames(error))))
        self._inbox.close(flush=not isinstance(error, Terminated))

    def _run_plain(self) -> None:
        """Serve messages with no event loop, and then clean up."""
        try:
            current_link().send(Ready(self._inbox.address))
            while not self._inbox.drained:
                message = self._inbox.take(wait=True)
                if message:
                    self._handle_plain(message)
        finally:
            # A fork that the user's code made may exit through here too, and must clean nothing up.
            if os.getpid() == self._pid:
                self._close()
                with Handling("__cleanup__()"):
                    self._actor.__cleanup__()

    def _handle_plain(self, message: ReceivedMessage) -> None:
        work = self._unpack_call(message)
        if work:
            try:
                with Handling(work.doing, message.is_call):
                    value = work()
                self._reply(message, value)
            except Exception as error:
                self._inbox.finish(message, *self._error_answer(message, error))

    async def _run_async(self, runner: CoroutineRunner) -> None:
        """Serve messages under Trio and asyncio, and then clean up."""
        scope = trio.CancelScope()

        def interrupt() -> None:
            self._is_terminated = True
            if not self._cleaning and not runner.interrupt():
                scope.cancel()

        self._cancel = partial(trio.lowlevel.current_trio_token().run_sync_soon, interrupt)
        async with runner.serving():
            try:
                with scope:
                    await self._serve_async(runner)
                if self._is_terminated:
                    raise Terminated
            finally:
                if os.getpid() == self._pid:
                    self._close()
                    with Handling("__cleanup__()"):
                        cleaning = self._actor.__cleanup__()
                        if inspect.iscoroutine(cleaning):
                            await runner.run(cleaning)

    async def _serve_async(self, runner: CoroutineRunner) -> None:
        current_link().send(Ready(self._inbox.address))
        while not self._inbox.drained and not self._is_terminated:
            message = self._inbox.take(wait=False)
            if message:
                await self._handle_async(message, runner)
                await trio.lowlevel.checkpoint()
            elif not self._inbox.drained:
                await trio.lowlevel.wait_readable(self._inbox)

    async def _handle_async(self, message: ReceivedMessage, runner: CoroutineRunner) -> None:
        work = self._unpack_call(message)
        if work:
            try:
                with Handling(work.doing, message.is_call):
                    # The endpoint may be a plain one, which only an exception can interrupt.
                    cancel = self._cancel
                    self._cancel = None
                    try:
                        value = work()
                    finally:
                        self._cancel = cancel
                    if inspect.iscoroutine(value):
                        value = await runner.run(value)
                self._reply(message, value)
            except (Exception, asyncio.CancelledError) as error:
                # Unless we have cancelled it, the endpoint has merely awaited a task that someone else did.
                if self._is_terminated and isinstance(error, asyncio.CancelledError):
                    raise Terminated from None
                self._inbox.finish(message, *self._error_answer(message, error))

    def _unpack_call(self, message: ReceivedMessage) -> "_OneShotCall | None":
        """The call that a message asks for, or None if it could not be unpickled and has been answered."""
        try:
            target, args, kwargs = unpack(message.payload)
        except Exception as error:
            # This is the sender's mistake, such as a class that we cannot import, so we do not crash.
            error.add_note("The actor could not unpickle the arguments of this message.")
            if not message.is_call:
                sys.excepthook(type(error), error, error.__traceback__)
            # The endpoint has not run, so the caller must not take this for an exception of its own.
            self._inbox.finish(message, Kind.ERROR, pack_text_of(_without_our_frames(error)))
            return None
        finally:
            message.payload = b""
        doing = "an operation on a sharded tensor"
        if isinstance(target, str):
            doing = f"{target}()"
            # We look in the class, since an attribute of the instance may have the endpoint's name.
            target = partial(getattr(type(self._actor), target), self._actor)
        return _OneShotCall(doing, partial(target, *args, **kwargs))

    def _reply(self, message: ReceivedMessage, value: object) -> None:
        """Answer with the endpoint's value or, if that is a future, with its result once it is done."""
        if isinstance(value, asyncio.Future | concurrent.futures.Future):
            self._inbox.defer(message)
            value.add_done_callback(partial(self._reply_deferred, message))
        else:
            self._inbox.finish(message, *self._value_answer(message, value))

    def _reply_deferred(self, message: ReceivedMessage, future: AnyFuture) -> None:
        """Runs on whichever thread has completed the future that an endpoint returned."""
        if self._cleaning:  # The inbox is closed, and we may have cancelled the future ourselves.
            return
        try:
            try:
                answer = self._value_answer(message, future.result())
            except (Exception, asyncio.CancelledError) as error:
                answer = self._error_answer(message, error)
            self._inbox.finish_deferred(message, *answer)
        except BaseException as error:
            self._inbox.fail(error)

    def _value_answer(self, message: ReceivedMessage, value: object) -> tuple[Kind, PackedValue]:
        packed = EMPTY
        if message.is_call and value is not None:
            packed = pack(value, "the result", limit=self._route.message_limit, key=self._route.directory.key)
        return Kind.VALUE, packed

    def _error_answer(self, message: ReceivedMessage, error: BaseException) -> tuple[Kind, PackedValue]:
        """The answer for an endpoint's exception. One that must end the actor is raised again instead."""
        # Nobody waits for a broadcast, so its failure is the supervisor's business.
        if isinstance(error, Shutdown) or not message.is_call:
            raise error
        return Kind.ERROR, pack_exception(_without_our_frames(error), self._route.directory.key)


class _OneShotCall:
    """Lets go of its arguments before the answer is sent, so that the caller can reuse their memory."""

    def __init__(self, doing: str, call: Callable[[], Any]) -> None:
        self.doing = doing
        self._calls = [call]

    def __call__(self) -> Any:
        call = self._calls.pop()
        return call()


def _without_our_frames(error: BaseException) -> BaseException:
    """Starts the traceback at the user's own code."""
    ours = (__name__, CoroutineRunner.__module__)
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals.get("__name__") in ours:
        entry = entry.tb_next
    return error.with_traceback(entry)
