"""The life of an actor's process: construct it, run its endpoints one at a time, clean up."""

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
from otptorch.actors.address import new_name
from otptorch.actors.channel import Kind
from otptorch.actors.handle import Actors
from otptorch.actors.inbox import Inbox, Letter
from otptorch.actors.listing import Listen
from otptorch.actors.parcel import EMPTY, Parcel, pack, unpack
from otptorch.actors.place import here
from otptorch.actors.route import Route
from otptorch.actors.shape import Region
from otptorch.journal.causes import Exited, cause_of, raised
from otptorch.runtime.child import Terminated
from otptorch.runtime.link import Failed, Ready, ShuttingDown, current_link
from otptorch.tree.exits import Shutdown
from otptorch.tree.worker import is_async


@dataclass(frozen=True)
class Drain:
    """From the controller: handle what is in the mailbox, then stop."""


@dataclass(frozen=True)
class Leaving:
    """To the controller: the actor has chosen to end. Its grace starts now."""


def serve(route: Route, region: Region, packed: bytes) -> None:
    rank = current_link().identity.rank
    here.mesh, here.mesh_id, here.rank = Actors(route, region), route.id, rank
    here.name = new_name()
    here.coordinates = dict(zip(region.names, list(region.points)[rank], strict=True))
    if route.distributed:
        from otptorch.actors import spmd

        spmd.join(route.distributed, region)
    _Life(route).run(pickle.loads(packed))
    if route.distributed:  # Not after a failure, when it could wait for a peer that has gone.
        spmd.leave()


class _Life:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._pid = os.getpid()
        # Set while the main thread is inside Trio, where a signal handler must cancel and not raise.
        self._cancel: Callable[[], None] | None = None
        self._cleaning = False
        self._actor: Actor
        self._inbox: Inbox

    def run(self, construct: Callable[[], Actor]) -> None:
        signal.signal(signal.SIGTERM, self._terminate)
        os.register_at_fork(after_in_child=self._restore_sigterm)
        self._actor = construct()
        self._inbox = Inbox(self._route, here.name, current_link().identity.address)
        current_link().on(Listen, lambda order: self._inbox.open_on(order.host, current_link().send))
        current_link().on(Drain, self._drain)
        cls = type(self._actor)
        if any(is_async(getattr(cls, name)) for name in [*self._route.endpoints, "__cleanup__"]):
            trio.run(self._run_async)
        else:  # No Trio run, so that its endpoints can do all that plain Python can.
            self._run_plain()

    def _terminate(self, signum: int, frame: object) -> None:
        if not self._cleaning:  # SIGKILL bounds the clean-up.
            here.stopping = True
            if self._cancel is None:
                raise Terminated
            self._cancel()

    def _restore_sigterm(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._terminate:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def _drain(self, _: Drain) -> None:
        here.stopping = True
        self._inbox.drain()

    def _close(self) -> None:
        self._cleaning = here.stopping = True
        # The controller hears of it before the clean-up, or nothing would bound one that hangs.
        match error := sys.exception():
            case None | Terminated():
                pass
            case Shutdown():
                current_link().send(ShuttingDown())
                current_link().send(Leaving())
            case SystemExit(code=None | 0):
                current_link().send(Leaving())
            case SystemExit(code=int(code)):
                current_link().send(Failed(Exited(code)))
            case BaseException():
                current_link().send(Failed(cause_of(_without_our_frames(error))))
        self._inbox.close(flush=not isinstance(error, Terminated))

    def _run_plain(self) -> None:
        try:
            current_link().send(Ready(self._inbox.address))
            while not self._inbox.drained:
                if letter := self._inbox.take(wait=True):
                    self._handle_plain(letter)
        finally:
            if os.getpid() == self._pid:  # Not a fork of the user's own, on its way out.
                self._close()
                self._actor.__cleanup__()

    def _handle_plain(self, letter: Letter) -> None:
        if work := self._open(letter):
            try:
                self._reply(letter, work())
            except Exception as error:
                self._fail(letter, error)

    async def _run_async(self) -> None:
        try:
            with trio.CancelScope() as scope:
                self._cancel = partial(trio.lowlevel.current_trio_token().run_sync_soon, scope.cancel)
                current_link().send(Ready(self._inbox.address))
                while not self._inbox.drained:
                    if letter := self._inbox.take(wait=False):
                        await self._handle_async(letter)
                        await trio.lowlevel.checkpoint()
                    elif not self._inbox.drained:
                        await trio.lowlevel.wait_readable(self._inbox)
            if scope.cancel_called:
                raise Terminated
        finally:
            if os.getpid() == self._pid:
                self._close()
                if inspect.isawaitable(cleaning := self._actor.__cleanup__()):
                    await cleaning

    async def _handle_async(self, letter: Letter) -> None:
        if work := self._open(letter):
            try:
                cancel, self._cancel = self._cancel, None  # Only an exception interrupts a plain endpoint.
                try:
                    value = work()
                finally:
                    self._cancel = cancel
                self._reply(letter, await value if inspect.iscoroutine(value) else value)
            except Exception as error:
                self._fail(letter, error)

    def _open(self, letter: Letter) -> Callable[[], Any] | None:
        try:
            target, args, kwargs = unpack(letter.payload)
        except Exception as error:
            # The sender's mistake, such as a class that cannot be imported here. It is no reason to crash.
            error.add_note("The actor could not unpickle the arguments of this message.")
            if not letter.is_call:
                sys.excepthook(type(error), error, error.__traceback__)
            self._inbox.finish(letter, Kind.ERROR, _describe(error))
            return None
        finally:
            letter.payload = b""
        # Through the class, since an attribute of the instance may have the endpoint's name.
        method = (
            partial(getattr(type(self._actor), target), self._actor) if isinstance(target, str) else target
        )
        return _Once(method, args, kwargs)

    def _reply(self, letter: Letter, value: object) -> None:
        parcel = EMPTY
        if letter.is_call and value is not None:
            parcel = pack(value, "the result", limit=self._route.message_limit, key=self._route.directory.key)
        self._inbox.finish(letter, Kind.VALUE, parcel)

    def _fail(self, letter: Letter, error: Exception) -> None:
        # Nobody waits for a broadcast, so its failure is the supervisor's business.
        if isinstance(error, Shutdown) or not letter.is_call:
            raise error
        self._inbox.finish(letter, Kind.ERROR, _describe(error))


class _Once:
    """Lets go of its arguments before the answer is sent, so that the caller can reuse their memory."""

    def __init__(self, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._calls = [partial(method, *args, **kwargs)]

    def __call__(self) -> Any:
        return self._calls.pop()()


def _without_our_frames(error: BaseException) -> BaseException:
    entry = error.__traceback__
    while entry and entry.tb_next and entry.tb_frame.f_globals is globals():
        entry = entry.tb_next
    return error.with_traceback(entry)


def _describe(error: Exception) -> Parcel:
    data = pickle.dumps(raised(_without_our_frames(error)))
    return Parcel(len(data), data)
