"""Handles to a mesh, or to a part of one."""

import builtins
import difflib
from typing import Any, Generic, TypeVar, cast

from otptorch.actors.caller.route import Route
from otptorch.actors.calls import Endpoint
from otptorch.actors.control.listing import Listing
from otptorch.actors.shape import Region, Values
from otptorch.tree.node import Handle, Node

A = TypeVar("A", covariant=True)

# An endpoint hides any other attribute of its name on a handle, so no endpoint may have one of these.
RESERVED = frozenset({"slice", "typed", "name", "path", "running", "attempt"})


class Actors(Generic[A]):
    """Some or all of a mesh's actors. Their endpoints are its attributes.

    It outlives their restarts, and can be sent to any process of the tree, which then calls them directly.
    `shape` has the size of each dimension, and `len()` gives the number of actors.
    """

    def __init__(self, route: Route, region: Region) -> None:
        self._route = route
        self._region = region
        self.shape = region.shape
        vars(self).update({name: Endpoint(route, region, name) for name in route.endpoints})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._route.path} {self._region.shape}>"

    def __len__(self) -> int:
        return len(self._region.ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return Actors, (self._route, self._region)

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        close = difflib.get_close_matches(name, self._route.endpoints, n=1)
        hint = "Mark a method with @otp.endpoint to add one."
        if close:
            hint = f"Did you mean {close[0]!r}?"
        raise AttributeError(
            f"{self._route.path} has no endpoint {name!r}. "
            f"It has: {', '.join(self._route.endpoints) or 'none'}. {hint}"
        )

    @property
    def typed(self) -> type[A]:
        """This same handle, as a type checker needs to see it to check endpoints and their arguments."""
        return cast(type[A], self)

    def slice(self, /, **where: int | builtins.slice) -> "Actors[A]":
        """The actors at an index, or in a slice, of each named dimension, as in `slice(hosts=0)`.

        Indices count within this handle.

        Raises:
            ValueError: The mesh has no such dimension.
            IndexError: An index is out of range.
        """
        return Actors(self._route, self._region.slice(where))


class MeshHandle(Actors[A], Handle):
    """What `tree[path]` gives for a mesh: its actors, and its place in the tree."""

    def __init__(self, node: Node, listing: Listing, route: Route, region: Region) -> None:
        Handle.__init__(self, node)
        Actors.__init__(self, route, region)
        self._listing = listing

    def pids(self) -> Values[int | None]:
        """Each actor's process id on its host, or None while it is down."""
        return Values(self._region, [self._listing.pid(rank) for rank in self._region.ranks])
