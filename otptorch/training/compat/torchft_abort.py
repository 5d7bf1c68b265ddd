"""torchft 0.2.0 on torch 2.13: nothing frees a rank that waits for a dead peer, short of the timeout.

Gloo's `abort` does nothing, so its sockets are found and shut down. Even then it never fails a message that
was half sent or half received, so waits are polled. Forming a group cannot be interrupted either, so that
is done on a thread that can be left behind, as is a joiner's first call to its donor.
"""

import os
import socket
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torchft.manager
from torchft._torchft import ManagerClient
from torchft.process_group import (
    ProcessGroup,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    create_store_client,
)

from otptorch.net.sockets import cut
from otptorch.training.rank.devices import on_this_gpu
from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.rank.vitals import vitals

_POLL = timedelta(milliseconds=50)


def _open_sockets() -> dict[int, int]:
    """Descriptors by inode."""
    found = {}
    for entry in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(int(entry.name))).st_mode):
                found[status.st_ino] = int(entry.name)
    return found


def _gloo_connections(before: set[int], store: Any, rank: int, size: int) -> list[socket.socket]:
    """Copies of the new connections that have, at either end, a listener of this group."""
    new = []
    for inode, fd in _open_sockets().items():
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


class _AbortableWork(dist.Work):
    def __init__(self, work: Any, group: Any, quorum: Quorum) -> None:
        super().__init__()
        self._work, self._quorum = work, quorum
        self._group, self._timeout = group, group._timeout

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
        """Dropping the group would wait for its stuck thread, so a sleeper keeps it until Gloo times out."""
        seconds = 2 * self._timeout.total_seconds()
        keep = threading.Thread(target=lambda _: time.sleep(seconds), args=[self._group._pg], daemon=True)
        keep.start()


class _Client:
    """A ManagerClient that connects at its first use. A donor's host may have gone silent by then."""

    def __init__(self, current_quorum: Callable[[], Quorum], *args: Any, **options: Any) -> None:
        self._current_quorum = current_quorum
        self._connect = cache(partial(ManagerClient, *args, **options))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connect(), name)

    def _checkpoint_metadata(self, *args: Any, **options: Any) -> Any:
        return unless_dissolved(
            lambda: self._connect()._checkpoint_metadata(*args, **options), self._current_quorum()
        )


def make_abortable(group: Any, current_quorum: Callable[[], Quorum]) -> None:
    """Tie each configuration of `group` to its quorum, so that dissolving the one aborts the other."""
    torchft.manager.ManagerClient = partial(_Client, current_quorum)
    while isinstance(getattr(group, "_pg", None), ProcessGroup):  # Such as the one that swallows errors.
        group = group._pg
    if not isinstance(group, ProcessGroupGloo | ProcessGroupNCCL):
        return
    is_gloo = isinstance(group, ProcessGroupGloo)
    connections: list[socket.socket] = []

    def form(address: str, rank: int, size: int) -> Any:
        store = create_store_client(address, group._timeout)
        before = set(_open_sockets())
        formed = group._create_pg(store, rank, size)
        return formed, _gloo_connections(before, store, rank, size) if is_gloo else []

    def wrap_work(work: Any, options: object) -> Any:
        # A send or a receive has no options, and a wait for it that times out breaks the connection.
        return work if options is None else _AbortableWork(work, group, current_quorum())

    def configure(address: str, replica_id: str, rank: int, size: int, *identity: Any) -> None:
        quorum = current_quorum()
        group._replica_id, group._rank = replica_id, rank
        group._quorum_id, group._group_rank, group._group_world_size, group._global_ranks = identity
        while connections:
            with connections.pop() as sock:
                cut(sock)
        retired = [group._pg]
        group.abort(errored=False)
        # Dropping a group waits for its threads, and one may be stuck in work that nobody waited for.
        threading.Thread(target=on_this_gpu(retired.clear), name="otptorch-retire", daemon=True).start()
        group._pg, connections[:] = unless_dissolved(partial(form, address, rank, size), quorum)
        for sock in connections:
            quorum.on_dissolve(partial(cut, sock))
        if not is_gloo:
            quorum.on_dissolve(partial(_abort_nccl, group, group._pg, on_this_gpu(group._pg.abort)))

    group.configure = configure
    if is_gloo:
        group._wrap_work = wrap_work


def _abort_nccl(group: Any, formed: Any, abort: Callable[[], None]) -> None:
    if group._pg is formed:
        group._errored = Dissolved()
        threading.Thread(target=abort, name="otptorch-abort", daemon=True).start()


def unless_dissolved(work: Callable[[], Any], quorum: Quorum) -> Any:
    future: Future[Any] = Future()

    def run() -> None:
        with suppress(InvalidStateError):
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    def abandon() -> None:
        with suppress(InvalidStateError):
            future.set_exception(Dissolved())

    quorum.on_dissolve(abandon)
    if not future.done():
        threading.Thread(target=on_this_gpu(run), name="otptorch-configure", daemon=True).start()
    return future.result()
