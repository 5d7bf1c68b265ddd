"""Every kind of line in events.jsonl.

The manual's table of events is made from these docstrings, so each says when its event is written and what
its fields mean. They are grouped by subject, and the table has them in the same order.
"""

from typing import Annotated, ClassVar, Literal

import msgspec

from otptorch.journal.causes import Cause, Party

FORMAT_VERSION = 1

Level = Literal["info", "warning", "error"]
Reason = Literal["normal", "shutdown", "crash", "gave_up"]
Status = Literal["finished", "stopped", "gave_up"]
# The fold adds these up. A number beyond their bounds could overflow a sum, so its line counts as damaged.
Count = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Event(msgspec.Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    """One line of the journal. These are the fields that all events share.

    Attributes:
        v: The version of the journal's format, which is 1.
        run_id: The run that wrote the event. A run folder can hold several runs.
        seq: The event's number in its run. Numbers are missing where events were thinned or dropped.
        timestamp: When it happened, in ISO 8601 and UTC.
        level: `info`, `warning` or `error`.
        path: The child of the tree that the event is about, such as `job/replica-0/trainers/1`.
        host: The host of the process that the event is about, if it is about one.
        pid: That process's id.
        attempt: Which start of the child this is, counted from 1.
        replica: The replica's number, in a training job.
        rank: The process's rank in its replica or mesh.
        receipt: On an event that a process of a detached run has sent: a name for that process, and a
            number that rises. A controller that takes over knows by it which events the journal has.
    """

    # Progress events are the first to be dropped when the disk cannot keep up.
    progress: ClassVar[bool] = False

    v: int = 0
    run_id: str = ""
    seq: int = -1
    timestamp: str = ""
    level: str = ""
    path: str = ""
    host: str | None = None
    pid: int | None = None
    attempt: int | None = None
    replica: int | None = None
    rank: int | None = None
    receipt: tuple[str, int] | None = None

    @property
    def event(self) -> str:
        """Its name in the journal, such as "child_exited"."""
        return str(self.__struct_config__.tag)


# The run and its controller.


class RunStarted(Event, tag="run_started"):
    """A controller has started. `argv` is its command line."""

    argv: list[str]


class ControllerReplaced(Event, tag="controller_replaced"):
    """A new controller has taken a detached run over. `reason` says what became of the last one.

    It has adopted the agents on `hosts`, and so many live `processes`. Those on `lost_hosts` did not answer.
    """

    reason: str
    hosts: list[str]
    processes: Count
    lost_hosts: list[str]


class RunFinished(Event, tag="run_finished"):
    """The controller is about to end, with the `status` `finished`, `stopped` or `gave_up`.

    A run without this event was killed, or is still live.
    """

    status: Status


class ServiceFailed(Event, tag="service_failed"):
    """One of the controller's own tasks, `service`, has failed with `cause`.

    If `restarts` is true the task is started again, and otherwise the run stops.
    """

    service: str
    cause: Cause
    restarts: bool


# The tree, and its failures.


class ChildStarted(Event, tag="child_started"):
    """A child has started an attempt. Each rank of a group has this event too, with its pid.

    A supervisor gives its budget, `max_restarts` in `within` seconds. Without `within`, restarts count for
    ever.
    """

    max_restarts: int | None = None
    within: float | None = None


class ChildExited(Event, tag="child_exited"):
    """A child's attempt has ended, for the `reason` `normal`, `shutdown`, `crash` or `gave_up`.

    If it failed, `cause` says why.
    """

    reason: Reason
    cause: Cause | None


class RestartDecided(Event, tag="restart_decided"):
    """A supervisor will restart the children in `group` after `delay` seconds, because `child` has ended.

    It has used `restarts` of its `max_restarts`. `counts` is false if this restart is free of that budget.
    """

    child: str
    group: list[str]
    restarts: int
    max_restarts: int
    delay: float
    counts: bool


class SupervisorGaveUp(Event, tag="supervisor_gave_up"):
    """A supervisor will restart no more, and fails itself. `reason` is a sentence."""

    reason: str
    cause: Cause | None


class StopOverdue(Event, tag="stop_overdue"):
    """A worker or a drain has outlasted its grace of `seconds`."""

    seconds: float


class FaultInjected(Event, tag="fault_injected"):
    """A fault of this `kind` was injected into the process on purpose."""

    kind: str


class Incident(Event, tag="incident"):
    """One failure: its `culprit`, its `cause`, and the `victims` that failed only because of it.

    `steps_discarded` counts the culprit's steps since its last sync, and those that a script's survivors
    lost. After a hang, `stacks` shows where the other ranks were.
    """

    culprit: Party
    victims: list[Party]
    cause: Cause
    steps_discarded: Count
    stacks: dict[str, str] = {}


# Hosts.


class AllocationWaiting(Event, tag="allocation_waiting"):
    """A wait for hosts has begun, or the scheduler's `reason` for the wait has changed."""

    reason: str


class AllocationGranted(Event, tag="allocation_granted"):
    """A supervisor has got its `hosts`.

    `agents` has the pid of the agent on each, and `job` is the scheduler's name for the allocation.
    """

    hosts: list[str]
    agents: list[int]
    job: str | None = None


class AllocationReleased(Event, tag="allocation_released"):
    """A supervisor has given its hosts back."""

    hosts: list[str]


class AllocationsReaped(Event, tag="allocations_reaped"):
    """The `count` jobs with this `tag`, which a killed controller had left at `scheduler`, were removed.

    If they could not be removed, `error` says why.
    """

    scheduler: str
    tag: str
    count: Count
    error: str = ""


class SpareReady(Event, tag="spare_ready"):
    """A spare allocation on these `hosts` has imported its modules, and is ready to be taken."""

    hosts: list[str]


class SpareTaken(Event, tag="spare_taken"):
    """A supervisor takes a spare allocation, in place of waiting for the scheduler."""

    hosts: list[str]


class CodeShipped(Event, tag="code_shipped"):
    """The event's host lacked the code in these `folders`, and works in a copy of so many `bytes`."""

    folders: list[str]
    bytes: Count


class FilesFetched(Event, tag="files_fetched"):
    """The job wrote `count` files into the event's host's copy of the code. They are now in `folder`.

    With an `error`, some may be missing or cut short.
    """

    folder: str
    count: Count
    bytes: Count
    error: str = ""


class GpuChecked(Event, tag="gpu_checked"):
    """A host's GPUs have passed the check before a start, which took `seconds`.

    `free` has each GPU's free bytes, by PCI id. If there was no check, `skipped` says why.
    """

    free: dict[str, int]
    seconds: float
    skipped: str = ""


# Processes.


class ColdStart(Event, tag="cold_start"):
    """A process starts in a new interpreter, and is not forked from the warm parent. `reason` says why."""

    reason: str


class Logged(Event, tag="logged"):
    """Your code has logged a record, through `logging` or structlog.

    `fields` has the record's other keys. `thinned` counts the records that were left out before this one.
    """

    progress: ClassVar[bool] = True
    severity: Level
    logger: str
    message: str
    fields: dict[str, str] = {}
    traceback: str = ""
    thinned: int = 0


class DebuggerEntered(Event, tag="debugger_entered"):
    """A process has stopped in pdb. `where` is the file and the line."""

    where: str


class BufferConnected(Event, tag="buffer_connected"):
    """The process `user` has connected to the `owner` of an `RdmaBuffer`, by `transport`.

    For RDMA, `port` is the user's port. For TCP, `reason` says why RDMA was not used.
    """

    owner: str
    user: str
    transport: str
    port: str | None = None
    reason: str | None = None


# A training job and its replicas.


class QuorumChanged(Event, tag="quorum_changed"):
    """A quorum has formed, or has lost a replica. `participants` are the replicas that are in it now.

    After a late heartbeat, a quorum may form again with the same participants.
    """

    quorum_id: int
    participants: list[int]


class QuorumWaiting(Event, tag="quorum_waiting"):
    """Fewer than `min_replicas` are ready, so these participants wait."""

    participants: list[int]
    min_replicas: int


class HealFinished(Event, tag="heal_finished"):
    """A replica has copied the state of `step` from the replica `donor`: so many `bytes`, in `seconds`.

    `phases` gives the seconds of each part of the recovery: `detect`, `stop`, `start`, `setup`, `quorum` and
    `transfer`. `transport` says how the large tensors crossed. It is `rdma`, `tcp`, `local` for host memory
    within one host, or several of those joined by `+`. A script's own transport appears under its class name.
    """

    donor: int
    step: Count
    bytes: Count
    seconds: float
    phases: dict[str, float]
    transport: str | None = None


class StandbyReady(Event, tag="standby_ready"):
    """A replica's standby has set up, in that many seconds."""

    seconds: float


class JobScaled(Event, tag="job_scaled"):
    """A live job has been told to have so many replicas."""

    replicas: Count


class DrainStarted(Event, tag="drain_started"):
    """A job has begun to stop in order. It has `seconds` for that, or no limit if that is null."""

    seconds: float | None  # JSON has no infinity, so a drain with no limit is read back as None.


class JobFinished(Event, tag="job_finished"):
    """A training job has ended at `step`, with the `status` `finished`, `stopped` or `gave_up`."""

    status: Status
    step: Count


# Steps and data.


class LoopStarted(Event, tag="loop_started"):
    """A replica's loop has begun. It ends after so many `steps` or `samples`, where those are known."""

    steps: int | None = None
    samples: int | None = None


class StepCommitted(Event, tag="step_committed", gc=False):
    """A replica has committed the sync that ends `round`, at `step`.

    `loss` is its mean loss over the round, and `batches` counts the batches that it has trained on. With
    `replica.loader`, `samples` counts the whole job's samples so far. `thinned` counts the job's commits that
    were left out of the journal since the last one written.
    """

    progress: ClassVar[bool] = True
    step: Count
    round: int
    loss: float | None = None
    batches: int | None = None
    thinned: int = 0
    samples: Count | None = None


class NumbersLogged(Event, tag="numbers_logged", gc=False):
    """The `numbers` that the loop gave `replica.log` in `step`, as means over microbatches and replicas.

    A mean that is not finite is null. What is logged after the step's sync comes in a second event.
    """

    progress: ClassVar[bool] = True
    step: Count
    # JSON has no numbers that are not finite, so those are read back as None.
    numbers: dict[str, float | None]


class StepSkipped(Event, tag="step_skipped"):
    """A replica's work on a step was left out, as when its loss was not finite."""

    step: Count
    reason: str


class SyncFailed(Event, tag="sync_failed"):
    """A sync broke with `error` before any death was known, and is done again.

    The first rank to notice writes this event. If `own` is true, the error began in that rank. Otherwise a
    peer or the network may be the cause.
    """

    error: str
    own: bool


class SettingsOverruled(Event, tag="settings_overruled"):
    """At `step`, this replica's optimizer had other settings than that of `leader`, and has taken those."""

    step: Count
    leader: int


class BadSamples(Event, tag="bad_samples"):
    """The `samples` with these indices have killed their trainer three times at `step`, with `cause`.

    For a source without indices, `where` names the batch. `skipped` says whether the job goes on without
    them.
    """

    step: Count
    samples: list[int]
    where: str
    cause: Cause
    skipped: bool


class DataEnded(Event, tag="data_ended"):
    """Training has ended. This replica had trained on so many `batches`.

    `unread` counts the batches that the job had left, where that is known.
    """

    batches: int
    unread: int | None = None


# Slow and stuck ranks.


class RankSlow(Event, tag="rank_slow"):
    """This rank, or replica, cost the others `share` of the last `seconds`: they waited, or did its work."""

    share: float
    seconds: Seconds


class PaceChanged(Event, tag="pace_changed"):
    """From `step` on, this replica is dealt microbatches as if it took `slowness` times the typical time."""

    step: Count
    slowness: float


class HangSuspected(Event, tag="hang_suspected"):
    """This rank has stood still for `seconds`, at `stack`.

    No other replica has its state, so it is given `limit` seconds before it is ended.
    """

    seconds: Seconds
    limit: Seconds
    stack: str = ""


# Checkpoints and snapshots.


class CheckpointSaved(Event, tag="checkpoint_saved"):
    """The checkpoint of `step` is complete, in `folder`. Saving it took `seconds`."""

    step: Count
    folder: str
    seconds: float


class CheckpointFailed(Event, tag="checkpoint_failed"):
    """A checkpoint could not be saved."""

    step: Count
    cause: Cause


class CheckpointSkipped(Event, tag="checkpoint_skipped"):
    """The checkpoint in `folder` is damaged, so an older one is tried."""

    step: Count
    folder: str
    reason: str


class CheckpointRestored(Event, tag="checkpoint_restored"):
    """A job has resumed from the checkpoint of `step`, which undid `steps_discarded` steps.

    `phases` is as in `heal_finished`. A script that restores its own checkpoint has none.
    """

    step: Count
    steps_discarded: Count
    phases: dict[str, float] | None = None


class StateRescued(Event, tag="state_rescued"):
    """A job without checkpoints has ended early, and has left the state of `step` in `folder`."""

    step: Count
    folder: str


class SnapshotsStarted(Event, tag="snapshots_started"):
    """A replica that is alone in the quorum `quorum_id` keeps snapshots in memory, from `step` on.

    `has_second_host` says whether another host has a copy. The event is written again when that changes.
    """

    step: Count
    quorum_id: int
    has_second_host: bool


class SnapshotsPaused(Event, tag="snapshots_paused"):
    """A lone replica can keep no snapshots from `step` on, for this `reason`. It tries again later."""

    step: Count
    reason: str


class SnapshotLost(Event, tag="snapshot_lost"):
    """Hosts were given back with the only snapshot, that of `step`.

    `reason` says why it could not be moved to the controller's machine first.
    """

    step: Count
    reason: str


class SnapshotRestored(Event, tag="snapshot_restored"):
    """A job has resumed from the snapshot of `step`, in memory, which undid `steps_discarded` steps.

    `phases` is as in `heal_finished`.
    """

    step: Count
    steps_discarded: Count
    phases: dict[str, float] | None = None


# A job that had no live holder of its state has got one back.
Restored = CheckpointRestored | SnapshotRestored


# What the journal itself has lost.


class EventsDropped(Event, tag="events_dropped"):
    """The journal has lost `count` events, because its disk is full or slow."""

    count: Count


class OutputDropped(Event, tag="output_dropped"):
    """So many `lines` that a process wrote were lost. `where` is the agent, the disk or the console."""

    lines: Count
    where: str


# Each type by its name in the journal, in the order above.
EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()
}


def job_path(event: Event) -> str:
    """The path of the job that a training event belongs to."""
    if event.replica is None:
        return event.path
    return event.path.rpartition("/replica-")[0]


def level_of(event: Event) -> Level:
    """The level that the journal gives this event."""
    match event:
        case Logged():
            return event.severity
        case SupervisorGaveUp() | Incident() | CheckpointFailed() | ChildExited(reason="crash" | "gave_up"):
            return "error"
        case FilesFetched(error=error) if error:
            return "error"
        case JobFinished(status="gave_up") | RunFinished(status="gave_up") | ServiceFailed():
            return "error"
        case (
            StopOverdue() | StepSkipped() | SyncFailed() | RankSlow() | FaultInjected() | SettingsOverruled()
        ):
            return "warning"
        case EventsDropped() | OutputDropped() | HangSuspected() | CheckpointSkipped() | StateRescued():
            return "warning"
        case SnapshotsPaused() | SnapshotLost() | ControllerReplaced():
            return "warning"
        case BadSamples(skipped=skipped):
            return "warning" if skipped else "error"
        case AllocationsReaped(error=error) if error:
            return "error"
        case _:
            return "info"
