"""Ending the orphans that a subreaper has adopted.

Every supervised process is a subreaper too, so its descendants stay beneath it for as long as it lives,
whatever sessions they make. An unknown child of ours can therefore only come from one that has died.
"""

import os
import signal
from collections.abc import Container
from contextlib import suppress

import psutil

# How long a process may take to die of SIGKILL. Freeing a large GPU takes some seconds.
KILL_SECONDS = float(os.environ.get("OTPTORCH_KILL_SECONDS", 30))


def sweep(keep: Container[int]) -> list[int]:
    """Kill and reap our children outside `keep`. Call it again until it finds none: each may leave more."""
    strays = [child.pid for child in psutil.Process().children() if child.pid not in keep]
    for pid in strays:
        with suppress(PermissionError):  # It changed its user; the wait below reports it.
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, os.WNOHANG)
    return strays
