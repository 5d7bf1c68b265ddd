"""Where the main thread is in a step, so that another thread can read a whole state at a safe moment.

Invariant: while a reader holds the guard, the main thread does not leave its moment. So no optimizer's
update, sync or heal begins until the reader has its copy.
"""

import threading
from collections.abc import Collection
from enum import Enum, auto
from typing import Any

from otptorch.training.rank.devices import mark_stream
from otptorch.training.rank.vitals import vitals


class Moment(Enum):
    """Where the main thread is. The state is whole at every moment but `UNSAFE`."""

    # There is no state yet, or an update, a sync or a heal is in the middle of changing it.
    UNSAFE = auto()
    # The loop's own code has finished with one step, and has not begun the next.
    BETWEEN_STEPS = auto()
    # The forward and backward passes are running. They change only gradients and buffers.
    COMPUTING = auto()
    # The optimizer has stepped, but the loop may have yet to step its scheduler.
    AFTER_UPDATE = auto()


class StateGuard:
    """A lock between the main thread, which says where it is, and one reader, which holds it there."""

    def __init__(self) -> None:
        self.moment = Moment.UNSAFE
        # On a GPU, an event that the device reaches once it has done all that came before this moment.
        self.device_mark: Any = None
        self._changed = threading.Condition()
        # The moments that the reader is waiting for, if it is waiting.
        self._wanted: Collection[Moment] = ()
        self._is_held = False
        self._is_halted = False

    def move_to(self, moment: Moment) -> None:
        """The main thread calls this before it changes the state, and after. It waits while it is held."""
        with self._changed:
            if self._is_held:
                with vitals.slow(None):  # The reader's copy of a large state may take long.
                    self._changed.wait_for(lambda: not self._is_held)
            self.moment = moment
            self.device_mark = mark_stream()
            if moment in self._wanted:  # We take it for the reader, who might wake up too late.
                self._is_held = True
                self._changed.notify_all()

    def stay_if_halted(self) -> None:
        """The main thread calls this before each step. A halted process ends within its orphan grace."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_halted)

    def hold(self, moments: Collection[Moment], seconds: float) -> bool:
        """Wait for one of these moments, and keep the main thread in it. Returns False if none came."""
        with self._changed:
            self._is_held = self.moment in moments
            self._wanted = moments
            self._changed.wait_for(lambda: self._is_held, seconds)
            self._wanted = ()
            return self._is_held

    def release(self) -> None:
        """Let the main thread go on. It is safe to call this after a `hold` that has failed."""
        with self._changed:
            self._is_held = False
            self._changed.notify_all()

    def halt(self) -> None:
        """Let the main thread finish its step, but never begin another."""
        with self._changed:
            self._is_halted = True
