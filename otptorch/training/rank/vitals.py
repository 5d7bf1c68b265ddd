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

from otptorch.native import main_thread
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
# Multiples of this spread evenly over a period, however many replicas there are.
_GOLDEN_RATIO = 1.618034


class Vitals:
    """What this rank tells the hang watch in each `Pulse`. A process has one, `vitals`."""

    def __init__(self) -> None:
        # Any increase shows that the rank is not stuck. The number itself means nothing.
        self.progress = 0
        # Whether it has finished a step, and whether a script's Manager is asking for a quorum.
        self.stepped = False
        self.is_asking = False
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
        # How many `waiting` blocks the main thread is in.
        self._waits = 0
        self._is_exiting = threading.Event()
        # For each slow section that is open, its seconds.
        self._allowances: list[float] = []
        self._link: Link | None = None
        self._timeouts = Timeouts()
        # The controller goes by the last pulse, so an older one must not overtake it.
        self._sending = threading.RLock()
        self._sent = Pulse()

    def start(self, link: Link, timeouts: Timeouts) -> None:
        """Begin to send pulses. A fork of this process, such as a DataLoader's worker, sends none."""
        self._link = link
        self._timeouts = timeouts
        os.register_at_fork(after_in_child=lambda: setattr(self, "_link", None))
        thread = threading.Thread(target=self._beat, name="otptorch-pulse", daemon=True)
        thread.start()
        # A thread that is inside torch while the interpreter shuts down aborts the process.
        atexit.register(thread.join, 5)
        atexit.register(self._is_exiting.set)

    def step(self, *, unsynced: bool) -> None:
        """Count a step. It is `unsynced` if it would be lost with this replica."""
        self.progress += 1
        self.unsynced_steps += unsynced
        # Rank 0 reports an unsynced step at once, so that an incident can say exactly how many were lost.
        is_leader = self._link is not None and self._link.identity.rank == 0
        if (unsynced and is_leader) or not self.stepped:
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
        """In this block the main thread is held up by other replicas, so it is not the one to blame.

        On any other thread this does nothing, since the main thread may be hanging meanwhile.
        """
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self.device.before_waiting()
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1
            self.progress += 1

    @contextmanager
    def slow(self, seconds: float | None) -> Iterator[None]:
        """The block may stand still for so many seconds, or with None for `Timeouts.startup`."""
        allowance = seconds or self._timeouts.startup
        self._allowances.append(allowance)
        self._send()  # The block may hold the GIL, and then our thread could not tell of it.
        try:
            yield
        finally:
            self._allowances.remove(allowance)
            self._send()

    def exiting(self) -> None:
        """The user's code has returned. The interpreter's exit shows no progress, so it counts as a slow
        section.
        """
        self._allowances.append(self._timeouts.startup)
        self._send()

    def _beat(self) -> None:
        """The thread that sends a pulse in each period, until the process exits."""
        self._send()
        # A replica's ranks beat together, by the wall clock, so that their pulses can be compared.
        # Replicas take turns, so that the controller does not get every pulse of the job at once.
        period = self._timeouts.pulse
        phase = int(os.environ.get("REPLICA_GROUP_ID", 0)) * _GOLDEN_RATIO % 1
        while not self._is_exiting.wait(period * (1 - (time.time() / period - phase) % 1)):
            self._send(round(time.time() / period - phase))

    def _send(self, beat: int = 0) -> None:
        """Send a pulse now. `beat` numbers those that all of a replica's ranks send together, and is 0 for
        others.
        """
        if self._link:
            with self._sending:
                pulse = self._pulse(beat)
                self._link.send(pulse)
                self._sent = pulse

    def _allowance(self, files: list[str]) -> float | None:
        """How long the main thread, whose stack has these files, may stand still. None if as usual."""
        implied = None
        if _is_slow(files):
            implied = self._timeouts.startup
        return max(self._allowances, default=implied)

    def _pulse(self, beat: int) -> Pulse:
        """What to tell the controller now. Any thread may call this, and it looks at the main one."""
        stack = main_thread.stack()
        if self._place is not None:
            self.progress += stack != self._place
            self._place = stack
        files = [code.co_filename for code, _, _ in stack]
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
    """The file of each frame, innermost first. The frames must be those of the calling thread."""
    return [entry.f_code.co_filename for entry, _ in traceback.walk_stack(frame)] if frame else []


def _is_slow(files: list[str]) -> bool:
    """Whether a stack with these files is in code that is known to take long."""
    # A script that trains while it is being imported never leaves that import. So an import counts as slow
    # only while a library's code is running.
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
            count = group._get_sequence_number_for_group()
            groups[name] = count, 0.0  # This stays if the backend does not tell its timeout.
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
