"""The vendors' own waits have no deadline and cannot be interrupted, so we poll."""

import time
from collections.abc import Callable

_LONGEST_PAUSE = 0.002


def until(condition: Callable[[], object], timeout: float) -> bool:
    """Wait for `condition`, and return False if `timeout` passed first.

    The pauses grow with the wait, so they add about a tenth to it at most.
    """
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        # Written so that a timeout of NaN ends the wait too.
        if not waited < timeout:
            return False
        time.sleep(min(waited / 10, _LONGEST_PAUSE))
    return True
