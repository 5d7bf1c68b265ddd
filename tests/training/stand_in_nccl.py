"""A stand-in for `torchft.ProcessGroupNCCL`, on CPU tensors, between threads or real rank processes.

It tests our logic, and shows nothing about NCCL or a GPU. It copies these ways of NCCL under torch:

- `allreduce` and `wait` return at once. A thread, the "device", does the work in order, and `errored()` waits
  for it. With CPU tensors nothing else does, so **touch a tensor only after `errored()`**, or after the
  work's `get_future()`, as TorchFT's Manager does.
- A collective whose peer is gone waits until it is aborted. An error is only noted, and frees nothing.
- An aborted collective ends without an error, and leaves its tensor as it was.
- The first collective waits for the communicator to form, and an abort waits for that collective.

To run a job on it, call `install()` in each rank before its group is made, as at the top of the training
function. The rank's group is then `StandInNCCL.latest`, on which to make trouble:

    stand_in_nccl.install()
    ...
    if replica.index == 0 and step == 5:
        stand_in_nccl.StandInNCCL.latest.leave_stale_data(least_elements=100)

It has only `allreduce`. Tensors go through the quorum's store, so keep each below 8 MB.
"""

import queue
import threading
import time
from datetime import timedelta
from functools import partial, reduce

import torch
import torch.distributed as dist
import torchft
from torch._C._distributed_c10d import ErrorType
from torchft.process_group import ProcessGroupNCCL, ProcessGroupWrapper

from otptorch.training.rank import device_progress
from otptorch.training.rank.vitals import vitals

_POLL_SECONDS = 0.002
_ABORTED = b"aborted"
_OPERATIONS = [
    (dist.ReduceOp.SUM, torch.add),
    (dist.ReduceOp.MAX, torch.maximum),
    (dist.ReduceOp.MIN, torch.minimum),
]


def install():
    """Make this process use the stand-in between replicas, in the place of both NCCL and Gloo."""
    torchft.ProcessGroupNCCL = torchft.ProcessGroupGloo = StandInNCCL
    device_progress._record_event = lambda: StandInNCCL.latest.device.record_event()


class StandInEvent(threading.Event):
    def synchronize(self):
        self.wait()


class StandInDevice:
    """One stream, whose kernels are functions."""

    def __init__(self):
        self._kernels = queue.SimpleQueue()
        threading.Thread(target=self._run, name="stand-in-device", daemon=True).start()

    def _run(self):
        while True:
            self._kernels.get()()

    def launch(self, kernel):
        self._kernels.put(kernel)

    def record_event(self):
        event = StandInEvent()
        self.launch(event.set)
        return event

    def hang(self):
        """Launch a kernel that runs until the event that this returns is set."""
        release = threading.Event()
        self.launch(release.wait)
        return release


class StandInWork(dist.Work):
    def __init__(self, future, end=None):
        super().__init__()
        self._end = end
        self._future = future

    def wait(self, timeout=None):
        return True

    def get_future(self):
        # On a GPU, what is chained to the future goes into the stream, and the host waits at the commit.
        # Here it runs on the host, which must therefore wait now.
        if self._end is not None:
            with vitals.waiting():
                self._end.synchronize()
        return self._future


class StandInBackend:
    """In the place of both torch's process group and its NCCL backend."""

    def __init__(self, owner, store, rank, size):
        self.aborts = 0
        self.is_aborted = threading.Event()
        self.is_forming = threading.Event()
        self._owner = owner
        self._store = store
        self._rank = rank
        self._size = size
        self._issued = 0
        self._has_error = False
        self._lock = threading.Lock()
        store.set(f"joined/{rank}", "")

    def _get_backend(self, device):
        return self

    def size(self):
        return self._size

    def set_timeout(self, timeout):
        self._timeout = timeout

    def get_error(self):
        if self._has_error and self._owner.watchdog_sees_errors:
            return ErrorType.COMM_ERROR
        return ErrorType.SUCCESS

    def _comm_ptr(self):
        if self._has_error and not self._owner.watchdog_sees_errors:
            raise dist.DistBackendError("NCCL error: remote process exited or there was a network error")
        return id(self)

    def abort(self):
        with self._lock:
            self.aborts += 1
            self.is_aborted.set()

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        (operation,) = [function for kind, function in _OPERATIONS if options.reduceOp == kind]
        with self._lock:
            if self.is_aborted.is_set():
                raise dist.DistBackendError("NCCL communicator was aborted")
            if self._issued == 0:
                self._form()
        self._issued += 1
        stale_from = self._owner._stale_from
        if self._issued > 1 and stale_from is not None and tensor.numel() >= stale_from:
            self._owner._stale_from = None
            self._owner.device.launch(partial(self._store.set, f"{self._issued}/{self._rank}", _ABORTED))
        else:
            self._owner.device.launch(partial(self._kernel, self._issued, tensor.detach(), operation))
        future = torch.futures.Future()
        future.set_result(tensors)
        return StandInWork(future)

    def _form(self):
        self.is_forming.set()
        deadline = time.monotonic() + self._timeout.total_seconds()
        while not self._store.check([f"joined/{rank}" for rank in range(self._size)]):
            if time.monotonic() > deadline:
                raise dist.DistBackendError("NCCL timeout")
            time.sleep(_POLL_SECONDS)

    def _kernel(self, number, tensor, operation):
        try:
            if not (self._has_error or self.is_aborted.is_set()):
                self._reduce(number, tensor, operation)
        except (ConnectionError, dist.DistError):
            self._has_error = True
        if self._has_error:
            self.is_aborted.wait()

    def _reduce(self, number, tensor, operation):
        if self._owner._breaks_next:
            self._owner._breaks_next = False
            raise ConnectionError
        keys = [f"{number}/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._rank], tensor.flatten().view(torch.uint8).numpy().tobytes())
        while not self._store.check(keys):
            if self.is_aborted.wait(_POLL_SECONDS):
                return
        parts = self._store.multi_get(keys)
        if _ABORTED in parts:
            raise ConnectionError
        addends = [torch.frombuffer(bytearray(part), dtype=tensor.dtype) for part in parts]
        tensor.copy_(reduce(operation, addends).view(tensor.shape))
        self._store.delete_key(f"{number - 1}/{self._rank}")  # Everyone has come past that one.


class StandInNCCL(ProcessGroupNCCL):
    latest = None

    def __init__(self, timeout=timedelta(seconds=60)):
        ProcessGroupWrapper.__init__(self, timeout)
        self._use_abort = False
        self._errored = None
        self._stale_from = None
        self._breaks_next = False
        # If not, an error shows only to a call that asks NCCL afresh, as can happen before torch 2.16.
        self.watchdog_sees_errors = True
        self.device = StandInDevice()
        self.backends = []
        StandInNCCL.latest = self

    def leave_stale_data(self, least_elements=1):
        """Our next allreduce of at least that size ends well, but unreduced. Its peers fail, and abort."""
        self._stale_from = least_elements

    def break_network(self):
        """Our next collective meets an error, though nobody has died. Its peers see nothing, and wait."""
        self.device.launch(partial(setattr, self, "_breaks_next", True))

    def _create_pg(self, store, rank, world_size):
        self._errored = None
        self.backends.append(StandInBackend(self, store, rank, world_size))
        return self.backends[-1]

    def _wrap_work(self, work, opts):
        return StandInWork(work.get_future(), self.device.record_event())

    def errored(self):
        self.device.record_event().synchronize()
        return self._errored
