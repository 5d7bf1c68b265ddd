"""A TorchFT process group on our own communicator. It has no watchdog that could end the process.

The group has one *configuration* at a time, which is a communicator among one quorum's replicas. A
configuration works until its first error or the end of its quorum, and is then closed for good.

Invariants:

1. Closing aborts the communicator once, on a thread of its own, so no caller blocks on that.
2. A collective counts as done only if the communicator shows no error after the device has finished it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torchft

from otptorch.native import gpu
from otptorch.native.gpu import bootstrap, polling
from otptorch.native.gpu.errors import GpuError, PeerLost
from otptorch.training.compat.torchft_abort import unless_dissolved
from otptorch.training.rank.quorum import Dissolved, Quorum
from otptorch.training.rank.vitals import vitals
from otptorch.training.settings import RankSettings

if TYPE_CHECKING:
    from otptorch.native.gpu.cuda_collectives import Communicator
    from otptorch.native.gpu.cuda_driver import Context, Event

_Upstream: Any = torchft.process_group.ProcessGroup
_OPS: dict[Any, str] = {
    dist.ReduceOp.SUM: "sum",
    dist.ReduceOp.PRODUCT: "product",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.AVG: "avg",
}
Tensors = Sequence[torch.Tensor]


def group_for(device: torch.device, settings: RankSettings, quorum: Callable[[], Quorum]) -> Any:
    """The process group between replicas, for a model on `device`."""
    if settings.collectives != "native":
        return torchft.ProcessGroupNCCL() if device.type == "cuda" else torchft.ProcessGroupGloo()
    if device.type != "cuda":
        raise ValueError(
            f"collectives='native' runs on NCCL or RCCL, and the model is on {device}. "
            "Move it to replica.device on a host with a GPU, or leave collectives out."
        )
    return NativeGroup(device, settings.timeouts.for_collective, quorum)


def _op(options: Any) -> Any:
    """Our communicator's name for the reduction that `options` is, or holds."""
    wanted = getattr(options, "reduceOp", options)
    for op, name in _OPS.items():
        if wanted == op:
            return name
    raise ValueError(f"The native group cannot reduce by {wanted}. Use one of {', '.join(_OPS.values())}.")


class _Configuration:
    """One configuration's communicator, and the first thing that went wrong with it."""

    def __init__(self, communicator: "Communicator", context: "Context") -> None:
        self.communicator = communicator
        self._context = context
        self.error: Exception | None = None
        # The collectives that are not yet known to have ended. `NativeGroup.errored` waits for these.
        self.unsettled: list[_Work] = []
        self._aborter = threading.Thread(target=self._abort, name="otptorch-abort", daemon=True)
        self._once = threading.Lock()
        self.is_closed = False

    def _abort(self) -> None:
        with suppress(GpuError):
            # A new thread's device is the first, and NCCL would leave a context of this rank's there.
            self._context.make_current()
        with suppress(GpuError):
            self.communicator.abort()

    def close(self) -> None:
        """Begin the abort, which can take seconds. The link's thread calls this, so it never blocks."""
        with self._once:
            if not self.is_closed:
                self.is_closed = True
                self._aborter.start()

    def join(self) -> None:
        """Close it, and wait for the abort to end."""
        self.close()
        self._aborter.join(self.communicator.timeout)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Use the communicator in here. A failure closes it, or a stuck kernel would block a stream."""
        try:
            if self.is_closed:
                raise Dissolved
            yield
        except (GpuError, Dissolved) as error:
            if self.error is None:
                self.error = PeerLost(str(error)) if isinstance(error, TimeoutError) else error
            self.close()
            raise self.error from None


class _Work(dist.Work):
    """One collective that has been issued. `event` follows it in its stream."""

    def __init__(self, connection: _Configuration, event: "Event", result: Tensors) -> None:
        super().__init__()
        self._connection = connection
        self._event = event
        self._result = result
        self._has_succeeded = False

    def _poll(self) -> bool:
        """Whether it has ended well. Raises GpuError or Dissolved if it never will."""
        if not self._has_succeeded:
            with self._connection.watched():
                is_done = self._event.is_done()
                # An abort completes the event too, so we look for an error only after we have seen that.
                self._connection.communicator.poll()
                self._has_succeeded = is_done
        return self._has_succeeded

    def is_completed(self) -> bool:
        try:
            return self._poll()
        except (GpuError, Dissolved):
            return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Blocks the host, so that what follows never reads the leavings of an aborted collective."""
        seconds = timeout.total_seconds() if timeout else self._connection.communicator.timeout
        if not polling.until(self._poll, seconds):
            with self._connection.watched():
                raise PeerLost(f"A collective between replicas did not finish in {seconds:g} s.")
        return True

    def block_current_stream(self) -> None:
        with suppress(GpuError, Dissolved):  # Its future carries the error.
            self.wait()

    def get_future(self) -> "torch.futures.Future[Any]":
        future: torch.futures.Future[Any] = torch.futures.Future()
        try:
            self.wait()
        except (GpuError, Dissolved) as error:
            future.set_exception(error)
        else:
            future.set_result(self._result)
        return future


