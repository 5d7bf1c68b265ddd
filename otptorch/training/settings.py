"""The settings of a training job that its ranks need too."""

import math
import os
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from otptorch.tree.checks import check_count, check_seconds
from otptorch.tree.exits import SpecError

if TYPE_CHECKING:
    import torch

# About how many pulses a whole job may send the controller.
_PULSES_A_SECOND = 2048


def _check_wire_dtype(sync: "Sync") -> None:
    """Check the type, and replace it with its name, so that a controller can hold it without torch."""
    if sync.wire_dtype is None:
        return
    name = str(sync.wire_dtype).removeprefix("torch.")
    if name != "bfloat16":
        raise SpecError(
            f"{type(sync).__name__}: wire_dtype is {sync.wire_dtype!r}. Use torch.bfloat16, whose sums "
            "cannot overflow where float32's do not, or leave it out."
        )
    object.__setattr__(sync, "wire_dtype", name)


@dataclass(frozen=True)
class EveryStep:
    """Average the gradients at every step, as DDP does. This is the default sync mode.

    Args:
        exact: Add the gradients so that their order does not matter. The model is then the same to the last
            bit through any faults and with any number of replicas, if the kernels are deterministic.
        wire_dtype: With `torch.bfloat16`, replicas send each other half as many bytes. They also add in that
            type, so the rounding error grows with the number of replicas.

    Raises:
        SpecError: Both are given, or `wire_dtype` is another type.

    Example:
        ```python
        TrainingJob("job", train, replicas=4, sync=EveryStep(exact=True))
        ```
    """

    _: KW_ONLY
    exact: bool = False
    wire_dtype: "torch.dtype | str | None" = None

    def __post_init__(self) -> None:
        if not isinstance(self.exact, bool):
            raise SpecError(f"EveryStep: exact is {self.exact!r}. Use True or False.")
        _check_wire_dtype(self)
        if self.exact and self.wire_dtype:
            raise SpecError("EveryStep: an exact sum is sent as integers. Leave out exact or wire_dtype.")

    @property
    def every(self) -> int:
        """The steps between two syncs, as for the other sync modes."""
        return 1


@dataclass(frozen=True)
class LocalSGD:
    """Let each replica train by itself for a round of steps, and then average the weights.

    Args:
        every: The steps in a round.
        wire_dtype: As for `EveryStep`. The replicas then send the changes in their weights.

    Raises:
        SpecError: `every` is less than 1, or `wire_dtype` is not bfloat16.

    Example:
        ```python
        TrainingJob("job", train, replicas=4, sync=LocalSGD(every=20))
        ```
    """

    every: int = 20
    _: KW_ONLY
    wire_dtype: "torch.dtype | str | None" = None

    def __post_init__(self) -> None:
        check_count("LocalSGD", "every", self.every, least=1)
        _check_wire_dtype(self)


@dataclass(frozen=True)
class DiLoCo:
    """Let each replica train by itself for a round of steps, and then take one step of an outer optimizer.

    The outer optimizer is SGD with Nesterov momentum, and its gradient is the replicas' mean change in
    weights. With `fragments` or `delay`, this is Streaming DiLoCo.

    Args:
        every: The steps in a round.
        lr: The outer optimizer's learning rate.
        momentum: The outer optimizer's momentum.
        fragments: Cut the model into this many parts of about equal size. They sync in turn, each once in a
            round. `every` must be a multiple of this.
        delay: Let a fragment's change travel while this many further steps are computed. It must be less than
            `every / fragments`.
        wire_dtype: As for `EveryStep`.

    Raises:
        SpecError: A number is out of range, or the numbers do not fit each other.

    Example:
        ```python
        TrainingJob("job", train, replicas=4, sync=DiLoCo(every=32, fragments=4, delay=1))
        ```
    """

    every: int = 20
    _: KW_ONLY
    lr: float = 0.7
    momentum: float = 0.9
    fragments: int = 1
    delay: int = 0
    wire_dtype: "torch.dtype | str | None" = None

    def __post_init__(self) -> None:
        check_count("DiLoCo", "every", self.every, least=1)
        if not (self.lr > 0 and 0 <= self.momentum < 1):
            raise SpecError("DiLoCo: use an lr above 0, and a momentum from 0 up to but not including 1.")
        check_count("DiLoCo", "fragments", self.fragments, least=1)
        check_count("DiLoCo", "delay", self.delay, least=0)
        if self.every % self.fragments:
            raise SpecError(
                f"DiLoCo: {self.fragments} fragments cannot take equal turns in {self.every} steps. "
                "Make every a multiple of fragments."
            )
        if self.delay >= self.every // self.fragments:
            raise SpecError(
                f"DiLoCo: a fragment syncs every {self.every // self.fragments} steps, so it cannot take "
                f"{self.delay} to arrive. Make delay less than every / fragments."
            )
        _check_wire_dtype(self)

    @property
    def streams(self) -> bool:
        """Whether this is Streaming DiLoCo."""
        return self.fragments > 1 or self.delay > 0


Sync = EveryStep | LocalSGD | DiLoCo


def steps_between_syncs(sync: Sync) -> int:
    """A round's steps, or under Streaming DiLoCo those from one fragment's sync to the next one's."""
    return sync.every // sync.fragments if isinstance(sync, DiLoCo) else sync.every


# Whose process group carries the syncs of a model on GPUs.
Collectives = Literal["torchft", "native"]


