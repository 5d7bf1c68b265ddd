"""Every kind of line in events.jsonl."""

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
    """The fields that all events share. The journal fills in the first five."""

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

    @property
    def event(self) -> str:
        """Its name in the journal, such as "child_exited"."""
        return str(self.__struct_config__.tag)


class RunStarted(Event, tag="run_started"):
    """A controller has started, with this command line."""

    argv: list[str]


class RunFinished(Event, tag="run_finished"):
    """The controller is about to end. A run without this event was killed, or is still live."""

    status: Status


class ChildStarted(Event, tag="child_started"):
    """A child has started an attempt. Each rank of a group has one too, with its pid."""

    # A supervisor's budget. With no `within`, restarts count for ever.
    max_restarts: int | None = None
    within: float | None = None


class ChildExited(Event, tag="child_exited"):
    """A child's attempt has ended. `cause` says why, if it failed."""

    reason: Reason
    cause: Cause | None


class RestartDecided(Event, tag="restart_decided"):
    """A supervisor will restart `group` because `child` ended. If `counts`, that spends of its budget."""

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


class ServiceFailed(Event, tag="service_failed"):
    service: str
    cause: Cause
    restarts: bool


class ColdStart(Event, tag="cold_start"):
    """A process starts in a new interpreter, and is not forked from the warm parent."""

    reason: str


class AllocationWaiting(Event, tag="allocation_waiting"):
    """A wait for hosts has begun, or its reason has changed."""

    reason: str


class AllocationGranted(Event, tag="allocation_granted"):
    """A supervisor has its hosts. `agents` are pids, and `job` is the scheduler's name for it."""

    hosts: list[str]
    agents: list[int]
    job: str | None = None


class AllocationReleased(Event, tag="allocation_released"):
    """A supervisor has given its hosts back."""

    hosts: list[str]


class AllocationsReaped(Event, tag="allocations_reaped"):
    """What a killed controller left at a scheduler was removed or, with `error`, could not be."""

    scheduler: str
    tag: str
    count: Count
    error: str = ""


class SpareReady(Event, tag="spare_ready"):
    """A spare allocation has done its imports."""

    hosts: list[str]


class SpareTaken(Event, tag="spare_taken"):
    """A supervisor takes a spare allocation, in place of waiting for the scheduler."""

    hosts: list[str]


class CodeShipped(Event, tag="code_shipped"):
    """A host lacked these folders, and works in a copy of them."""

    folders: list[str]
    bytes: Count


class GpuChecked(Event, tag="gpu_checked"):
    """A host's GPUs have passed the check before a start, or `skipped` says why there was none."""

    # Free bytes by PCI id.
    free: dict[str, int]
    seconds: float
    skipped: str = ""


class QuorumChanged(Event, tag="quorum_changed"):
    """A quorum has formed, or has lost a replica."""

    quorum_id: int
    participants: list[int]


class QuorumWaiting(Event, tag="quorum_waiting"):
    """Fewer than `min_replicas` are ready, so these participants wait."""

    participants: list[int]
    min_replicas: int


class StepCommitted(Event, tag="step_committed", gc=False):
    """A replica has committed a sync. `thinned` counts the job's commits left out before this one."""

    progress: ClassVar[bool] = True
    step: Count
    round: int
    loss: float | None = None
    batches: int | None = None
    thinned: int = 0
    samples: Count | None = None


class NumbersLogged(Event, tag="numbers_logged", gc=False):
    """What the loop gave `replica.log` in a step, as means over microbatches and replicas."""

    progress: ClassVar[bool] = True
    step: Count
    # JSON has no numbers that are not finite, so those are read back as None.
    numbers: dict[str, float | None]


class BadSamples(Event, tag="bad_samples"):
    """Samples have killed whoever trained on them. `where` names the batch of a source without indices."""

    step: Count
    samples: list[int]
    where: str
    cause: Cause
    skipped: bool


class JobScaled(Event, tag="job_scaled"):
    """A live job has been told to have so many replicas."""

    replicas: Count


