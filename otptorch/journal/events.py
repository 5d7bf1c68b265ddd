"""Every kind of line in events.jsonl. docs/journal.md describes them, and a test keeps the two in step."""

from typing import Annotated, ClassVar, Literal

import msgspec

from otptorch.journal.causes import Cause, Party

FORMAT_VERSION = 1

Level = Literal["info", "warning", "error"]
Reason = Literal["normal", "shutdown", "crash", "gave_up"]
Status = Literal["finished", "stopped", "gave_up"]
# For what the fold and the views reckon with. Beyond these a sum may overflow, so the line counts as damaged.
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
        return str(self.__struct_config__.tag)


class RunStarted(Event, tag="run_started"):
    argv: list[str]


class RunFinished(Event, tag="run_finished"):
    status: Status


class ChildStarted(Event, tag="child_started"):
    # A supervisor's budget. With no `within`, restarts count for ever.
    max_restarts: int | None = None
    within: float | None = None


class ChildExited(Event, tag="child_exited"):
    reason: Reason
    cause: Cause | None


class RestartDecided(Event, tag="restart_decided"):
    child: str
    group: list[str]
    restarts: int
    max_restarts: int
    delay: float
    counts: bool


class SupervisorGaveUp(Event, tag="supervisor_gave_up"):
    reason: str
    cause: Cause | None


class StopOverdue(Event, tag="stop_overdue"):
    seconds: float


class ColdStart(Event, tag="cold_start"):
    reason: str


class AllocationWaiting(Event, tag="allocation_waiting"):
    reason: str


class AllocationGranted(Event, tag="allocation_granted"):
    hosts: list[str]
    agents: list[int]
    job: str | None = None


class AllocationReleased(Event, tag="allocation_released"):
    hosts: list[str]


class AllocationsReaped(Event, tag="allocations_reaped"):
    scheduler: str
    tag: str
    count: Count
    error: str = ""


class SpareReady(Event, tag="spare_ready"):
    hosts: list[str]


class SpareTaken(Event, tag="spare_taken"):
    hosts: list[str]


class CodeShipped(Event, tag="code_shipped"):
    folders: list[str]
    bytes: Count


class GpuChecked(Event, tag="gpu_checked"):
    # Free bytes by PCI id.
    free: dict[str, int]
    seconds: float
    skipped: str = ""


class QuorumChanged(Event, tag="quorum_changed"):
    quorum_id: int
    participants: list[int]


class QuorumWaiting(Event, tag="quorum_waiting"):
    participants: list[int]
    min_replicas: int


class StepCommitted(Event, tag="step_committed", gc=False):
    progress: ClassVar[bool] = True
    step: Count
    round: int
    loss: float | None = None
    batches: int | None = None
    thinned: int = 0


class StepSkipped(Event, tag="step_skipped"):
    step: Count
    reason: str


class SyncFailed(Event, tag="sync_failed"):
    error: str
    own: bool


class DataEnded(Event, tag="data_ended"):
    batches: int
    unread: int | None = None


class HealFinished(Event, tag="heal_finished"):
    donor: int
    step: Count
    bytes: Count
    seconds: float
    phases: dict[str, float]
    transport: str | None = None


class StandbyReady(Event, tag="standby_ready"):
    seconds: float


class BufferConnected(Event, tag="buffer_connected"):
    owner: str
    user: str
    transport: str
    port: str | None = None
    reason: str | None = None


class FaultInjected(Event, tag="fault_injected"):
    kind: str


class Incident(Event, tag="incident"):
    culprit: Party
    victims: list[Party]
    cause: Cause
    steps_discarded: Count
    stacks: dict[str, str] = {}


class RankSlow(Event, tag="rank_slow"):
    share: float
    seconds: Seconds


class Logged(Event, tag="logged"):
    progress: ClassVar[bool] = True
    severity: Level
    logger: str
    message: str
    fields: dict[str, str] = {}
    traceback: str = ""
    thinned: int = 0


class DrainStarted(Event, tag="drain_started"):
    seconds: float | None  # JSON has no infinity, so a drain with no limit is read back as None.


class CheckpointSaved(Event, tag="checkpoint_saved"):
    step: Count
    folder: str
    seconds: float


class CheckpointFailed(Event, tag="checkpoint_failed"):
    step: Count
    cause: Cause


class CheckpointRestored(Event, tag="checkpoint_restored"):
    step: Count
    steps_discarded: Count
    phases: dict[str, float] | None = None


class JobFinished(Event, tag="job_finished"):
    status: Status
    step: Count


class EventsDropped(Event, tag="events_dropped"):
    count: Count


class OutputDropped(Event, tag="output_dropped"):
    lines: Count
    where: str


EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()
}


def job_path(event: Event) -> str:
    """The path of the job that a training event belongs to."""
    return event.path if event.replica is None else event.path.rpartition("/replica-")[0]


def level_of(event: Event) -> Level:
    match event:
        case Logged():
            return event.severity
        case SupervisorGaveUp() | Incident() | CheckpointFailed() | ChildExited(reason="crash" | "gave_up"):
            return "error"
        case JobFinished(status="gave_up") | RunFinished(status="gave_up"):
            return "error"
        case StopOverdue() | StepSkipped() | SyncFailed() | RankSlow() | FaultInjected():
            return "warning"
        case EventsDropped() | OutputDropped():
            return "warning"
        case AllocationsReaped(error=error) if error:
            return "error"
        case _:
            return "info"
