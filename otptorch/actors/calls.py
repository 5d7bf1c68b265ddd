"""The ways to send a message: call, call_one, choose, broadcast and stream, awaited or blocking.

Each has two halves. The first checks and packs the arguments, in the caller's own thread. The second sends
them and waits, under Trio: in the caller's task if that is Trio's, and otherwise on a helper thread.

A message goes to all of its actors or to none, and is never sent again. So it runs at most once in each.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import trio

from otptorch.actors.blocking import block_on, under_trio
from otptorch.actors.caller.client import ActorClient, Answer, Answers, clients_for, least_loaded, post
from otptorch.actors.caller.route import Route
from otptorch.actors.current import current_actor, current_handling
from otptorch.actors.errors import ActorDied, ActorError
from otptorch.actors.shape import Region, Values
from otptorch.actors.transport.channel import Kind
from otptorch.actors.transport.exceptions import rebuild_exception
from otptorch.actors.transport.packing import PackedValue, pack, unpack
from otptorch.journal.causes import raised

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

# Checking arguments against a signature is slow, so we remember this many forms of call that passed.
_CALL_FORMS_KEPT = 64


def own_rank(route: Route) -> int | None:
    """Our rank, if we are an actor of that mesh and it takes no message until this code is done.

    Such code would wait for ever for an answer from that rank.
    """
    if current_actor.mesh_id == route.id and current_handling():
        return current_actor.rank
    return None


def pack_call(route: Route, name: str, target: object, args: object, kwargs: object) -> PackedValue:
    """The message for a call of `name`. `target` is that name, or a function of ours for the actor to run."""
    what = f"the arguments of {name}()"
    return pack((target, args, kwargs), what, limit=route.message_limit, key=route.directory.key)


async def exchange(
    name: str, clients: Sequence[ActorClient], kind: Kind, messages: Sequence[PackedValue]
) -> list[Any]:
    """Send each actor its message, and return their values in the same order.

    A failure is raised at once, since the other actors may be waiting for the one that failed.
    """
    answers = await post(clients, kind, messages)
    answers.collect()
    try:
        await answers.wait(len(clients))
    except BaseException:
        answers.withdraw()
        raise
    values: list[Any] = [None] * len(clients)
    arrived: Iterable[Answer] = answers.arrived
    if answers.has_failure:
        # We look at deaths first, since a death is the likely cause of any error beside it.
        arrived = sorted(arrived, key=lambda answer: answer.kind is not None)
    for answer in arrived:
        values[answer.position] = _value_of(name, clients[answer.position], answer)
    return values


def _value_of(name: str, client: ActorClient, answer: Answer) -> Any:
    """The value that an answer carries. For any other answer, it raises what the caller should see."""
    match answer.kind:
        case Kind.VALUE:
            if not answer.payload:
                return None
            try:
                return unpack(answer.payload)
            except Exception as error:
                error.add_note(
                    "The endpoint ran, but the caller could not unpickle this result. "
                    "Return plain data, or classes that the caller can import."
                )
                raise ActorError(client.path, name, raised(error)) from None
        case Kind.ERROR:
            raise rebuild_exception(client.path, name, unpack(answer.payload))
        case Kind.REFUSED:
            raise RuntimeError(
                f"{client.path} cannot send {name}() to itself: its mailbox is full. "
                "Send fewer at a time, or raise mailbox= on the Mesh."
            )
    raise ActorDied(
        client.path,
        f"died or was stopped before it answered {name}(), which may or may not have run. "
        "A new call waits for its replacement.",
    )


async def _next_value(name: str, clients: Sequence[ActorClient], answers: Answers) -> Any:
    """Waits for the next answer of a stream."""
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        await answers.wait(1)
    except BaseException:
        answers.withdraw()
        raise
    answer = answers.arrived.popleft()
    return _value_of(name, clients[answer.position], answer)


class _Dispatcher:
    """An endpoint at some actors. Each verb does the first half of a call, and returns the second."""

    def __init__(self, route: Route, region: Region, name: str) -> None:
        self.route = route
        self.region = region
        self.name = name
        self._accepted: set[tuple[object, ...]] = set()

    def _pack(self, args: tuple[object, ...], kwargs: dict[str, object]) -> PackedValue:
        """Check the arguments here, where the error points at the mistaken call, and pack them."""
        form = (len(args), *kwargs)
        if form not in self._accepted:
            signature = self.route.endpoints[self.name]
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"Wrong call of {self.name}{signature} on {self.route.path}: {error}."
                ) from None
            if len(self._accepted) < _CALL_FORMS_KEPT:
                self._accepted.add(form)
        return pack_call(self.route, self.name, self.name, args, kwargs)

    def _refuse_self(self) -> NoReturn:
        raise RuntimeError(
            f"{self.route.path}/{current_actor.rank} would wait for ever for its own answer: an actor "
            f"handles one message at a time. Call self.{self.name}(...), use broadcast, or slice this "
            "actor out."
        )

    def gather(self, kind: Kind, args: Any, kwargs: Any) -> Callable[[], Awaitable[list[Any]]]:
        """Sends to every actor, and gives their values in rank order."""
        ranks = self.region.ranks
        if own_rank(self.route) in ranks:
            if kind != Kind.TELL:
                self._refuse_self()
            kind = Kind.TELL_SELF
        messages = [self._pack(args, kwargs)] * len(ranks)
        return lambda: exchange(self.name, clients_for(self.route, ranks), kind, messages)

    def one(self, args: Any, kwargs: Any) -> Callable[[], Awaitable[list[Any]]]:
        if len(self.region.ranks) != 1:
            where = ", ".join(f"{name}=0" for name, size in self.region.shape.items() if size > 1)
            raise ValueError(
                f"call_one needs one actor, and this handle to {self.route.path} has "
                f"{len(self.region.ranks)}. Use .slice({where}) first, or call or choose."
            )
        return self.gather(Kind.CALL, args, kwargs)

    def choose(self, args: Any, kwargs: Any) -> Callable[[], Awaitable[list[Any]]]:
        own = own_rank(self.route)
        ranks = [rank for rank in self.region.ranks if rank != own]
        if not ranks:
            self._refuse_self()
        packed = self._pack(args, kwargs)

        async def send() -> list[Any]:
            clients = clients_for(self.route, ranks)
            if len(clients) > 1:
                clients = [await least_loaded(clients)]
            return await exchange(self.name, clients, Kind.CALL, [packed])

        return send

    def stream(self, args: Any, kwargs: Any) -> Callable[[], Awaitable[Callable[[], Awaitable[Any]]]]:
        """The second half sends, and returns a function that waits for the next value."""
        if own_rank(self.route) in self.region.ranks:
            self._refuse_self()
        packed = self._pack(args, kwargs)

        async def send() -> Callable[[], Awaitable[Any]]:
            clients = clients_for(self.route, self.region.ranks)
            answers = await post(clients, Kind.CALL, [packed] * len(clients))
            return partial(_next_value, self.name, clients, answers)

        return send


class Endpoint(Generic[P, R]):
    """An endpoint of the actors behind a handle, such as `counters.add`. Choose a verb to send it.

    Each verb takes the endpoint's own arguments, and is awaited under Trio or asyncio. All of them can raise
    the errors below.

    Raises:
        ActorError: The endpoint raised.
        ActorDied: The actor ended before it answered.
        Deadlock: That actor is waiting for this one.
        TypeError: The arguments do not fit the endpoint, or cannot be pickled.
        ValueError: The message is over the mesh's `message_limit`.

    Example:
        ```python
        totals = await counters.add.call(1)
        total = counters.slice(gpus=0).add.blocking(timeout=5).call_one(1)
        ```
    """

    def __init__(self, route: Route, region: Region, name: str) -> None:
        self._dispatcher = _Dispatcher(route, region, name)

    def __repr__(self) -> str:
        dispatcher = self._dispatcher
        return f"<Endpoint {dispatcher.name} of {dispatcher.route.path} {dispatcher.region.shape}>"

    def __call__(self, *args: NoReturn, **kwargs: NoReturn) -> NoReturn:
        raise TypeError(
            f"Say how to send it: `await mesh.{self._dispatcher.name}.call(...)`, or call_one, choose, "
            "broadcast or stream."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._dispatcher.route, self._dispatcher.region, self._dispatcher.name)

    async def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Values[R]:
        """Run it on every actor, and return the results by coordinate."""
        send = self._dispatcher.gather(Kind.CALL, args, kwargs)
        return Values(self._dispatcher.region, await under_trio(send))

    async def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the handle's only actor. Raises ValueError if the handle has several."""
        send = self._dispatcher.one(args, kwargs)
        values: list[R] = await under_trio(send)
        return values[0]

    async def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the actor that has the fewest messages to finish."""
        send = self._dispatcher.choose(args, kwargs)
        values: list[R] = await under_trio(send)
        return values[0]

    async def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Return once it is in every actor's mailbox. If it raises there, that actor crashes."""
        send = self._dispatcher.gather(Kind.TELL, args, kwargs)
        await under_trio(send)

    async def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R]:
        """Run it on every actor, and yield the results as they come."""
        take = await under_trio(self._dispatcher.stream(args, kwargs))
        for _ in self._dispatcher.region.ranks:
            yield await under_trio(take)

    def blocking(self, timeout: float = math.inf) -> "BlockingEndpoint[P, R]":
        """The same verbs, for code that is not async. A wait raises TimeoutError after `timeout` seconds."""
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(
                f"timeout is {timeout!r}. Use a number of seconds, as in .blocking(timeout=5).call(...)."
            )
        return BlockingEndpoint(self._dispatcher, timeout)


