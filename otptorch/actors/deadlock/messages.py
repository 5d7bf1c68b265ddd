"""What actors and the controller tell each other about waits, over the actors' links."""

from dataclasses import dataclass
from typing import NamedTuple


class Blocker(NamedTuple):
    """An actor that is waited for: for an answer from its attempt `name`, or without one, for its start."""

    path: str
    mesh: str
    rank: int
    name: str = ""


@dataclass(frozen=True)
class WaitReport:
    """To the controller. It replaces the last report with that `id`. Without blockers, the wait is over."""

    id: int
    # The name under which the waiting actor listens, and what it is in the middle of.
    name: str
    doing: str
    # Whether an exception there would go to a caller. Otherwise it would crash the actor.
    has_caller: bool
    # By the clock of the actor's host. It only decides which wait of a cycle is broken.
    began: float
    blockers: tuple[Blocker, ...]
    # Whether the wait ends only when all of them have answered, or when the first has.
    needs_all: bool


@dataclass(frozen=True)
class ConfirmWait:
    """To an actor: send this same message back, if these blockers still hold up that wait."""

    id: int
    blockers: frozenset[Blocker]
    # It tells the answer from a late one to an earlier question.
    serial: int


@dataclass(frozen=True)
class BreakWait:
    """To an actor: have that wait raise Deadlock with these arguments."""

    id: int
    message: str
    actors: tuple[str, ...]
