"""Restarting the controller's own long-lived tasks, by the rules that restart any child.

A service is a transient child under a one-for-one supervisor of its own. It has no place in the tree, so
users never see it there, and it does not keep a finished tree running.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal

import trio

from otptorch.journal.causes import cause_of
from otptorch.journal.events import ServiceFailed
from otptorch.journal.journal import Journal
from otptorch.tree import policy
from otptorch.tree.backoff import Backoff
from otptorch.tree.exceptions import unwrapped
from otptorch.tree.exits import Exit, GaveUp
from otptorch.tree.restart_budget import RestartBudget

_BACKOFF = Backoff()


@dataclass(frozen=True)
class _Service:
    """What the restart policy asks about a child, and about that child's supervisor."""

    name: str
    restart: Literal["transient"] = "transient"
    significant: bool = False
    strategy: policy.Strategy = "one_for_one"
    auto_shutdown: policy.AutoShutdown = "never"
    max_restarts: int = 5
    within: float = 60.0


async def run_service(journal: Journal, root: str, name: str, task: Callable[[], Awaitable[object]]) -> None:
    """Run `task` until it returns. Each time that it raises, journal the error and call it again.

    `root` is the path of the tree's root, and `name` completes "the controller's ...". Raises GaveUp at the
    sixth failure within a minute.
    """
    service = _Service(name)
    budget = RestartBudget(service.max_restarts, service.within)
    attempt = 0
    while True:
        attempt += 1
        try:
            with unwrapped():
                await task()
            return
        except Exception as error:
            cause = cause_of(error)
        now = trio.current_time()
        budget.expire(now)
        failure = Exit(f"the controller's {name}", attempt, "crash", cause)
        decision = policy.default_decision(service, failure)
        action = policy.react(
            service, [name], service, failure, decision, other_significant=0, history=budget.history, now=now
        )
        gives_up = isinstance(action, policy.GiveUp)
        journal.emit(ServiceFailed(name, cause, restarts=not gives_up, path=root))
        if isinstance(action, policy.GiveUp):
            why = f"the controller's {name} had {action.why}"
            raise GaveUp(Exit(root, 1, "gave_up", why=why, first=failure, last=failure))
        delay = _BACKOFF.delay(len(budget.history))
        budget.charge(failure, now)
        await trio.sleep(delay)
