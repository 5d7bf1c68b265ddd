"""Where a standby's rank waits, between its set-up and its first step."""

from functools import cache
from queue import SimpleQueue

from otptorch.native import linux
from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages


@cache
def park() -> messages.Promoted:
    """Returns when this process has become its replica's running attempt. The tree ends it otherwise."""
    link = current_link()
    promoted = SimpleQueue[messages.Promoted]()
    link.on(messages.Promoted, promoted.put)
    link.send(messages.Parked())
    promotion = promoted.get()
    linux.set_name(b"trainers")
    return promotion
