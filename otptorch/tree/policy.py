"""The restart rules, as a pure function: no I/O, no clock, no state."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from otptorch.journal.causes import Preempted
from otptorch.tree.exits import Exit

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one", "escalate"]
AutoShutdown = Literal["never", "any_significant", "all_significant"]
Decision = Literal["restart", "restart_free", "escalate", "stop"]
"""What a supervisor's `decide` function may answer about a failure."""


class ChildRules(Protocol):
    """What the rules need to know about a child."""

    @property
    def name(self) -> str: ...
    @property
    def restart(self) -> Literal["permanent", "transient", "temporary"]: ...
    @property
    def significant(self) -> bool: ...


class Rules(Protocol):
    """What the rules need to know about a child's supervisor."""

    @property
    def strategy(self) -> Strategy: ...
    @property
    def auto_shutdown(self) -> AutoShutdown: ...
    @property
    def max_restarts(self) -> int: ...
    @property
    def within(self) -> float: ...


@dataclass(frozen=True, slots=True)
class Leave:
    """The child stays down."""


@dataclass(frozen=True, slots=True)
class ShutDown:
    """The supervisor's work is done."""


@dataclass(frozen=True, slots=True)
class Restart:
    """Stop `group` in reverse, then start it in order. If it `counts`, it spends the budget."""

    group: Sequence[str]
    counts: bool


@dataclass(frozen=True, slots=True)
class GiveUp:
    """The supervisor fails. `decide` may return one too, to "escalate" with a reason of its own."""

    why: str


Action = Leave | ShutDown | Restart | GiveUp


def default_decision(child: ChildRules, exit: Exit) -> Decision:
    """What the child's `restart` type asks for. A restart after a preemption spends no budget."""
    if child.restart == "temporary" or (child.restart == "transient" and exit.reason != "crash"):
        return "stop"
    if isinstance(exit.origin.error, Preempted):
        return "restart_free"
    return "restart"


def recent(history: Sequence[float], within: float, now: float) -> int:
    """How many of the restarts in `history`, which is sorted, still count."""
    return len(history) - bisect_left(history, now - within)


def react(
    rules: Rules,
    listed: Collection[str],
    child: ChildRules,
    exit: Exit,
    decision: Decision | GiveUp,
    *,
    other_significant: int,
    history: Sequence[float],
    now: float,
) -> Action:
    """What a supervisor does about an exit that it has not asked for.

    `listed` names its children in order, and `other_significant` counts the significant ones besides `child`
    that run or are about to. `history` has the times of the restarts that have spent its budget, oldest
    first.
    """
    if isinstance(decision, GiveUp):
        return decision
    if decision == "stop":
        ends_it = rules.auto_shutdown == "any_significant" or (
            rules.auto_shutdown == "all_significant" and not other_significant
        )
        if child.significant and ends_it:
            return ShutDown()
        return Leave()
    if exit.spoils_allocation:
        return GiveUp(f"{child.name} needs new hosts")
    if decision == "escalate" or rules.strategy == "escalate":
        ending = "failure" if exit.failed else "exit"
        return GiveUp(f"the {ending} of {child.name} is not one to restart here")
    counts = decision == "restart"
    spent = recent(history, rules.within, now)
    if counts and spent >= rules.max_restarts:
        failures = "a failure"
        if spent:
            failures = f"{spent + 1} failures in {now - history[-spent]:.1f} s"
        return GiveUp(f"{failures}, with {rules.max_restarts} restarts allowed")
    return Restart(_group(rules.strategy, listed, child.name), counts)


def _group(strategy: Strategy, listed: Collection[str], name: str) -> Sequence[str]:
    """The children that restart when the child `name` does, in start order."""
    if strategy == "one_for_one":
        return (name,)
    names = tuple(listed)
    if strategy == "one_for_all":
        return names
    return names[names.index(name) :]
