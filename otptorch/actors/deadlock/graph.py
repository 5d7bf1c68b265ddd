"""Which actors can never go on, given who waits for whom. Pure functions, over any values for the actors."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from otptorch.actors.deadlock.messages import Blocker, WaitReport

A = TypeVar("A", bound=Hashable)


@dataclass(frozen=True)
class Stall(Generic[A]):
    """Why an actor is stuck: its wait, and the blockers that prove it, each with a stuck actor."""

    wait: WaitReport
    holders: Mapping[Blocker, A]

    @property
    def first(self) -> tuple[Blocker, A]:
        """The way round the cycle that is reported."""
        return next(iter(self.holders.items()))


def find_stalls(
    waits: Mapping[A, Collection[WaitReport]], holders_of: Callable[[Blocker], Iterable[A]]
) -> dict[A, Stall[A]]:
    """The actors that are in a cycle or wait for one.

    `holders_of` gives the actors that must all go on before a blocker can. We first take every waiting actor
    for stuck, and then free those who wait for a free one, until no more are freed.
    """
    stuck = set(waits)
    while True:
        stalls = {}
        for actor in waits:
            found = (_stall_in(wait, holders_of, stuck) for wait in waits[actor] if actor in stuck)
            stall = next(filter(None, found), None)
            if stall:
                stalls[actor] = stall
        if len(stalls) == len(stuck):
            return stalls
        stuck = set(stalls)


def _stall_in(
    wait: WaitReport, holders_of: Callable[[Blocker], Iterable[A]], stuck: set[A]
) -> Stall[A] | None:
    """A wait for all its blockers is stalled if any is stuck, and a wait for the first only if all are."""
    holders = {}
    for blocker in wait.blockers:
        holder = next((actor for actor in holders_of(blocker) if actor in stuck), None)
        if holder is not None:
            holders[blocker] = holder
            if wait.needs_all:
                return Stall(wait, holders)
    if holders and len(holders) == len(wait.blockers):
        return Stall(wait, holders)
    return None


def find_cycles(stalls: Mapping[A, Stall[A]]) -> Iterator[list[A]]:
    """Cycles that have no actor in common. In each, an actor waits for the next."""
    visited: set[A] = set()
    for actor in stalls:
        trail = []
        while actor not in visited:
            visited.add(actor)
            trail.append(actor)
            _, actor = stalls[actor].first
        if actor in trail:
            yield trail[trail.index(actor) :]


def involved_in(cycle: Iterable[A], stalls: Mapping[A, Stall[A]]) -> dict[A, Stall[A]]:
    """All the stalls that it takes to show that a cycle is stuck. A wait for any one of several adds some."""
    involved = {}
    pending = list(cycle)
    while pending:
        actor = pending.pop()
        if actor not in involved:
            involved[actor] = stalls[actor]
            pending += stalls[actor].holders.values()
    return involved
