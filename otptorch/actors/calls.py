"""The ways to send a message: call, call_one, choose, broadcast and stream, awaited or blocking."""

import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from functools import partial
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import trio

from otptorch.actors.channel import Kind
from otptorch.actors.errors import ActorDied, ActorError
from otptorch.actors.line import Answer, Answers, Line, least_loaded, lines_to, post
from otptorch.actors.parcel import Parcel, pack, unpack
from otptorch.actors.place import here
from otptorch.actors.portal import block_on
from otptorch.actors.route import Route
from otptorch.actors.shape import Region, Values
from otptorch.journal.causes import raised

P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T")

_SHAPES_KEPT = 64


def own_rank(route: Route) -> int | None:
    """The actor of that mesh which is held up while this thread waits."""
    is_ours = here.mesh_id == route.id and threading.current_thread() is threading.main_thread()
    return here.rank if is_ours else None


def seal(route: Route, name: str, target: object, args: object, kwargs: object) -> Parcel:
    """`target` is an endpoint's name, or one of this package's functions for the actor to run."""
    what = f"the arguments of {name}()"
    return pack((target, args, kwargs), what, limit=route.message_limit, key=route.directory.key)


async def exchange(name: str, lines: Sequence[Line], kind: Kind, parcels: Sequence[Parcel]) -> list[Any]:
    """Each actor's value. A failure is raised at once: the others may be waiting for that actor."""
    answers = await post(lines, kind, parcels)
    answers.collect()
    try:
        await answers.wait(len(lines))
    except BaseException:
        answers.withdraw()
        raise
    values: list[Any] = [None] * len(lines)
    # A death comes first: it is the likely cause of any error beside it.
    for answer in sorted(answers.arrived, key=lambda answer: answer.kind is not None):
        values[answer.position] = _open(name, lines[answer.position], answer)
    return values


def _open(name: str, line: Line, answer: Answer) -> Any:
    match answer.kind:
        case Kind.VALUE:
            try:
                return unpack(answer.payload) if answer.payload else None
            except Exception as error:
                error.add_note(
                    "The endpoint ran, but the caller could not unpickle this result. "
                    "Return plain data, or classes that the caller can import."
                )
                raise ActorError(line.path, name, raised(error)) from None
        case Kind.ERROR:
            raise ActorError(line.path, name, unpack(answer.payload))
        case Kind.REFUSED:
            raise RuntimeError(
                f"{line.path} cannot send {name}() to itself: its mailbox is full. "
                "Send fewer at a time, or raise mailbox= on the Mesh."
            )
    raise ActorDied(
        line.path,
        f"died or was stopped before it answered {name}(), which may or may not have run. "
        "A new call waits for its replacement.",
    )


async def _next(name: str, lines: Sequence[Line], answers: Answers) -> Any:
    try:
        await trio.lowlevel.checkpoint_if_cancelled()
        await answers.wait(1)
    except BaseException:
        answers.withdraw()
        raise
    answer = answers.arrived.popleft()
    return _open(name, lines[answer.position], answer)


