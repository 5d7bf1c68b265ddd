"""What users write: a subclass of Actor, with endpoints."""

import inspect
from collections.abc import Callable, Coroutine
from functools import cached_property
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from otptorch.actors.calls import Endpoint
from otptorch.actors.current import CurrentActor, current_actor
from otptorch.actors.handle import Actors
from otptorch.tree.exits import SpecError

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

P = ParamSpec("P")
R = TypeVar("R")
Local = TypeVar("Local", covariant=True)

# The attribute that `endpoint` sets on a function.
_MARK = "__otptorch_endpoint__"


def _in_mesh() -> CurrentActor:
    if current_actor.mesh is None:
        raise RuntimeError("This actor is not in a mesh. Start it with otp.Mesh(name, cls, shape=...).")
    return current_actor


class Actor:
    """Lives in a process of its own, and handles one message at a time on that process's main thread.

    Start it with `otp.Mesh`. The attributes below work in `__init__` too, and a subclass may use their names
    for its own ends. They raise RuntimeError in an actor that no mesh started.

    Example:
        ```python
        class Counter(otp.Actor):
            def __init__(self, start):
                self.total = start

            @otp.endpoint
            def add(self, n):
                self.total += n
                return self.total
        ```
    """

    @cached_property
    def coordinates(self) -> dict[str, int]:
        """This actor's index in each dimension of its mesh."""
        return dict(_in_mesh().coordinates)

    @cached_property
    def rank(self) -> int:
        """This actor's number in its mesh, with the last dimension counting fastest."""
        return _in_mesh().rank

    @cached_property
    def mesh(self) -> Actors[Self]:
        """A handle to the whole mesh that this actor is part of."""
        mesh: Actors[Self] = _in_mesh().mesh
        return mesh

    @cached_property
    def device_mesh(self) -> "DeviceMesh":
        """torch's view of the mesh, with the same dimension names. Only a distributed mesh has one."""
        device_mesh = _in_mesh().device_mesh
        if device_mesh is None:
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
    """Lets other processes call this method of an Actor, plain or async. It stays an ordinary method too.

    Raises:
        SpecError: It is given anything but a function, such as a staticmethod or a property.

    Example:
        ```python
        class Table(otp.Actor):
            @otp.endpoint
            def get(self, key):
                return self.rows[key]
        ```
    """
    if not inspect.isfunction(method):
        raise SpecError(f"@endpoint goes on a method that takes self, not on {method!r}.")
    setattr(method, _MARK, True)
    return method


def endpoints_of(owner: str, cls: type[Actor]) -> dict[str, inspect.Signature]:
    """The signature of each endpoint, by name. An override of an endpoint is an endpoint too."""
    names = []
    for base in reversed(cls.__mro__):
        names += [
            name for name, value in vars(base).items() if inspect.isfunction(value) and _MARK in vars(value)
        ]
    return {name: _signature(owner, name, getattr(cls, name)) for name in names}


def _signature(owner: str, name: str, method: Callable[..., object]) -> inspect.Signature:
    """An endpoint's signature, against which callers check their arguments.

    It leaves out self, and the annotations and defaults, which a caller might be unable to unpickle.
    """
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise SpecError(
            f"{owner}: the endpoint {name} is a generator. Return a list, or one item for each call."
        )
    parameters = list(inspect.signature(method, follow_wrapped=False).parameters.values())
    if not parameters:
        raise SpecError(f"{owner}: the endpoint {name} takes no self. Write `def {name}(self):`.")
    if parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
        # The first parameter is self, unless it is the *args of a decorator's wrapper.
        del parameters[0]
    return inspect.Signature([_bare(parameter) for parameter in parameters])


def _bare(parameter: inspect.Parameter) -> inspect.Parameter:
    """Keeps the name, the kind, and whether there is a default."""
    if parameter.default is not parameter.empty:
        parameter = parameter.replace(default=...)
    return parameter.replace(annotation=parameter.empty)
