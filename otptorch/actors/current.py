"""Which actor this process is, if any, and which of its messages the running code belongs to."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from otptorch.runtime.link import Identity, current_link

if TYPE_CHECKING:
    from torch.distributed import Store
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class CurrentActor:
    """serve.py fills this in before it constructs the actor. In any other process, `mesh` stays None."""

    # This is an `Actors` handle. Handles are built on this module, so it cannot import their type.
    mesh: Any = None
    mesh_id: str = ""
    # The name under which it listens, which is new for each attempt of each actor.
    name: str = ""
    rank: int = -1
    coordinates: dict[str, int] = field(default_factory=dict)
    stopping: bool = False
    # Only an actor of a distributed mesh has these two.
    device_mesh: "DeviceMesh | None" = None
    store: "Store | None" = None


current_actor = CurrentActor()


@dataclass(eq=False)
class Handling:
    """A `with` block during which the actor takes no message: an endpoint, its constructor or its clean-up.

    `doing` names it in errors. It `has_caller` if an exception in it would be some call's answer.
    """

    doing: str
    has_caller: bool = False
    is_over: bool = False

    def __enter__(self) -> None:
        handling.set(self)

    def __exit__(self, *exception: object) -> None:
        self.is_over = True


# The tasks that an endpoint starts inherit this, and so do the threads that they wait for in `to_thread`.
handling: ContextVar[Handling | None] = ContextVar("handling", default=None)


def current_handling() -> Handling | None:
    """What the running code is part of, or None if the actor can take messages while this code waits."""
    found = handling.get()
    if found is None or found.is_over:
        return None
    return found


def identity() -> Identity | None:
    """This process's identity in its tree, or None if no tree started it."""
    try:
        return current_link().identity
    except RuntimeError:
        return None