class NativeGroup(_Upstream):  # type: ignore[misc]
    """The group for `collectives="native"`. Its methods are those that TorchFT calls on a process group.

    Each configuration belongs to the quorum that is current when it is made, and is aborted when that
    dissolves. Collectives go into the caller's current stream, so torch's allocator need not be told of them.
    """

    def __init__(self, device: torch.device, timeout: float, quorum: Callable[[], Quorum]) -> None:
        super().__init__(0, 1)
        self._device = device
        self._timeout = timeout
        self._quorum = quorum
        self._library = gpu.collectives()
        self._context = gpu.driver().device(device.index or 0).open()
        self._connection: _Configuration | None = None

    def configure(self, store_addr: str, replica_id: str, rank: int, world_size: int, *identity: Any) -> None:
        """Connect to the current quorum's members, which meet at `store_addr`. `rank` is our place among
        them.
        """
        quorum = self._quorum()
        self.shutdown()
        self._context.make_current()
        with ExitStack() as stack:
            own_id = None
            if rank == 0:
                own_id = self._library.unique_id()
                stack.enter_context(bootstrap.listening(own_id))
            unique_id = unless_dissolved(partial(self._share_id, store_addr, own_id, quorum), quorum)
            communicator = self._library.connect(unique_id, rank, world_size, self._timeout)
            connection = _Configuration(communicator, self._context)
            self._connection = connection
            quorum.on_dissolve(connection.close)
            with connection.watched():
                communicator.wait()

    def _share_id(self, address: str, own_id: bytes | None, quorum: Quorum) -> bytes:
        """Pass the communicator's unique id through the store. The quorum's first replica gives it as
        `own_id`.
        """
        store = torchft.process_group.create_store_client(address, timedelta(seconds=self._timeout))
        if own_id is not None:
            store.set("unique_id", own_id)
        if not polling.until(lambda: quorum.is_dissolved or store.check(["unique_id"]), self._timeout):
            raise PeerLost(f"The quorum's first replica sent no unique id in {self._timeout:g} s.")
        if quorum.is_dissolved:
            raise Dissolved
        return bytes(store.get("unique_id"))

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream)

    def _run(self, outputs: Tensors, inputs: Tensors, issue: Callable[["Communicator", int], None]) -> _Work:
        """Have `issue` queue its calls in the current stream. The tensors are kept alive until the device is
        done.
        """
        connection = self._connection
        if connection is None:
            raise Dissolved
        for tensor in (*outputs, *inputs):
            if tensor.device != self._device:
                raise ValueError(
                    f"This group is for {self._device}. Move the tensor there from {tensor.device}."
                )
        stream = self._stream()
        with connection.watched():
            vitals.device.before_collective()
            with connection.communicator.group():
                issue(connection.communicator, stream)
            vitals.device.after_collective()
            work = _Work(connection, self._context.record(stream, (outputs, inputs)), outputs)
        connection.unsettled = [*(each for each in connection.unsettled if not each.is_completed()), work]
        return work

    def allreduce(self, tensors: Tensors, opts: Any) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for tensor in tensors:
                parts = tensor
                if tensor.is_complex() and _op(opts) == "sum":  # Only a sum treats the two parts separately.
                    parts = torch.view_as_real(tensor)
                communicator.all_reduce(parts, _op(opts), stream)

        return self._run(tensors, (), issue)

    allreduce_coalesced = allreduce

    def broadcast(self, tensors: Tensors, opts: Any) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for tensor in tensors:
                communicator.broadcast(tensor, opts.rootRank, stream)

        return self._run(tensors, (), issue)

    def allgather_into_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for whole, part in zip(outputs, inputs, strict=True):
                communicator.all_gather(whole, part, stream)

        return self._run(outputs, inputs, issue)

    def reduce_scatter_tensor_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for part, whole in zip(outputs, inputs, strict=True):
                communicator.reduce_scatter(part, whole, _op(opts), stream)

        return self._run(outputs, inputs, issue)

    def send(self, tensors: Tensors, dst_rank: int, tag: int) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for tensor in tensors:
                communicator.send(tensor, dst_rank, stream)

        return self._run((), tensors, issue)

    def recv(self, tensors: Tensors, src_rank: int, tag: int) -> _Work:
        def issue(communicator: "Communicator", stream: int) -> None:
            for tensor in tensors:
                communicator.receive(tensor, src_rank, stream)

        return self._run(tensors, (), issue)

    def barrier(self, opts: Any = None) -> _Work:
        return self.allreduce([torch.zeros(1, device=self._device)], dist.ReduceOp.SUM)

    def errored(self) -> Exception | None:
        """Wait for the collectives, and return the error of any that failed. An abort after the last spoils
        none.
        """
        connection = self._connection
        if connection is None:
            return None
        with suppress(GpuError, Dissolved):
            while connection.unsettled:
                connection.unsettled.pop().wait()
        return connection.error

    def abort(self) -> None:
        if self._connection:
            self._connection.close()

    def shutdown(self) -> None:
        if self._connection:
            self._connection.join()  # Its GPU memory must be free before the next one asks for its own.
            self._connection = None

    def set_timeout(self, timeout: timedelta) -> None:
        """This takes effect from the next configuration on."""
        self._timeout = timeout.total_seconds()

    def size(self) -> int:
        return self._connection.communicator.size if self._connection else 1

    def getBackendName(self) -> str:
        return "otptorch-native"
