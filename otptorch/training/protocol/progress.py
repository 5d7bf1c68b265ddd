"""How far a replica's state has come. This is the one home of "the step": heals and checkpoints carry it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from otptorch.training.protocol.place import Place

# How the replicas have agreed to end: with training complete, or early, because the job was told to stop.
Ending = Literal["finished", "stopped"]
# Some of the managed optimizers, as a bit for each.
Optimizers = int

T = TypeVar("T")


def chosen(optimizers: Optimizers | None, items: Iterable[T]) -> list[T]:
    """Of one item for each managed optimizer, those for these optimizers. With None, all of them."""
    return [item for bit, item in enumerate(items) if optimizers is None or optimizers >> bit & 1]


class Version(NamedTuple):
    """Names the result of one sync. Replicas with equal versions hold the same synced state.

    A step number would not do: a sync may commit on one replica alone, which then dies, and the others
    commit something else as that step. They do so in a later quorum, so theirs is the greater version.
    """

    quorum: int
    syncs: int


@dataclass(frozen=True)
class Progress:
    """What a state says of itself. A replica replaces it as a whole, together with the tensors."""

    # None while this replica has no state that it may train on, donate or save.
    version: Version | None = None
    # Optimizer steps so far, and as of the last sync. They differ only under LocalSGD and DiLoCo.
    step: int = 0
    synced_step: int = 0
    # Syncs that averaged something.
    round: int = 0
    # The last step at which a checkpoint was due.
    saved_step: int = 0
    ending: Ending | None = None
    place: Place = field(default_factory=Place)
    # The seed that this rank of the job's founder had. All random numbers of microbatches come from it.
    seed: int = 0
    # In a loop that steps its optimizers in turn: which ones each update of the unfinished step was for.
    updates: tuple[Optimizers, ...] = ()
    # The number of the last call to the trainer that every replica makes before its next step.
    calls: int = 0
    # If the state has been copied since its last sync: the replica that held it then. A copy of a copy keeps
    # this, so that they are known to share any flaw even when the replicas between them have died.
    origin: int | None = None