class BlockingEndpoint(Generic[P, R]):
    """What `Endpoint.blocking` returns: the same verbs, which wait in the calling thread."""

    def __init__(self, dispatcher: _Dispatcher, timeout: float) -> None:
        self._dispatcher = dispatcher
        self._timeout = timeout

    def _wait(self, action: Callable[[], Awaitable[T]]) -> T:
        async def bounded() -> T:
            with trio.move_on_after(self._timeout):
                return await action()
            name = self._dispatcher.name
            path = self._dispatcher.route.path
            raise TimeoutError(
                f"{path} did not answer {name}() within {self._timeout:g} s. It may still run."
            )

        return block_on(bounded)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Values[R]:
        """Run it on every actor, and return the results by coordinate."""
        return Values(self._dispatcher.region, self._wait(self._dispatcher.gather(Kind.CALL, args, kwargs)))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the handle's only actor."""
        value: R = self._wait(self._dispatcher.one(args, kwargs))[0]
        return value

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the actor that has the fewest messages to finish."""
        value: R = self._wait(self._dispatcher.choose(args, kwargs))[0]
        return value

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Return once it is in every actor's mailbox."""
        self._wait(self._dispatcher.gather(Kind.TELL, args, kwargs))

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        """Run it on every actor, and yield the results as they come. Each has the whole timeout."""
        take = self._wait(self._dispatcher.stream(args, kwargs))
        return (self._wait(take) for _ in self._dispatcher.region.ranks)
