"""Which actor this process is, if any."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from otptorch.runtime.link import Identity, current_link

if TYPE_CHECKING:
    from torch.distributed import Store
    from torch.distributed.device_mesh import DeviceMesh

    from otptorch.actors.handle import Actors


@dataclass
class Place:
    mesh: "Actors[Any] | None" = None
    mesh_id: str = ""
    # New for each attempt of each actor.
    name: str = ""
    rank: int = -1
    coordinates: dict[str, int] = field(default_factory=dict)
    stopping: bool = False
    device_mesh: "DeviceMesh | None" = None
    store: "Store | None" = None


here = Place()


def identity() -> Identity | None:
    """None in a process that no tree started."""
    try:
        return current_link().identity
    except RuntimeError:
        return None
