"""Keeping the demo from ending before it has shown its fault and the recovery.

On a GPU, all of its steps take less time than one restart. So in the second half of the run the ranks pause
before each step, until the journal tells of the recovery. They cannot simply stop and wait, because a replica
heals from peers that are stepping.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from otptorch.journal import JournalError, read_events
from otptorch.journal.events import (
    CheckpointRestored,
    Event,
    FaultInjected,
    HealFinished,
    RunStarted,
    SnapshotRestored,
)
from otptorch.training.rank.vitals import slow_section

# The pauses add up to this at most. A host that cannot see the run folder takes all of them.
PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 0.1
# After these faults no replica restarts, so there is no recovery to wait for.
_SURVIVABLE = ("abort", "slow", "throttle", "lighthouse")


def has_recovered(events: Iterable[Event]) -> bool:
    """Whether the journal's latest run has had a fault, and has got over it."""
    was_struck = False
    is_recovered = False
    for event in events:
        match event:
            case RunStarted():
                was_struck = False
                is_recovered = False
            case FaultInjected():
                was_struck = True
                is_recovered = event.kind in _SURVIVABLE
            case HealFinished() | CheckpointRestored() | SnapshotRestored() if was_struck:
                is_recovered = True
    return is_recovered


@dataclass
class Pacing:
    """Pauses from `first_step` to `last_step`, for as long as the run in `run_dir` has not recovered."""

    run_dir: Path
    first_step: int
    last_step: int
    _is_over: bool = False
    _paused_at: int | None = None

    def before_step(self, steps_done: int) -> None:
        if self._is_over or not self.first_step <= steps_done < self.last_step:
            return
        # A replica may come here several times for one step, and the pauses must still add up to the limit.
        if steps_done == self._paused_at:
            return
        self._paused_at = steps_done
        deadline = time.monotonic() + PATIENCE_SECONDS / (self.last_step - self.first_step)
        with slow_section():  # The pause is not a hang.
            while time.monotonic() < deadline:
                if self._has_recovered():
                    self._is_over = True
                    return
                time.sleep(_POLL_SECONDS)

    def _has_recovered(self) -> bool:
        try:
            return has_recovered(read_events(self.run_dir))
        except JournalError:
            return False
