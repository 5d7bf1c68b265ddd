"""torchft 0.2.0: its process groups know nothing of a quorum's end, and wait out their timeout.

Here each configuration of a group is tied to a quorum, and is aborted when that is dissolved. How to abort
is in `torchft_gloo` and `torchft_nccl`. Neither backend can be interrupted while it forms, so that is done
on a thread that can be left behind, as is a joiner's first call to its donor.
"""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torchft.manager
from torch.distributed import PrefixStore
from torchft._torchft import ManagerClient
from torchft.process_group import (
    ProcessGroup,
    ProcessGroupGloo,
    ProcessGroupNCCL,
    create_store_client,
)

from otptorch.net.sockets import cut
from otptorch.training.compat import torchft_gloo, torchft_nccl
from otptorch.training.compat.gloo_store import BatchingStore
from otptorch.training.rank.devices import on_this_gpu
from otptorch.training.rank.quorum import Dissolved, Quorum


class _LazyManagerClient:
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
    torchft.manager.ManagerClient = partial(_LazyManagerClient, current_quorum)
    group = _innermost(group)
    if isinstance(group, ProcessGroupGloo):
        _make_gloo_abortable(group, current_quorum)
    elif isinstance(group, ProcessGroupNCCL):
        _make_nccl_abortable(group, current_quorum)


def watch_use(group: Any, note_use: Callable[[], None]) -> bool:
    """Call `note_use` before each collective of `group`, and when its size is read. False if we cannot."""
    group = _innermost(group)
    if not isinstance(group, ProcessGroupGloo | ProcessGroupNCCL):
        return False

    def note_and_call(method: Callable[[], Any]) -> Any:
        note_use()
        return method()

    # TorchFT runs every collective, send and receive inside this context.
    group._run_context = partial(note_and_call, group._run_context)
    group.size = partial(note_and_call, group.size)
    return True


def _innermost(group: Any) -> Any:
    """The group that does the work, beneath any wrappers such as the one that swallows errors."""
    while isinstance(getattr(group, "_pg", None), ProcessGroup):
        group = group._pg
    return group


def _set_identity(group: Any, replica_id: str, rank: int, identity: tuple[Any, ...]) -> None:
    """Store what TorchFT's own `configure` would, for its logs and for `_create_pg`."""
    group._replica_id = replica_id
    group._rank = rank
    group._quorum_id, group._group_rank, group._group_world_size, group._global_ranks = identity


def _make_gloo_abortable(group: Any, current_quorum: Callable[[], Quorum]) -> None:
    """Replace the group's `configure`, so that a dissolved quorum cuts its sockets and ends its waits."""
    # Copies of the current configuration's sockets.
    connections: list[socket.socket] = []
    # The client with which the last group was formed, by its server's address. Most quorums meet where the
    # last one did, and then need no new connection. One that was left waiting is never put back here.
    idle_clients: dict[str, Any] = {}

    def form(address: str, idle_client: Any, rank: int, size: int) -> Any:
        if idle_client is None:
            store = create_store_client(address, group._timeout)
        else:
            store = PrefixStore(address.partition("/")[2], idle_client.underlying_store)
        before = set(torchft_gloo.open_sockets())
        batching = BatchingStore(store, size)
        formed = group._create_pg(batching, rank, size)
        return formed, batching, torchft_gloo.connections_of(before, store, rank, size)

    def wrap_work(work: Any, options: object) -> Any:
        # A send or a receive has no options, and a wait for it that times out breaks the connection.
        if options is None:
            return work
        return torchft_gloo.AbortableWork(work, group, current_quorum())

    def configure(address: str, replica_id: str, rank: int, size: int, *identity: Any) -> None:
        quorum = current_quorum()
        _set_identity(group, replica_id, rank, identity)
        while connections:
            with connections.pop() as sock:
                cut(sock)
        retired = [group._pg]
        group.abort(errored=False)
        # Dropping a group waits for its threads, and one may be stuck in work that nobody waited for.
        threading.Thread(target=on_this_gpu(retired.clear), name="otptorch-retire", daemon=True).start()
        server = address.partition("/")[0]
        idle_client = idle_clients.get(server)
        idle_clients.clear()
        formed = unless_dissolved(partial(form, address, idle_client, rank, size), quorum)
        group._pg, group._batching_store, connections[:] = formed
        idle_clients[server] = group._batching_store.store
        for sock in connections:
            quorum.on_dissolve(partial(cut, sock))

    group.configure = configure
    group._wrap_work = wrap_work


def _make_nccl_abortable(group: Any, current_quorum: Callable[[], Quorum]) -> None:
    """Replace the group's `configure` and `errored`. Each configuration is then a
    `torchft_nccl.Communicator`.
    """
    # TorchFT forgets its `_pg` when it aborts it, and we need it until the next one has been made.
    latest: torchft_nccl.Communicator | None = None
    # This is TorchFT's own `errored`, which first waits for the device.
    wait_for_device_and_ask = group.errored

    def form(new: torchft_nccl.Communicator, old: Any, address: str, rank: int, size: int) -> None:
        if old is not None:
            old.wait_until_aborted()
        store = create_store_client(address, group._timeout)
        new.form(group._create_pg(store, rank, size), group._timeout)

    def configure(address: str, replica_id: str, rank: int, size: int, *identity: Any) -> None:
        nonlocal latest
        quorum = current_quorum()
        _set_identity(group, replica_id, rank, identity)
        group.abort(errored=False)
        old = latest
        latest = torchft_nccl.Communicator()
        group._pg = latest
        quorum.on_dissolve(partial(latest.fail, Dissolved()))
        try:
            with torchft_nccl.without_watchdog():
                unless_dissolved(partial(form, latest, old, address, rank, size), quorum)
        except Exception as error:
            latest.fail(error)
            raise

    def errored() -> Exception | None:
        """What went wrong in this configuration. None means that all that was waited for has succeeded."""
        communicator = latest
        if communicator is None:
            return None
        if communicator.error is None:
            wait_for_device_and_ask()  # Its answer adds nothing, since its aborts go to the communicator.
            communicator.poll()
        return communicator.error

    group.configure = configure
    group.errored = errored
    group.shutdown = partial(group.abort, errored=False)


def unless_dissolved(work: Callable[[], Any], quorum: Quorum) -> Any:
    """Run `work` on another thread. If the quorum is dissolved first, leave it and raise `Dissolved`."""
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
