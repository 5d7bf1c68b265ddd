"""How far a rank's GPU has really come.

The host only enqueues work. It runs ahead of a GPU that hangs, and then stops at the same place as the hosts
of the GPUs that wait for that one. So the host cannot tell culprit from victim, and the device must.

The thread that sends pulses reads what is here without calling the GPU's driver, which can block. This
module imports no torch at its top, since a cold script must be the first to.
"""

import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from enum import Enum, auto
from typing import Any

# The most events that wait for the device. Its own queue of kernels fills up, and stops the host, sooner.
_MAX_EVENTS = 4096
# torch's watchdog looks at the device ten times a second, so counts that stay for this long are exact.
_STILL_SECONDS = 1.0


class _Activity(Enum):
    """What the device has to finish before it reaches an event."""

    OWN_WORK = auto()
    COLLECTIVE = auto()


class DeviceWatch:
    """Whether the device is at its own work, or in a collective between replicas.

    An event goes into the stream before and after each such collective. A thread waits for the events in
    turn, and the one that it is waiting for shows what the device is doing. Without a GPU it does nothing.
    """

    def __init__(self) -> None:
        self.is_watched = False
        self._events: queue.Queue[tuple[Any, _Activity]] = queue.Queue(_MAX_EVENTS)
        # None while the device has reached every event.
        self._activity: _Activity | None = None
        self._starting = threading.Lock()

    def before_collective(self) -> bool:
        """Call this before issuing one. Returns whether there is a device to watch."""
        return self._mark(_Activity.OWN_WORK)

    def after_collective(self) -> None:
        """Call this in a stream that waits for the collective."""
        self._mark(_Activity.COLLECTIVE)

    def before_waiting(self) -> None:
        """The host is about to wait for other replicas, which is no excuse until the device has caught up."""
        # With a group that does not mark its collectives, they would be taken for our own work.
        if self.is_watched:
            self._mark(_Activity.OWN_WORK)

    def is_waiting(self, is_host_waiting: bool) -> bool:
        """Whether the rank is held up by other replicas. The host counts only if the device is idle."""
        activity = self._activity
        if activity is None:
            return is_host_waiting
        return activity is _Activity.COLLECTIVE

    def _mark(self, activity: _Activity) -> bool:
        """Queue an event, with what the device must finish to reach it. Returns False without a GPU."""
        event = _record_event()
        if event is None:
            return False
        with suppress(queue.Full):
            self._events.put_nowait((event, activity))
        with self._starting:
            if not self.is_watched:
                from otptorch.training.rank.devices import on_this_gpu

                self.is_watched = True
                threading.Thread(
                    target=on_this_gpu(self._follow), name="otptorch-device", daemon=True
                ).start()
        return True

    def _follow(self) -> None:
        """The thread that waits for each event in turn."""
        while True:
            event, self._activity = self._events.get()
            with suppress(RuntimeError):  # The main thread will meet the device's error too, and report it.
                event.synchronize()  # Unlike a query, this lets go of the GIL.
            self._activity = None


def _record_event() -> Any:
    """An event in the current stream, or None if there is no GPU or a CUDA graph is being captured."""
    import torch

    if not torch.cuda.is_initialized() or torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event(blocking=True)  # Whoever waits for it sleeps, and does not spin.
    event.record()
    return event


def record_starts() -> None:
    """Have torch note when the device starts each NCCL collective. Call this before any group is made."""
    os.environ.setdefault("TORCH_NCCL_ENABLE_TIMING", "1")


class StartedCollectives:
    """Corrects the host's counts of collectives within a replica, once the rank stands still.

    While a rank moves, torch's record lags by a different time on each, which would look like straggling.
    """

    def __init__(self) -> None:
        self._enqueued: dict[str, int] = {}
        self._started: dict[str, int] | None = None
        self._still_since = 0.0

    def correct(self, enqueued: dict[str, int]) -> dict[str, int]:
        """For each group, how many of the `enqueued` collectives have begun."""
        if enqueued != self._enqueued:
            self._enqueued = enqueued
            self._started = None
            return enqueued
        recorded = _recorded_starts()
        # torch's record also counts sends and receives, so it may be the greater.
        started = {name: min(count, recorded.get(name, count)) for name, count in enqueued.items()}
        if started != self._started:
            self._started = started
            self._still_since = time.monotonic()
        if time.monotonic() - self._still_since < _STILL_SECONDS:
            return enqueued
        return started


def _recorded_starts() -> dict[str, int]:
    """The number of the last collective that the device started, for each group in which torch knows it.

    It comes from counters in torch's flight recorder. Gloo and the NCCL backend of torch 2.16 keep none.
    """
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    dump = getattr(sys.modules.get("torch._C._distributed_c10d"), "_dump_nccl_trace_json", None)
    if dump is None or not hasattr(c10d, "_world"):
        return {}
    # Listing the collectives themselves would query the device.
    statuses = json.loads(dump(includeCollectives=False)).get("pg_status", {})
    starts = {}
    for group, name in list(c10d._world.pg_names.items()):
        with suppress(RuntimeError, AttributeError, KeyError):  # It has no such backend, or no record yet.
            status = statuses[str(group._get_backend(c10d.torch.device("cuda")).uid)]
            started = int(status["last_started_collective"])
            # It is -1 if starts are not recorded. A short collective may be seen only once it has ended.
            if started >= 0:
                starts[name] = max(started, int(status["last_completed_collective"]))
    return starts
