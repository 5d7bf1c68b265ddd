"""How many failures are borne before something stronger is tried."""

import math
from dataclasses import dataclass, field

from otptorch.tree.policy import recent


@dataclass
class Budget:
    """Bears `allowed` failures in `within` seconds, as a supervisor's `max_restarts` does.

    Without `within`, it counts failures in a row: call `refill` at each success.

        syncs = Budget(allowed=4)
        if not syncs.spend():
            ...  # This is the fifth in a row.
    """

    allowed: int
    within: float = math.inf
    _times: list[float] = field(default_factory=list, init=False)

    def spend(self, now: float = 0.0) -> bool:
        """Count a failure. Returns False if it is one too many."""
        self._times.append(now)
        # Older failures cannot change the answer, so the list stays bounded.
        del self._times[: -self.allowed - 1]
        return recent(self._times, self.within, now) <= self.allowed

    def refill(self) -> None:
        """Forget the failures so far."""
        self._times.clear()
