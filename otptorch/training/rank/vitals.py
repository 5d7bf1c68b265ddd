"""A rank's signs of progress, and the thread that reports them."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from otptorch.runtime.link import Link
from otptorch.training.protocol.messages import Pulse
from otptorch.training.protocol.progress import Version
from otptorch.training.rank.device_progress import DeviceWatch, StartedCollectives
from otptorch.training.settings import Timeouts

# While the main thread is in one of these it is compiling, saving or importing, which may take long.
_SLOW_CODE = (
    "torch/_dynamo/convert_frame.py",
    "torch/_inductor/compile_fx.py",
    "torch/_inductor/runtime/triton_heuristics.py",
    "torch/utils/cpp_extension.py",
    "torch/serialization.py",
    "torch/distributed/checkpoint/",
    "safetensors/",
    "<frozen importlib._bootstrap>",
)
_DEFAULT_GROUP_TIMEOUTS = (600, 1800)  # NCCL's and Gloo's.
_GOLDEN_RATIO = 1.618034


class Vitals:
    def __init__(self) -> None:
        self.progress = 0
        self.stepped = self.is_asking = False
        self.unsynced_steps = 0
        self.syncs_from: Version | None = None
        # For each collective between replicas that has been issued in this step: whether it has ended.
        self.issued: list[Callable[[], bool]] = []
        self.device = DeviceWatch()
        # Timeouts of process groups that the user did not choose, and the longest that was replaced by one.
        self.default_timeouts: set[float] = set(_DEFAULT_GROUP_TIMEOUTS)
        self.replaced_timeout = 0.0
        # The names of process groups that other threads use. Their collectives are no sign of progress.
        self.background_groups: set[str] = set()
        # After the training loop, where the main thread was at the last pulse. None during the loop.
        self._place: object = None
        self._started = StartedCollectives()
        self._waits = 0
        self._is_exiting = threading.Event()
        self._allowances: list[float] = []
        self._link: Link | None = None
        self._timeouts = Timeouts()
        # The controller goes by the last pulse, so an older one must not overtake it.
        self._sending = threading.RLock()
        self._sent = Pulse()

    def start(self, link: Link, timeouts: Timeouts) -> None:
        self._link, self._timeouts = link, timeouts
        os.register_at_fork(after_in_child=lambda: setattr(self, "_link", None))
        (thread := threading.Thread(target=self._beat, name="otptorch-pulse", daemon=True)).start()
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        atexit.register(thread.join, 5)
        atexit.register(self._is_exiting.set)

    def step(self, *, unsynced: bool) -> None:
        self.progress += 1
        self.unsynced_steps += unsynced
        # At once, so that an incident can say exactly what was lost. One rank speaks for the replica.
        if (unsynced and self._link and not self._link.identity.rank) or not self.stepped:
            self.stepped = True
            self._send()

    def watch_stack(self, *, is_on: bool = True) -> None:
        """The code after the loop takes no steps. There, any move of the main thread counts as progress."""
        self._place = () if is_on else None

    @property
    def is_waiting(self) -> bool:
        return self._waits > 0

    def is_excused(self, frame: FrameType | None) -> bool:
        """Whether standing still now, in that frame, would not count as a hang."""
        is_allowed = self._sent.allowance is not None or self._allowance(_files(frame)) is not None
        return self.is_waiting or is_allowed

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The main thread is held up by other replicas, so it is not the one to blame."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main:
            self.device.before_waiting()
        self._waits += is_main
        try:
            yield
        finally:
            self._waits -= is_main
            self.progress += is_main

    @contextmanager
    def slow(self, seconds: float | None) -> Iterator[None]:
        self._allowances.append(allowance := seconds or self._timeouts.startup)
        self._send()  # Now, in case the section holds the GIL.
        try:
            yield
        finally:
            self._allowances.remove(allowance)
            self._send()

    def exiting(self) -> None:
        """The user's code has returned, and what remains shows no progress."""
        self._allowances.append(self._timeouts.startup)
        self._send()

    def _beat(self) -> None:
        self._send()
        # A replica's ranks beat together, by the wall clock, so that their pulses can be compared.
        # Replicas take turns, so that the controller does not get every pulse of the job at once.
        period, phase = self._timeouts.pulse, int(os.environ.get("REPLICA_GROUP_ID", 0)) * _GOLDEN_RATIO % 1
        while not self._is_exiting.wait(period * (1 - (time.time() / period - phase) % 1)):
            self._send(round(time.time() / period - phase))

    def _send(self, beat: int = 0) -> None:
        if self._link:
            with self._sending:
                self._link.send(pulse := self._pulse(beat))
                self._sent = pulse

    def _allowance(self, files: list[str]) -> float | None:
        return max(self._allowances, default=self._timeouts.startup if _is_slow(files) else None)

    def _pulse(self, beat: int) -> Pulse:
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if self._place is not None and frame:
            place = [(entry.f_code, entry.f_lasti) for entry, _ in traceback.walk_stack(frame)]
            self.progress += place != self._place
            self._place = place
        files = _files(frame)
        groups = {name: each for name, each in _groups().items() if name not in self.background_groups}
        enqueued = {name: count for name, (count, _) in groups.items()}
        begun = self._started.correct(enqueued)
        is_host_waiting = self.is_waiting or not all(is_done() for is_done in list(self.issued))
        is_in_call = bool(files) and files[0].endswith("torch/distributed/distributed_c10d.py")
        chosen_timeouts = {seconds for _, seconds in groups.values()} - self.default_timeouts
        return Pulse(
            self.progress,
            begun,
            waiting=self.device.is_waiting(is_host_waiting),
            stepped=self.stepped,
            allowance=self._allowance(files),
            unsynced_steps=self.unsynced_steps,
            asking=self.is_asking,
            # Where the host is says nothing of a rank whose device has not got that far.
            communicating=is_in_call and begun == enqueued,
            syncs_from=self.syncs_from,
            patience=max([self.replaced_timeout, *chosen_timeouts]),
            beat=beat,
        )


def _files(frame: FrameType | None) -> list[str]:
    """The file of each frame, innermost first."""
    return [entry.f_code.co_filename for entry, _ in traceback.walk_stack(frame)] if frame else []


def _is_slow(files: list[str]) -> bool:
    # A script that trains while it is being imported is in an import for good; only a library's counts.
    innermost_is_library = bool(files) and any(part in files[0] for part in ("site-packages", "<frozen"))
    return any(
        marker in file and (innermost_is_library or not marker.startswith("<"))
        for file in files
        for marker in _SLOW_CODE
    )


def _groups() -> dict[str, tuple[int, float]]:
    """For each torch.distributed group: the collectives that the host has enqueued, and its timeout."""
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    groups = {}
    for group, name in list(world.pg_names.items()) if world else ():
        with suppress(RuntimeError, AttributeError, IndexError):  # Not every backend counts.
            groups[name] = (count := group._get_sequence_number_for_group()), 0.0
            seconds = group._get_backend(group._device_types[0]).options._timeout.total_seconds()
            groups[name] = count, seconds
    return groups


vitals = Vitals()


@contextmanager
def slow_section(seconds: float | None = None) -> Iterator[None]:
    """Mark code that may take long, so that it is not taken for a hang. Outside a job this does nothing.

    Args:
        seconds: How long the block may take. The default is the job's `Timeouts.startup`.

    Example:
        ```python
        with slow_section(3600):
            generate_samples(model)
        ```
    """
    with vitals.slow(seconds):
        yield
