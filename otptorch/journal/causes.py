"""Why a child failed. Causes are plain data, so they cross processes whatever the exception held.

The manual's table of causes is made from these docstrings.
"""

import traceback
from typing import ClassVar

import msgspec

# The most characters of a traceback or a message that are kept, since each goes into one journal line.
TEXT_LIMIT = 64 * 1024


def clip(text: str, limit: int = TEXT_LIMIT) -> str:
    """`text` as valid Unicode, without its middle if it is longer than `limit`."""
    if len(text) > limit:
        text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[-limit // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


class _Cause(msgspec.Struct, frozen=True, tag_field="kind", omit_defaults=True):
    """As a string, a cause completes a sentence that begins with its culprit."""

    # Whether a restart on the same hosts would be in vain, so that the child's hosts must be replaced.
    needs_new_hosts: ClassVar[bool] = False

    @property
    def detail(self) -> str:
        """The traceback, stack or last output, where there is one."""
        return ""


class Raised(_Cause, frozen=True, tag="exception"):
    """An exception that nothing caught. `type` is its class's name, and `base` its nearest built-in base."""

    type: str
    message: str
    traceback: str
    # The nearest built-in base class, which tells a mistake in the code from trouble around it.
    base: str = "Exception"

    @property
    def detail(self) -> str:
        return self.traceback

    def __str__(self) -> str:
        headline = clip(self.message.strip().partition("\n")[0], 400)
        if not headline:
            return f"raised {self.type}"
        return f"raised {self.type}: {headline}"


class Signalled(_Cause, frozen=True, tag="signal"):
    """The process was killed by `signal`. `stack` shows where it was, if that is known."""

    signal: str
    stack: str = ""

    @property
    def detail(self) -> str:
        return self.stack

    def __str__(self) -> str:
        return f"was killed by {self.signal}"


class Exited(_Cause, frozen=True, tag="exit_code"):
    """The process exited with a `code` other than 0. `stderr` has the last that it wrote there."""

    code: int
    stderr: str = ""

    @property
    def detail(self) -> str:
        return self.stderr

    def __str__(self) -> str:
        return f"exited with code {self.code}"


class Hung(_Cause, frozen=True, tag="hang"):
    """The process made no progress for `seconds`. If `frozen`, it was not being run at all."""

    seconds: float
    stack: str = ""
    frozen: bool = False

    @property
    def detail(self) -> str:
        return self.stack

    def __str__(self) -> str:
        if self.frozen:
            return f"was frozen for {self.seconds:.1f} s"
        return f"hung for {self.seconds:.1f} s"


class OutOfMemory(_Cause, frozen=True, tag="out_of_memory"):
    """The memory of the host or of a GPU ran out."""

    traceback: str = ""

    @property
    def detail(self) -> str:
        return self.traceback

    def __str__(self) -> str:
        return "ran out of memory"


class NoProgress(_Cause, frozen=True, tag="no_progress"):
    """The process ran, but training got no further."""

    message: str

    def __str__(self) -> str:
        return f"made no progress: {self.message}"


class LostState(_Cause, frozen=True, tag="lost_state"):
    """No live replica and no checkpoint has the state of `step`."""

    step: int

    def __str__(self) -> str:
        return (
            f"found the training state lost: every replica that had step {self.step} is gone, "
            "and no checkpoint has brought it back. Add checkpoints, or more replicas. A TorchFT script "
            "must save and restore its Manager's state_dict too"
        )


class BadCheckpoint(_Cause, frozen=True, tag="bad_checkpoint"):
    """The checkpoint folder is another job's, or nothing in it can be resumed from."""

    message: str

    def __str__(self) -> str:
        return f"cannot use its checkpoints: {self.message}"


class BadData(_Cause, frozen=True, tag="bad_data"):
    """The way that the loop reads its data would lose or repeat samples."""

    message: str

    def __str__(self) -> str:
        return f"cannot train on its data: {self.message}"


class BadLoop(_Cause, frozen=True, tag="bad_loop"):
    """The training loop is written so that replicas would come to differ, or nothing would be trained."""

    message: str

    def __str__(self) -> str:
        return f"cannot run its training loop: {self.message}"


class Drifted(_Cause, frozen=True, tag="drift"):
    """The replica's state had come to differ, in `tensor`, from that of `witness`, which `witnesses` had.

    If `is_guess`, those were no majority, and their state was kept only because one had to be.
    """

    tensor: str
    witness: int
    witnesses: int
    is_guess: bool = False

    def __str__(self) -> str:
        if self.is_guess:
            return (
                f"differed from replica-{self.witness} in {self.tensor}. No majority could tell which is "
                f"right, so keeping replica-{self.witness}'s state is a guess"
            )
        return f"drifted: it differed in {self.tensor} from {self.witnesses} replicas that agree"


class TooSlow(_Cause, frozen=True, tag="too_slow"):
    """For `seconds`, the rank cost the job `share` of its time, so its replica is given new hosts."""

    needs_new_hosts: ClassVar[bool] = True
    share: float
    seconds: float

    def __str__(self) -> str:
        return f"stayed slow for {self.seconds:.0f} s, and cost the job {self.share:.0%} of its time"


class LostHost(_Cause, frozen=True, tag="lost_host"):
    """The process's host, or the agent on it, has died or gone silent."""

    needs_new_hosts: ClassVar[bool] = True
    message: str

    def __str__(self) -> str:
        return f"lost its host: {self.message}"


class Unkillable(_Cause, frozen=True, tag="unkillable"):
    """A process has outlived SIGKILL, so nothing new may start on its host."""

    needs_new_hosts: ClassVar[bool] = True
    pid: int
    host: str

    def __str__(self) -> str:
        return f"left pid {self.pid} on {self.host}, which outlives SIGKILL"


class BadGpu(_Cause, frozen=True, tag="bad_gpu"):
    """A device has failed the GPU check."""

    needs_new_hosts: ClassVar[bool] = True
    device: str
    message: str

    def __str__(self) -> str:
        return f"found a bad GPU ({self.device}): {self.message}. Run `otptorch doctor` on that host"


class Refused(_Cause, frozen=True, tag="refused"):
    """The allocator gave no hosts."""

    needs_new_hosts: ClassVar[bool] = True
    message: str

    def __str__(self) -> str:
        return f"got no hosts: {self.message}"


class Preempted(_Cause, frozen=True, tag="preempted"):
    """The scheduler has asked for the hosts back."""

    needs_new_hosts: ClassVar[bool] = True

    def __str__(self) -> str:
        return "was preempted"


class Other(_Cause, frozen=True, tag="other"):
    """A reader gives this for a kind of cause, `name`, that a later release wrote. It is never written."""

    name: str

    def __str__(self) -> str:
        return f"failed ({self.name}; a later otptorch can say more)"


Cause = (
    Raised
    | Signalled
    | Exited
    | Hung
    | OutOfMemory
    | NoProgress
    | LostState
    | BadCheckpoint
    | BadData
    | BadLoop
    | Drifted
    | TooSlow
    | LostHost
    | Unkillable
    | BadGpu
    | Refused
    | Preempted
    | Other
)


def raised(error: BaseException) -> Raised:
    """What is worth keeping of an exception, as text."""
    summary = traceback.TracebackException.from_exception(error)
    base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    return Raised(type(error).__name__, clip(str(summary)), clip("".join(summary.format())), base.__name__)


def cause_of(error: BaseException) -> Raised | OutOfMemory:
    """Like `raised`, but it tells running out of memory from other exceptions."""
    cause = raised(error)
    # torch's CPU allocator raises a bare RuntimeError.
    if (
        cause.base == "MemoryError"
        or cause.type == "OutOfMemoryError"
        or "DefaultCPUAllocator" in cause.message
    ):
        return OutOfMemory(cause.traceback)
    return cause


class Party(msgspec.Struct, frozen=True, omit_defaults=True):
    """Who was involved in a failure."""

    path: str
    replica: int | None = None
    rank: int | None = None
    host: str | None = None
    pid: int | None = None

    def __str__(self) -> str:
        name = self.path
        if self.rank is not None:
            group = self.path.rpartition("/")[0]
            if self.replica is not None:
                group = f"replica-{self.replica}"
            name = f"{group} rank {self.rank}"
        if not self.host:
            return name
        if self.pid is None:
            return f"{name} on {self.host}"
        return f"{name} on {self.host} (pid {self.pid})"
