"""Every kind of line in events.jsonl. docs/journal.md describes them, and a test keeps the two in step."""

from typing import ClassVar, Literal

import msgspec

from otptorch.journal.causes import Cause, Party

FORMAT_VERSION = 1

Level = Literal["info", "warning", "error"]
Reason = Literal["normal", "shutdown", "crash", "gave_up"]
Status = Literal["finished", "stopped", "gave_up"]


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
    count: int
    error: str = ""


class SpareReady(Event, tag="spare_ready"):
    hosts: list[str]


class SpareTaken(Event, tag="spare_taken"):
    hosts: list[str]


class CodeShipped(Event, tag="code_shipped"):
    folders: list[str]
    bytes: int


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
    step: int
    round: int
    loss: float | None = None
    batches: int | None = None
    thinned: int = 0


class StepSkipped(Event, tag="step_skipped"):
    step: int
    reason: str


class DataEnded(Event, tag="data_ended"):
    batches: int
    unread: int | None = None


class HealFinished(Event, tag="heal_finished"):
    donor: int
    step: int
    bytes: int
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
    steps_discarded: int
    stacks: dict[str, str] = {}


class RankSlow(Event, tag="rank_slow"):
    share: float
    seconds: float


class Logged(Event, tag="logged"):
    progress: ClassVar[bool] = True
    severity: Level
    logger: str
    message: str
    fields: dict[str, str] = {}
    traceback: str = ""
    thinned: int = 0


class DrainStarted(Event, tag="drain_started"):
    seconds: float


class CheckpointSaved(Event, tag="checkpoint_saved"):
    step: int
    folder: str
    seconds: float


class CheckpointFailed(Event, tag="checkpoint_failed"):
    step: int
    cause: Cause


class CheckpointRestored(Event, tag="checkpoint_restored"):
    step: int
    steps_discarded: int
    phases: dict[str, float] | None = None


class JobFinished(Event, tag="job_finished"):
    status: Status
    step: int


class EventsDropped(Event, tag="events_dropped"):
    count: int


class OutputDropped(Event, tag="output_dropped"):
    lines: int
    where: str


EVENT_TYPES: dict[str, type[Event]] = {
    str(kind.__struct_config__.tag): kind for kind in Event.__subclasses__()
}


def level_of(event: Event) -> Level:
    match event:
        case Logged():
            return event.severity
        case SupervisorGaveUp() | Incident() | CheckpointFailed() | ChildExited(reason="crash" | "gave_up"):
            return "error"
        case JobFinished(status="gave_up") | RunFinished(status="gave_up"):
            return "error"
        case StopOverdue() | StepSkipped() | RankSlow() | FaultInjected() | EventsDropped() | OutputDropped():
            return "warning"
        case AllocationsReaped(error=error) if error:
            return "error"
        case _:
            return "info"
