"""torchft 0.2.0 on torch 2.13: nothing frees a rank that waits for a dead peer, short of the timeout.

Gloo's `abort` does nothing, so its sockets are found and shut down. Forming a group cannot be
interrupted either, so that is done on a thread that can be left behind.
"""

import os
import socket
import stat
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchft.process_group import ProcessGroupGloo, ProcessGroupNCCL, create_store_client

from otptorch.training.rank.epoch import Dissolved, Epoch, cut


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


def make_abortable(group: Any, current_epoch: Callable[[], Epoch]) -> None:
    """Tie each configuration of `group` to its epoch, so that dissolving the one aborts the other."""
    if not isinstance(group, ProcessGroupGloo | ProcessGroupNCCL):
        return  # The "baby" groups live in a subprocess, which their own abort kills.
    connections: list[socket.socket] = []

    def form(address: str, rank: int, size: int, device: int | None, epoch: Epoch) -> Any:
        if device is not None:
            torch.accelerator.set_device_index(device)
        store = create_store_client(address, group._timeout)
        before = set(_open_sockets())
        formed = group._create_pg(store, rank, size)
        return formed, _gloo_connections(before, store, rank, size) if isinstance(
            group, ProcessGroupGloo
        ) else []

    def configure(address: str, replica_id: str, rank: int, size: int, *identity: Any) -> None:
        epoch = current_epoch()
        group._replica_id, group._rank = replica_id, rank
        group._quorum_id, group._group_rank, group._group_world_size, group._global_ranks = identity
        while connections:  # Dropping a group waits for its threads, so they must not be blocked.
            with connections.pop() as sock:
                cut(sock)
        group.abort(errored=False)
        device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else None
        group._pg, connections[:] = unless_dissolved(partial(form, address, rank, size, device, epoch), epoch)
        for sock in connections:
            epoch.on_dissolve(partial(cut, sock))
        if isinstance(group, ProcessGroupNCCL):
            epoch.on_dissolve(partial(_abort_nccl, group, group._pg))

    group.configure = configure


def _abort_nccl(group: Any, formed: Any) -> None:
    if group._pg is formed:
        group._errored = Dissolved()
        threading.Thread(target=formed.abort, name="otptorch-abort", daemon=True).start()


def unless_dissolved(work: Callable[[], Any], epoch: Epoch) -> Any:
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

    epoch.on_dissolve(abandon)
    if not future.done():
        threading.Thread(target=run, name="otptorch-configure", daemon=True).start()
    return future.result()
