"""The fold: what a run's events add up to. Every view reads this."""

from dataclasses import dataclass, field
from datetime import datetime

from otptorch.journal import events


@dataclass
class JobState:
    participants: list[int] = field(default_factory=list)
    step: int = 0
    first_step: int = 0
    first_loss: float | None = None
    last_loss: float | None = None
    # How many replicas have committed `step`, and the losses that they reported for it.
    commits: int = 0
    losses: dict[int | None, float] = field(default_factory=dict)

    @property
    def loss(self) -> float | None:
        return sum(self.losses.values()) / len(self.losses) if self.losses else None


@dataclass
class RunState:
    started: datetime | None = None
    now: datetime | None = None
    status: events.Status | None = None
    jobs: dict[str, JobState] = field(default_factory=dict)
    incidents: int = 0
    restarts: int = 0
    heals: int = 0
    steps_discarded: int = 0

    @property
    def seconds(self) -> float:
        return (self.now - self.started).total_seconds() if self.now and self.started else 0.0

    def job_of(self, event: events.Event) -> JobState:
        """The job that a training event belongs to."""
        path = event.path if event.replica is None else event.path.rpartition("/replica-")[0]
        return self.jobs.setdefault(path, JobState())

    def apply(self, event: events.Event) -> None:
        self.now = datetime.fromisoformat(event.timestamp)
        self.started = self.started or self.now
        match event:
            case events.QuorumChanged():
                self.job_of(event).participants = event.participants
            case events.StepCommitted():
                job = self.job_of(event)
                if event.step != job.step:
                    job.step, job.commits, job.losses = event.step, 0, {}
                job.commits += 1
                if event.loss is not None:
                    job.losses[event.replica] = event.loss
                    job.last_loss = job.loss
                    job.first_step = job.first_step or job.step
                    job.first_loss = job.loss if job.step == job.first_step else job.first_loss
            case events.Incident():
                self.incidents += 1
                self.steps_discarded += event.steps_discarded
            case events.CheckpointRestored():
                self.steps_discarded += event.steps_discarded
            case events.RestartDecided():
                self.restarts += 1
            case events.HealFinished():
                self.heals += 1
            case events.RunFinished():
                self.status = event.status