@dataclass(frozen=True)
class Checkpoints:
    """Where and how often a job saves. A job that finds checkpoints there resumes from the newest.

    A job also saves at its end, when it is stopped, and when a replica is preempted.

    Args:
        folder: A folder for this job alone. On a cluster, all hosts must mount it.
        every: Save at the first sync at or after each multiple of this many steps.
        keep: How many of the newest checkpoints to keep. `None` keeps them all.

    Raises:
        SpecError: The folder is a URL, or a number is less than 1.

    Example:
        ```python
        TrainingJob("job", train, checkpoints=Checkpoints("ckpt", every=500, keep=3))
        ```
    """

    folder: str | os.PathLike[str]
    _: KW_ONLY
    every: int = 500
    keep: int | None = 3

    def __post_init__(self) -> None:
        check_count("Checkpoints", "every", self.every, least=1)
        if self.keep is not None:
            check_count("Checkpoints", "keep", self.keep, least=1)
        if "://" in str(self.folder):
            raise SpecError(f"Checkpoints: {self.folder} is a URL. Use a folder that all hosts mount.")
        object.__setattr__(self, "folder", Path(self.folder).expanduser().absolute())


def _check_outlasts(outer: tuple[str, float], inner: tuple[str, float], why: str) -> None:
    """Each is a limit's name and its seconds. If the outer one ran out first, it would end a healthy rank."""
    longer, high = outer
    shorter, low = inner
    if low >= high:
        raise SpecError(
            f"Timeouts: {longer} ({high:g} s) must be longer than {shorter} ({low:g} s), because "
            f"{why}. Raise {longer}, lower {shorter}, or leave {longer} out to have it derived."
        )


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """A job's time limits, in seconds.

    Only `hang` decides how soon a failure is noticed. The others are outer bounds, since the tree aborts
    whatever a failure has blocked.

    Args:
        hang: How long a rank may make no progress before it counts as hung. By default this is learned from
            the run's own steps.
        startup: The limit for set-up, the first step, compiling, saving and a `slow_section`.
        heal: The limit for copying the state to a replica that joins.
        collective: The limit for one collective between replicas. The default is twice the longer of `heal`
            and `hang`.
        quorum: The limit for the other replicas to reach a sync. The default is a day, or twice `collective`
            if that is longer.
        standby: How long a TorchFT script's standby waits, before a new one reads a newer checkpoint.
        slow: How long a replica may hold the others up, before it gets new hosts.

    Raises:
        SpecError: A limit is infinite, or is no longer than one that it must outlast.

    Example:
        ```python
        TrainingJob("job", train, replicas=4, timeouts=Timeouts(hang=60))
        ```
    """

    hang: float | None = None
    startup: float = 1800.0
    heal: float = 600.0
    collective: float | None = None
    quorum: float | None = None
    standby: float = 900.0
    slow: float = 300.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None or name in ("startup", "heal", "standby", "slow"):
                check_seconds("Timeouts", name, value)
                if value == math.inf:
                    raise SpecError(f"Timeouts: {name} is infinite. Use a long time, such as 86400.")
        _check_outlasts(
            ("collective", self.for_collective),
            ("heal", self.heal),
            "survivors wait there while a joiner heals",
        )
        _check_outlasts(
            ("collective", self.for_collective),
            ("hang", self.hang or 0),
            "survivors wait there for a hung peer",
        )
        _check_outlasts(
            ("quorum", self.for_quorum),
            ("collective", self.for_collective),
            "a quorum waits for a collective",
        )

    @property
    def for_collective(self) -> float:
        """`collective`, or its default."""
        return self.collective or 2 * max(self.heal, self.hang or 0)

    @property
    def for_quorum(self) -> float:
        """`quorum`, or its default."""
        return self.quorum or max(86400.0, 2 * self.for_collective)

    @property
    def pulse(self) -> float:
        """How often a rank reports its progress, and the controller looks at it."""
        return min(max((self.hang or math.inf) / 20, 0.05), 1.0)


@dataclass(frozen=True, kw_only=True)
class JobTimeouts(Timeouts):
    """Those of a job with so many `ranks` in all, which pulse less often if that spares the controller."""

    ranks: int

    @property
    def pulse(self) -> float:
        # A learned deadline may be as short as its floor, so without `hang` a pulse cannot be rare.
        slowest = self.hang / 10 if self.hang else 5.0
        return max(super().pulse, min(self.ranks / _PULSES_A_SECOND, slowest))


@dataclass(frozen=True)
class RankSettings:
    """What the controller tells each rank when it starts. `TrainingJob` describes the user's settings."""

    # The number of this rank's replica.
    replica: int
    # How many the job has now, or None for a script without replicas.
    replicas: int | None
    sync: Sync
    timeouts: Timeouts
    checkpoints: Checkpoints | None
    # Proves to a peer that we belong to this job. It travels on the link only.
    secret: bytes
    collectives: Collectives = "torchft"
    # How many GPUs the allocator asked for on each host, or None if the ranks take whichever are there.
    gpus: int | None = None
    has_shared_compile_cache: bool = False
    # Whether other replicas were training when this attempt began.
    has_peers: bool = False
    # How many batches this replica is likely to have committed, at least. Only a heal tells for sure.
    batches: int = 0
    # In a standby, the attempt that it is to become.
    standby_for: int | None = None
    # The job's name, which its checkpoints record.
    job: str = ""
    # Where a job without `checkpoints` saves a state that would otherwise be lost, if it has a run folder.
    rescue_folder: Path | None = None
    # The seconds that a drain may take, and a rank that has lost the controller.
    shutdown: float = 120.0
    # How many replicas the job's spec asks for. `replicas` changes when the job is scaled.
    first_replicas: int = 1
    check_drift: bool = True
    snapshots: bool = True
    # Whether the job has yet to resume, and the controller has seen a checkpoint for it to resume from.
    expects_checkpoint: bool = False

    @property
    def save_folder(self) -> Path | None:
        """Where this job's saves go. Without checkpoints or a run folder, it can make none."""
        if self.checkpoints:
            return Path(self.checkpoints.folder)
        return self.rescue_folder
