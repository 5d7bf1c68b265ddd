"""Waiting before a restart."""

import math
import random
from dataclasses import dataclass

from otptorch.tree.checks import check_seconds
from otptorch.tree.exits import SpecError

# Not the shared generator: a user's random.seed() must neither align the waits nor be disturbed by them.
_jitter = random.Random()


@dataclass(frozen=True)
class Backoff:
    """How long a supervisor waits before each restart.

    Args:
        initial: The first wait, in seconds.
        maximum: The longest wait.
        factor: The wait is multiplied by this for each restart that is still in the supervisor's window.
        jitter: Each wait is cut by a random part of itself, at most this fraction, so that many children
            spread out.

    Raises:
        SpecError: A number is out of range.

    Example:
        ```python
        otp.Supervisor("root", children, backoff=otp.Backoff(initial=1, maximum=60))
        ```
    """

    initial: float = 0.1
    maximum: float = 30.0
    factor: float = 2.0
    jitter: float = 0.2

    def __post_init__(self) -> None:
        check_seconds("Backoff", "initial", self.initial)
        check_seconds("Backoff", "maximum", self.maximum)
        if self.initial == math.inf:
            raise SpecError("Backoff: initial is inf. Use a finite time, or restart='temporary' for never.")
        if not self.initial <= self.maximum < math.inf:
            raise SpecError(
                f"Backoff: maximum is {self.maximum}. Use a finite time of at least {self.initial}."
            )
        if not (isinstance(self.factor, int | float) and 1 <= self.factor < math.inf):
            raise SpecError(f"Backoff: factor is {self.factor!r}. Use 1 for a fixed wait, or more.")
        if not (isinstance(self.jitter, int | float) and 0 <= self.jitter <= 1):
            raise SpecError(f"Backoff: jitter is {self.jitter!r}. Use a fraction from 0 to 1.")

    def delay(self, earlier: int, chance: float | None = None) -> float:
        """The wait after `earlier` recent restarts. `chance`, from 0 to 1, is by default drawn at random."""
        if chance is None:
            chance = _jitter.random()
        # In logarithms, because `factor ** earlier` would overflow after enough restarts.
        growth = min(earlier * math.log(self.factor), math.log(self.maximum / self.initial))
        return self.initial * math.exp(growth) * (1 - self.jitter * chance)
