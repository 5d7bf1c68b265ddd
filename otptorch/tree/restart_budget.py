"""The budget of a supervisor, or of one of the controller's services."""

from collections.abc import Sequence
from dataclasses import dataclass, field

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

    def refund(self, failure: Exit) -> None:
        """Stop counting the restart that followed this failure, if it still counts."""
        for place, charged in enumerate(self.failures):
            if charged is failure:
                del self.failures[place], self._times[place]
                return
