"""The budget of a supervisor, or of one of the controller's services."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from otptorch.journal.events import ChildExited, RestartDecided
from otptorch.journal.query import parse_time
from otptorch.tree import policy
from otptorch.tree.budget import Budget
from otptorch.tree.exits import Exit


@dataclass
class RestartBudget(Budget):
    """A budget that also keeps the failure behind each restart, to report on giving up."""

    failures: list[Exit] = field(default_factory=list, init=False)

    @property
    def history(self) -> Sequence[float]:
        """When each restart was, oldest first."""
        return self._times

    def expire(self, now: float) -> None:
        """Forget the restarts that are too old to count."""
        expired = len(self._times) - policy.recent(self._times, self.within, now)
        del self._times[:expired]
        del self.failures[:expired]

    def charge(self, failure: Exit, now: float) -> None:
        """Count a restart that the policy has allowed."""
        self.spend(now)
        self.failures.append(failure)

    def recall(self, restarts: Iterable[tuple[RestartDecided, ChildExited | None]], now: float) -> None:
        """Count the restarts that earlier controllers have journalled, each with the exit that caused it."""
        for restart, exited in restarts:
            path = f"{restart.path}/{restart.child}"
            failure = Exit(path, 0, "crash")
            if exited:
                failure = Exit(path, exited.attempt or 0, exited.reason, exited.cause)
            moment = parse_time(restart.timestamp)
            when = now
            if moment:
                # The earlier controller's clock may have been ahead of ours.
                when -= max(0.0, time.time() - moment.timestamp())
            if self._times:
                # It may also have been set back between two restarts, and the history must stay sorted.
                when = max(when, self._times[-1])
            self.charge(failure, when)

    def refund(self, failure: Exit) -> None:
        """Stop counting the restart that followed this failure, if it still counts."""
        for place, charged in enumerate(self.failures):
            if charged is failure:
                del self.failures[place], self._times[place]
                return
