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


def sweep(keep: Container[int], *, spare_named: str | None = None) -> list[int]:
    """Kill and reap our children, except those in `keep` and live ones with the name `spare_named`.

    Returns their pids. Call it again until it finds none, since each may leave us more.
    """
    children = [child for child in psutil.Process().children() if child.pid not in keep]
    strays = [child.pid for child in children if not _is_alive_with_name(child, spare_named)]
    for pid in strays:
        with suppress(PermissionError):  # It has changed its user. We return it, so the caller waits.
            os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, os.WNOHANG)
    return strays


def _is_alive_with_name(child: psutil.Process, name: str | None) -> bool:
    return name is not None and child.name() == name and child.status() != psutil.STATUS_ZOMBIE
