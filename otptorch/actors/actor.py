"""What users write: a subclass of Actor, with endpoints."""

import inspect
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from otptorch.actors.calls import Endpoint
from otptorch.actors.handle import Actors
from otptorch.actors.place import Place, here
from otptorch.tree.exits import SpecError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

P = ParamSpec("P")
R = TypeVar("R")
Local = TypeVar("Local", covariant=True)

_MARK = "__otptorch_endpoint__"


def _place() -> Place:
    if here.mesh is None:
        raise RuntimeError("This actor is not in a mesh. Start it with otp.Mesh(name, cls, shape=...).")
    return here


class Actor:
    """Lives in a process of its own, and handles one message at a time on that process's main thread.

    The attributes below work in `__init__` too, and a subclass may use their names for its own ends.
    """

    @cached_property
    def coordinates(self) -> dict[str, int]:
        """This actor's index in each dimension of its mesh."""
        return dict(_place().coordinates)

    @cached_property
    def rank(self) -> int:
        return _place().rank

    @cached_property
    def mesh(self) -> Actors[Self]:
        """A handle to the whole mesh that this actor is part of."""
        mesh = _place().mesh
        assert mesh is not None
        return mesh

    @cached_property
    def device_mesh(self) -> "DeviceMesh":
        """torch's view of the mesh, with the same dimension names."""
        if (device_mesh := _place().device_mesh) is None:
            raise RuntimeError(
                "This mesh has no DeviceMesh. Add distributed='cpu' or 'cuda' to its otp.Mesh."
            )
        return device_mesh

    def __cleanup__(self) -> object:
        """Runs when the actor stops or crashes, unless it is killed. It may be async."""
        return None


class EndpointMethod(Protocol[P, R, Local]):
    """How a type checker sees an endpoint: a method on `self`, and an Endpoint through `handle.typed`."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Endpoint[P, R]: ...
    @overload
    def __get__(self, instance: Actor, owner: type, /) -> Callable[P, Local]: ...


@overload
def endpoint(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> EndpointMethod[P, R, Coroutine[Any, Any, R]]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R]) -> EndpointMethod[P, R, R]: ...
def endpoint(method: Any) -> Any:
    """Let other processes call this method, plain or async. It stays an ordinary method too."""
    if not inspect.isfunction(method):
        raise SpecError(f"@endpoint goes on a method that takes self, not on {method!r}.")
    setattr(method, _MARK, True)
    return method


def endpoints_of(owner: str, cls: type[Actor]) -> dict[str, inspect.Signature]:
    """An override of an endpoint is an endpoint too."""
    members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
    names = [name for name, value in members if inspect.isfunction(value) and _MARK in vars(value)]
    return {name: _signature(owner, name, getattr(cls, name)) for name in names}


def _signature(owner: str, name: str, method: Callable[..., object]) -> inspect.Signature:
    """Without self, annotations and defaults, which the caller's process might be unable to load."""
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise SpecError(
            f"{owner}: the endpoint {name} is a generator. Return a list, or one item for each call."
        )
    parameters = list(inspect.signature(method, follow_wrapped=False).parameters.values())
    if not parameters:
        raise SpecError(f"{owner}: the endpoint {name} takes no self. Write `def {name}(self):`.")
    return inspect.Signature(
        [
            one.replace(annotation=one.empty, default=one.empty if one.default is one.empty else ...)
            for one in parameters[parameters[0].kind != inspect.Parameter.VAR_POSITIONAL :]
        ]
    )
