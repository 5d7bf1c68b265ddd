"""torchft 0.2.0 on torch 2.11 to 2.16: nothing frees a rank that waits on Gloo for a dead peer.

Gloo's `abort` does nothing, so its sockets are found here, for `torchft_abort` to shut down. Even then it
never fails a message that was half sent or half received, so waits are polled.
"""

import os
import socket
import stat
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.rank.vitals import vitals

_POLL = timedelta(milliseconds=50)


def open_sockets() -> dict[int, int]:
    """This process's sockets: the descriptor of each, by its inode."""
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            status = os.fstat(int(entry.name))
            if stat.S_ISSOCK(status.st_mode):
                found[status.st_ino] = int(entry.name)
    return found


def connections_of(before: set[int], store: Any, rank: int, size: int) -> list[socket.socket]:
    """Copies of the connections of a group that has just formed. All its members call this.

    `before` has the inodes of the sockets that were open earlier. Other threads may have opened some since,
    so a connection counts only if it has one of the members' new listeners at either end.
    """
    new = []
    for inode, fd in open_sockets().items():
        with suppress(OSError):
            if inode not in before:
                new.append(socket.socket(fileno=os.dup(fd)))
    listening = [sock for sock in new if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)]
    store.set(f"listens/{rank}", "".join(f"{sock.getsockname()[:2]};" for sock in listening) + ";")
    listeners = b"".join(store.multi_get([f"listens/{peer}" for peer in range(size)])).decode().split(";")
    ours = []
    for sock in new:
        with suppress(OSError):
            if any(str(end[:2]) in listeners for end in (sock.getpeername(), sock.getsockname())):
                ours.append(socket.socket(fileno=sock.detach()))  # Its dup() would make Gloo's end blocking.
        sock.close()
    return ours


class AbortableWork(dist.Work):
    """A collective whose `wait` raises `Dissolved` soon after its quorum is dissolved."""

    def __init__(self, work: Any, group: Any, quorum: Quorum) -> None:
        super().__init__()
        self._work = work
        self._quorum = quorum
        self._group = group
        self._timeout = group._timeout

    def get_future(self) -> Any:
        return self._work.get_future()

    @vitals.waiting()  # A script may use the group without its Manager.
    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        deadline = time.monotonic() + (timeout or self._timeout * 2).total_seconds()
        was_dissolved = False
        while not self._work.is_completed():
            # A whole poll after the cut, so that Gloo has finished with whatever had already arrived.
            if was_dissolved or time.monotonic() > deadline:
                self._abandon()
                raise Dissolved
            was_dissolved = self._quorum.is_dissolved
            with suppress(RuntimeError):
                self._work.wait(_POLL)
        return bool(self._work.wait())

    def _abandon(self) -> None:
        """Dropping the group would wait for its stuck thread. So a sleeping thread holds it until Gloo times
        out.
        """
        seconds = 2 * self._timeout.total_seconds()
        keep = threading.Thread(target=lambda _: time.sleep(seconds), args=[self._group._pg], daemon=True)
        keep.start()