class StepSkipped(Event, tag="step_skipped"):
    """A replica's work on a step was left out, as when its loss was not finite."""

    step: Count
    reason: str


class SyncFailed(Event, tag="sync_failed"):
    """A sync broke before any death was known, and is done again. With `own`, it broke in this rank."""

    error: str
    own: bool


class LoopStarted(Event, tag="loop_started"):
    """A replica's loop has begun. It ends after so many `steps` or `samples`, where those are known."""

    steps: int | None = None
    samples: int | None = None


class DataEnded(Event, tag="data_ended"):
    """At the end of training, a replica had trained on `batches`, and the job had `unread` left."""

    batches: int
    unread: int | None = None


class HealFinished(Event, tag="heal_finished"):
    """A replica has copied the state of `donor`. `phases` are the seconds of its recovery's parts."""

    donor: int
    step: Count
    bytes: Count
    seconds: float
    phases: dict[str, float]
    transport: str | None = None


class StandbyReady(Event, tag="standby_ready"):
    """A replica's standby has set up, in that many seconds."""

    seconds: float


class BufferConnected(Event, tag="buffer_connected"):
    """A process has connected to a buffer's owner, by this transport."""

    owner: str
    user: str
    transport: str
    port: str | None = None
    reason: str | None = None


class FaultInjected(Event, tag="fault_injected"):
    """A fault was done to this process on purpose."""

    kind: str


class Incident(Event, tag="incident"):
    """One failure: its culprit, its cause, and the victims that only failed because of it."""

    culprit: Party
    victims: list[Party]
    cause: Cause
    steps_discarded: Count
    stacks: dict[str, str] = {}


class RankSlow(Event, tag="rank_slow"):
    """The others waited for this rank, or replica, for `share` of the last `seconds`."""

    share: float
    seconds: Seconds


class HangSuspected(Event, tag="hang_suspected"):
    """This rank has stood still for `seconds`. As the last holder of the state, it gets `limit`."""

    seconds: Seconds
    limit: Seconds
    stack: str = ""


class DebuggerEntered(Event, tag="debugger_entered"):
    """A process has stopped in pdb. `where` is the file and the line."""

    where: str


class Logged(Event, tag="logged"):
    """A record that the user's code logged. `thinned` counts those left out before it."""

    progress: ClassVar[bool] = True
    severity: Level
    logger: str
    message: str
    fields: dict[str, str] = {}
    traceback: str = ""
    thinned: int = 0


class DrainStarted(Event, tag="drain_started"):
    """A job has begun to stop in order, and has `seconds` for that."""

    seconds: float | None  # JSON has no infinity, so a drain with no limit is read back as None.


class CheckpointSaved(Event, tag="checkpoint_saved"):
    """A checkpoint is whole, in `folder`."""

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


class StateRescued(Event, tag="state_rescued"):
    """A job without checkpoints has ended early, and has left the state of `step` in `folder`."""

    step: Count
    folder: str


class CheckpointRestored(Event, tag="checkpoint_restored"):
    """A job has resumed from the checkpoint of `step`."""

    step: Count
    steps_discarded: Count
    phases: dict[str, float] | None = None


class JobFinished(Event, tag="job_finished"):
    """A training job has ended, at `step`."""

    status: Status
    step: Count


class EventsDropped(Event, tag="events_dropped"):
    """The journal has lost events, because its disk is full or slow."""

    count: Count


class OutputDropped(Event, tag="output_dropped"):
    """Lines that a process wrote were lost. `where` is the agent, the disk or the console."""

    lines: Count
    where: str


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
        case JobFinished(status="gave_up") | RunFinished(status="gave_up") | ServiceFailed():
            return "error"
        case StopOverdue() | StepSkipped() | SyncFailed() | RankSlow() | FaultInjected():
            return "warning"
        case EventsDropped() | OutputDropped() | HangSuspected() | CheckpointSkipped() | StateRescued():
            return "warning"
        case BadSamples(skipped=skipped):
            return "warning" if skipped else "error"
        case AllocationsReaped(error=error) if error:
            return "error"
        case _:
            return "info"
