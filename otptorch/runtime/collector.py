"""Keeps Python's garbage collector from dominating the controller of a large job.

The collector runs whenever 700 more objects are alive than before, and every hundredth run looks at all
objects. A controller wakes tasks for each of its hosts, so in a large job 700 is passed all the time by
objects that are about to die anyway. With 1,000 hosts that took a quarter of the controller's time, in pauses
of 0.25 s. So the threshold grows with the number of hosts, and falls again as they go.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# About as many objects as one host's tasks and messages have in flight.
_OBJECTS_FOR_A_HOST = 32


@contextmanager
def room_for_a_host() -> Iterator[None]:
    """Raise the collector's threshold for as long as one host is connected."""
    # A threshold of 0 means that the user has switched collection off, and it must stay off.
    extra = _OBJECTS_FOR_A_HOST if gc.get_threshold()[0] else 0
    gc.set_threshold(gc.get_threshold()[0] + extra)
    try:
        yield
    finally:
        if gc.get_threshold()[0] > extra:
            gc.set_threshold(gc.get_threshold()[0] - extra)
