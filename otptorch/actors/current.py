"""Which actor this process is, if any."""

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


def identity() -> Identity | None:
    """This process's identity in its tree, or None if no tree started it."""
    try:
        return current_link().identity
    except RuntimeError:
        return None
