"""Where a standby's rank waits, between its set-up and its first step."""

import threading
from functools import cache

from otptorch.native import linux
from otptorch.runtime.link import current_link
from otptorch.training import messages


@cache
def park() -> None:
    """Returns when this process has become its replica's running attempt. The tree ends it otherwise."""
    link, promoted = current_link(), threading.Event()
    link.on(messages.Promoted, lambda _: promoted.set())
    link.send(messages.Parked())
    promoted.wait()
    linux.set_name(b"trainers")