class _Target:
    """An endpoint at some actors. Each verb checks and packs in the caller's thread, and returns the rest."""

    def __init__(self, route: Route, region: Region, name: str) -> None:
        self.route = route
        self.region = region
        self.name = name
        self._accepted: set[tuple[object, ...]] = set()

    def _seal(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Parcel:
        if (shape := (len(args), *kwargs)) not in self._accepted:
            signature = self.route.endpoints[self.name]
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(
                    f"Wrong call of {self.name}{signature} on {self.route.path}: {error}."
                ) from None
            if len(self._accepted) < _SHAPES_KEPT:
                self._accepted.add(shape)
        return seal(self.route, self.name, self.name, args, kwargs)

    def _refuse_self(self) -> NoReturn:
        raise RuntimeError(
            f"{self.route.path}/{here.rank} would wait for ever for its own answer: an actor handles one "
            f"message at a time. Call self.{self.name}(...), use broadcast, or slice this actor out."
        )

    def gather(self, kind: Kind, args: Any, kwargs: Any) -> Callable[[], Awaitable[list[Any]]]:
        ranks = self.region.ranks
        if own_rank(self.route) in ranks:
            kind = Kind.TELL_SELF if kind == Kind.TELL else self._refuse_self()
        parcels = [self._seal(args, kwargs)] * len(ranks)
        return lambda: exchange(self.name, lines_to(self.route, ranks), kind, parcels)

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
        ranks = [rank for rank in self.region.ranks if rank != own] or self._refuse_self()
        parcel = self._seal(args, kwargs)

        async def send() -> list[Any]:
            lines = lines_to(self.route, ranks)
            line = lines[0] if len(lines) == 1 else await least_loaded(lines)
            return await exchange(self.name, [line], Kind.CALL, [parcel])

        return send

    def stream(self, args: Any, kwargs: Any) -> Callable[[], Awaitable[Callable[[], Awaitable[Any]]]]:
        if own_rank(self.route) in self.region.ranks:
            self._refuse_self()
        parcel = self._seal(args, kwargs)

        async def send() -> Callable[[], Awaitable[Any]]:
            lines = lines_to(self.route, self.region.ranks)
            return partial(_next, self.name, lines, await post(lines, Kind.CALL, [parcel] * len(lines)))

        return send


class Endpoint(Generic[P, R]):
    """An endpoint of the actors behind a handle, such as `counters.add`."""

    def __init__(self, route: Route, region: Region, name: str) -> None:
        self._target = _Target(route, region, name)

    def __repr__(self) -> str:
        return f"<Endpoint {self._target.name} of {self._target.route.path} {self._target.region.shape}>"

    def __call__(self, *args: NoReturn, **kwargs: NoReturn) -> NoReturn:
        raise TypeError(
            f"Say how to send it: `await mesh.{self._target.name}.call(...)`, or call_one, choose, broadcast "
            "or stream."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Endpoint, (self._target.route, self._target.region, self._target.name)

    async def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Values[R]:
        """Run it on every actor, and return the results by coordinate."""
        return Values(self._target.region, await self._target.gather(Kind.CALL, args, kwargs)())

    async def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the handle's only actor."""
        value: R = (await self._target.one(args, kwargs)())[0]
        return value

    async def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run it on the actor that has the fewest messages to finish."""
        value: R = (await self._target.choose(args, kwargs)())[0]
        return value

    async def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Return once it is in every actor's mailbox. If it raises there, that actor crashes."""
        await self._target.gather(Kind.TELL, args, kwargs)()

    async def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[R]:
        """Run it on every actor, and yield the results as they come."""
        take = await self._target.stream(args, kwargs)()
        for _ in self._target.region.ranks:
            yield await take()

    def blocking(self, timeout: float = math.inf) -> "BlockingEndpoint[P, R]":
        """The same verbs, for code that is not async. A wait raises TimeoutError after `timeout` seconds."""
        if isinstance(timeout, bool) or not isinstance(timeout, int | float) or not timeout >= 0:
            raise ValueError(
                f"timeout is {timeout!r}. Use a number of seconds, as in .blocking(timeout=5).call(...)."
            )
        return BlockingEndpoint(self._target, timeout)


class BlockingEndpoint(Generic[P, R]):
    def __init__(self, target: _Target, timeout: float) -> None:
        self._target = target
        self._timeout = timeout

    def _wait(self, action: Callable[[], Awaitable[T]]) -> T:
        async def bounded() -> T:
            with trio.move_on_after(self._timeout):
                return await action()
            name, path = self._target.name, self._target.route.path
            raise TimeoutError(
                f"{path} did not answer {name}() within {self._timeout:g} s. It may still run."
            )

        return block_on(bounded)

    def call(self, /, *args: P.args, **kwargs: P.kwargs) -> Values[R]:
        return Values(self._target.region, self._wait(self._target.gather(Kind.CALL, args, kwargs)))

    def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = self._wait(self._target.one(args, kwargs))[0]
        return value

    def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        value: R = self._wait(self._target.choose(args, kwargs))[0]
        return value

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        self._wait(self._target.gather(Kind.TELL, args, kwargs))

    def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        take = self._wait(self._target.stream(args, kwargs))
        return (self._wait(take) for _ in self._target.region.ranks)
