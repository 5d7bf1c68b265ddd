"""The vendors' own waits have no deadline and cannot be interrupted, so we poll."""

import time
from collections.abc import Callable

_LONGEST_PAUSE = 0.002


def until(condition: Callable[[], object], timeout: float) -> bool:
    """False if `timeout` passed first. Pauses grow with the wait, so they add about a tenth to it at most."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if not waited < timeout:
            return False
        time.sleep(min(waited / 10, _LONGEST_PAUSE))
    return True
