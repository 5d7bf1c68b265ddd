"""What a supervisor is told, in the order that it happened."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import trio

from otptorch.tree.exits import ChildError, StartFailed
from otptorch.tree.node import Context, Node

A = TypeVar("A")
T = TypeVar("T")


@dataclass(slots=True)
class AttemptEnded:
    """An attempt ended, or failed to start during a restart."""

    context: Context


@dataclass(slots=True, eq=False)
class Resume:
    """Children that had to wait, for a back-off or behind a failed start, may start now."""

    group: Sequence[Node]


@dataclass(slots=True)
class HandleRequest:
    """A call on a supervisor's handle, such as `start_child`, which the supervisor performs in its turn.

    The request is `withdrawn` once its caller has stopped waiting, and is then skipped unless it has begun.
    """

    perform: Callable[[Any], Awaitable[Any]]
    argument: object
    answered: trio.Event = field(default_factory=trio.Event)
    withdrawn: bool = False
    result: object = None
    error: Exception | None = None

    async def answer(self) -> None:
        """Perform the request. A refusal is the caller's error, and must not end the supervisor."""
        try:
            self.result = await self.perform(self.argument)
        except (ChildError, StartFailed) as error:
            self.error = error
        self.answered.set()


Message = AttemptEnded | Resume | HandleRequest


class Mailbox:
    """The messages for one attempt of a supervisor, which is their only reader.

    It is bounded by the number of children plus the number of callers, each of whom waits for an answer.
    """

    def __init__(self, owner: Context) -> None:
        self._owner = owner
        self._messages: deque[Message] = deque()
        self._reader = trio.lowlevel.ParkingLot()
        self._closed = False

    def post(self, message: Message) -> None:
        """Queue a message. The supervisor counts as busy from now, so the tree cannot be taken for done."""
        if not self._closed:
            self._owner.shared.busy.add(self._owner)
            self._messages.append(message)
            self._reader.unpark()

    async def post_later(self, delay: float, message: Message) -> None:
        await trio.sleep(delay)
        self.post(message)

    async def peek(self, *, idle: bool) -> Message:
        """Wait for the oldest message. `idle` says that the owner has nothing else to wait for.

        The message stays until `pop`, so that `close` still finds a request that the owner's stop cut short.
        """
        if not self._messages:
            if idle:
                self._owner.shared.mark_idle(self._owner)
            await self._reader.park()
        await trio.lowlevel.checkpoint_if_cancelled()
        return self._messages[0]

    def pop(self) -> None:
        self._messages.popleft()

    def close(self) -> None:
        """Take no more messages, and fail the requests that are still waiting."""
        self._closed = True
        while self._messages:
            message = self._messages.popleft()
            if isinstance(message, HandleRequest):
                message.error = self._stopped_error()
                message.answered.set()

    @trio.lowlevel.enable_ki_protection
    async def ask(self, perform: Callable[[A], Awaitable[T]], argument: A) -> T:
        """Have `perform` run in turn. If the caller is cancelled, a request that has begun still ends."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:
            raise self._stopped_error()
        request = HandleRequest(perform, argument)
        self.post(request)
        try:
            await request.answered.wait()
        finally:
            request.withdrawn = True
        if request.error:
            raise request.error
        return cast(T, request.result)

    def _stopped_error(self) -> ChildError:
        return ChildError("not_found", f"{self._owner.path} stopped before it could answer.")
