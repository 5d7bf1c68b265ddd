"""Being asked to end early: by the controller, or by a scheduler's signal."""

import math
import os
import signal
import time

from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages


class Orders:
    """Requests to end early. They arrive at any time, and take effect at the next sync."""

    def __init__(self) -> None:
        self.leave = self.stop = False
        self._hurry_at = math.inf
        link, pid = current_link(), os.getpid()
        link.on(messages.Drain, self._drain)

        def warned(signum: int, frame: object) -> None:
            if os.getpid() != pid:  # A fork of the user's, such as a pool's worker being terminated.
                signal.signal(signum, signal.SIG_DFL)
                signal.raise_signal(signum)
            link.send(messages.Warned())

        for signum in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(signum, warned)

    def _drain(self, order: messages.Drain) -> None:
        self.stop |= order.whole_job
        self.leave |= not order.whole_job
        self._hurry_at = min(self._hurry_at, time.monotonic() + order.seconds / 2)

    @property
    def is_urgent(self) -> bool:
        """Half the grace has gone by: cut the round short, and keep the rest for the save."""
        return time.monotonic() >= self._hurry_at
