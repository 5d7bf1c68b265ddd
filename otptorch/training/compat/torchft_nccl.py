"""torchft 0.2.0 on torch 2.11 to 2.16: making its NCCL group fail promptly, and fail only itself.

As TorchFT has it:

- torch's watchdog ends the process after a peer's error. Told not to, it only notes the error, which TorchFT
  never asks for, and the kernel waits on.
- A communicator that is still forming cannot be aborted. Its first collective waits for it while holding a
  lock that the abort needs. (torch 2.16 has a new backend, which waits as it is made.)
- The timer round each call stays armed if the call raises, and then aborts whichever group is current.
"""

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ErrorType
from torchft import futures, process_group

from otptorch.training.rank.devices import current_gpu, on_this_gpu
from otptorch.training.rank.vitals import vitals

# How often a communicator is asked for errors, and the longest that we wait for its abort to end.
_POLL_SECONDS = 0.05
_ABORT_SECONDS = 30.0
_WITHOUT_WATCHDOG = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    # After an error the watchdog would sleep for a minute, holding a lock that every collective takes,
    # so that a trace can be written. A failure between replicas is routine, and needs no trace.
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


class _WatchedWork(dist.Work):
    """A collective that tells the rank's `DeviceWatch` where in the device's work it ends."""

    def __init__(self, work: Any) -> None:
        super().__init__()
        self._work = work
        # NCCL's future runs a callback at once, in a stream that waits for the collective's outputs.
        work.get_future().add_done_callback(lambda _: vitals.device.after_collective())

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        has_succeeded = bool(self._work.wait(timeout))
        vitals.device.after_collective()  # The future of a send, for one, has no outputs to wait for.
        return has_succeeded

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())

    def get_future(self) -> Any:
        return self._work.get_future()


class Communicator:
    """One configuration of an NCCL group. TorchFT uses it in the place of torch's process group.

    It is forming, then working, and has failed for good once `error` is set, which can happen at any time.

    - `error` is set before the abort begins. An aborted kernel ends as a finished one does, so whoever has
      waited for the device can tell the two apart only by `error`.
    - Only its own thread aborts it, and only once. An abort can block, and two at once can crash.
    """

    def __init__(self) -> None:
        self.error: Exception | None = None
        self._group: Any = None
        self._backend: Any = None
        self._is_formed = False
        self._has_failed = threading.Event()
        self._failing = threading.Lock()
        self._calling = threading.Lock()
        self._thread: threading.Thread | None = None

    def form(self, group: Any, timeout: timedelta) -> None:
        """Take over torch's new `group`, and wait for all its members. This cannot be interrupted."""
        self._group = group
        self._backend = group._get_backend(torch.device("cuda"))
        self._backend.set_timeout(2 * timeout)  # So that TorchFT's timer comes first.
        with self._calling:
            self._thread = threading.Thread(
                target=on_this_gpu(self._watch), name="otptorch-nccl", daemon=True
            )
            self._thread.start()
            self._raise_if_failed()
            # torch has no other way to wait. Once this returns, no collective waits for the forming.
            group.allreduce([torch.zeros(1, device=current_gpu())], dist.AllreduceOptions())
        self._is_formed = True

    def fail(self, error: Exception) -> None:
        """Abort it, and keep the first reason. Any thread may call this, and it never blocks."""
        with self._failing:
            if self.error is None:
                self.error = error
        self._has_failed.set()

    def abort(self) -> None:
        """TorchFT calls this when a collective times out, and when it replaces the group."""
        self.fail(ConnectionError("the NCCL communicator between replicas was aborted"))

    def wait_until_aborted(self) -> None:
        """Let a failed communicator free its memory. One that never formed may take until its timeout."""
        if self._thread is not None and self._is_formed:
            self._thread.join(_ABORT_SECONDS)

    def poll(self) -> None:
        """Fail if NCCL has met an error, such as a broken connection."""
        if self.error is not None or not self._is_formed:
            return
        # During a call NCCL may be connecting, and asking would wait for that. The call reports its errors.
        if not self._calling.acquire(blocking=False):
            return
        try:
            # The older backend's watchdog stops asking NCCL once the answer has been "in progress".
            # Fetching the communicator's address asks afresh, and raises if there is an error.
            self._backend._comm_ptr()
            state = self._backend.get_error()
            if state != ErrorType.SUCCESS:
                self.fail(ConnectionError(f"the NCCL communicator between replicas failed: {state.name}"))
        except RuntimeError as error:
            self.fail(error)
        finally:
            self._calling.release()

    def size(self) -> int:
        return int(self._group.size())

    def __getattr__(self, collective: str) -> Callable[..., Any]:
        if not hasattr(dist.ProcessGroup, collective):
            raise AttributeError(collective)
        return partial(self._issue, collective)

    def _issue(self, collective: str, *args: Any) -> Any:
        """Call one of the group's collectives, between two marks for the rank's `DeviceWatch`."""
        with self._calling:
            self._raise_if_failed()
            is_watched = vitals.device.before_collective()
            try:
                work = getattr(self._group, collective)(*args)
            except RuntimeError as error:
                self.fail(error)
                raise
        if not is_watched:
            return work
        if work is None:  # It went into the current stream.
            vitals.device.after_collective()
            return None
        return _WatchedWork(work)

    def _raise_if_failed(self) -> None:
        if self.error is not None:
            raise self.error

    def _watch(self) -> None:
        """The communicator's own thread: poll until it has failed, and then abort it."""
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        atexit.register(self._close)
        while not self._has_failed.wait(_POLL_SECONDS):
            self.poll()
        with suppress(RuntimeError):  # It has failed already, and there is no more that we could do.
            self._group.abort()
        atexit.unregister(self._close)

    def _close(self) -> None:
        self.abort()
        self.wait_until_aborted()


@contextmanager
def without_watchdog() -> Iterator[None]:
    """Make NCCL groups in here, and their errors will not end the process.

    A group reads these variables once, as it is made, so a replica's own groups keep their watchdog. Do not
    use this on a thread that may be left behind, which would leave the variables set.
    """
    usual = {name: os.environ[name] for name in _WITHOUT_WATCHDOG if name in os.environ}
    os.environ.update(_WITHOUT_WATCHDOG)
    try:
        yield
    finally:
        for name in _WITHOUT_WATCHDOG:
            os.environ.pop(name, None)
        os.environ.update(usual)


@contextmanager
def _timer(callback: Callable[[], None], timeout: timedelta) -> Iterator[None]:
    """TorchFT's `context_timeout`, but it is disarmed even if the block raises."""
    armed = ExitStack()
    armed.enter_context(futures.context_timeout(callback, timeout))
    try:
        yield
    finally:
        armed.close()  # As if nothing had been raised.


@cache
def apply() -> None:
    """Mend the timer. The rest takes effect in a group that is given to `torchft_abort.make_abortable`."""
    process_group.context_timeout = _timer
