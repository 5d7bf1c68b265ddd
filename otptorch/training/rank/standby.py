"""Where a standby's rank waits, between its set-up and its first step."""

from functools import cache
from queue import SimpleQueue

from otptorch.native import linux
from otptorch.runtime.link import current_link
from otptorch.training.protocol import messages


@cache
def park() -> messages.Promoted:
    """Wait until this process has become its replica's running attempt. Later calls return at once.

    The wait has no bound of its own: the tree ends a standby that it does not promote.
    """
    link = current_link()
    promoted = SimpleQueue[messages.Promoted]()
    link.on(messages.Promoted, promoted.put)
    link.send(messages.Parked())
    promotion = promoted.get()
    linux.set_name(b"trainers")
    return promotion
