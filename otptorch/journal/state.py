"""The fold: what a run's events add up to. Every view reads this. Times are seconds since the epoch."""

import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from otptorch.journal import events
from otptorch.journal.jobs import JobState
from otptorch.journal.lock import is_held
from otptorch.journal.nodes import Nodes
from otptorch.journal.query import parse_time
from otptorch.journal.reader import JournalError, Reader
from otptorch.journal.stories import Stories, Story, replica_of

# A host keeps failing if it has this many failures, and this many times the other hosts' mean.
_SUSPECT_FAILURES, _SUSPECT_FACTOR = 3, 3.0


@dataclass
class Slowness:
    last: events.RankSlow
    # How long it has been watched while slow, and for how much of that the others waited.
    seconds: float = 0.0
    waited: float = 0.0


class RunState:
    """One run of a controller, from `apply` of each of its events.

    Only the attributes that docs/inspection.md lists are public, here and in its jobs and incidents.
    """

    def __init__(self, run_id: str = "") -> None:
        self.run_id = run_id
        self.name = ""
        self.argv: list[str] = []
        self.host: str | None = None
        self.status: events.Status | None = None
        # Whether its controller was alive when the journal was last read.
        self.is_live = False
        # `now` is the time of its latest event.
        self.started = self.now = self.read_at = 0.0
        self.nodes = Nodes()
        self.jobs: dict[str, JobState] = {}
        self.stories = Stories()
        # The failure that its root, or failing that any supervisor, last gave up over.
        self.fatal: Story | None = None
        self.slow: dict[str, Slowness] = {}
        self.hosts: set[str] = set()
        # How many there were of each type of event but commits, and the last.
        self.counts: Counter[type[events.Event]] = Counter()
        self.last: dict[type[events.Event], events.Event] = {}
        self.steps_discarded = self.events_dropped = self.lines_dropped = 0
        self._job_by_path: dict[str, JobState] = {}

    @property
    def end(self) -> float:
        """How far the run is known to have got. A live one goes on while its journal is silent."""
        return max(self.now, self.read_at) if self.is_live else self.now

    @property
    def seconds(self) -> float:
        return self.end - self.started

    @property
    def incidents(self) -> list[Story]:
        """The latest 1,000, oldest first."""
        return list(self.stories.recent)

    def failing_hosts(self) -> list[tuple[str, int]]:
        """Those with many more than their share of failures, worst first."""
        failures = self.stories.hosts
        total, others = failures.total(), len(self.hosts | failures.keys()) - 1
        return [
            (host, count)
            for host, count in failures.most_common()
            if others and count >= max(_SUSPECT_FAILURES, _SUSPECT_FACTOR * (total - count) / others)
        ]

    def incidents_of(self, job: JobState) -> list[Story]:
        return [story for story in self.stories.recent if f"{story.path}/".startswith(f"{job.path}/")]

    def job_of(self, event: events.Event) -> JobState:
        if not (job := self._job_by_path.get(event.path)):
            path = events.job_path(event)
            job = self._job_by_path[event.path] = self.jobs.get(path) or JobState(path)
            self.jobs[path] = job
        return job

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.StepCommitted):  # Nearly all of a long journal, so it takes a short way.
            job = self._job_by_path.get(event.path) or self.job_of(event)
            if event.step != job.step:
                self._tick(event)
            job.committed(event, self.now)
            return
        self._tick(event)
        kind = type(event)
        self.counts[kind] += 1
        self.last[kind] = event
        if handler := self._HANDLERS.get(kind):
            handler(self, event)

    def _tick(self, event: events.Event) -> None:
        moment = parse_time(event.timestamp)
        # A clock that is set back must not make a duration negative.
        if moment and (now := moment.timestamp()) > self.now:
            self.now, self.started = now, self.started or now

    def _needs_quorum(self, job: JobState) -> bool:
        return f"{job.path}/lighthouse" in self.nodes or job.quorum_id > 0

    def _run_started(self, event: events.RunStarted) -> None:
        self.name, self.argv, self.host = event.path, event.argv, event.host

    def _run_finished(self, event: events.RunFinished) -> None:
        self.status = event.status

    def _child_started(self, event: events.ChildStarted) -> None:
        self.name = self.name or event.path.partition("/")[0]
        self.nodes.started(event, self.now)
        self.stories.started(event, self.now)
        if event.host:
            self.hosts.add(event.host)
        if (replica := replica_of(event)) is not None:
            job = self.job_of(event)
            if event.rank is None:
                job.replica_started(replica, self.now)
            else:
                job.rank_started(replica, self.now, needs_quorum=self._needs_quorum(job))

    def _child_exited(self, event: events.ChildExited) -> None:
        self.nodes.exited(event, self.now)
        if event.reason in ("crash", "gave_up"):
            before = self.stories.count
            if (story := self.stories.failed(event, self.now)) and story.number > before:
                self._failed(event, story)
        elif event.rank is None and (replica := replica_of(event)) is not None:
            self.job_of(event).stopped(replica, self.now, is_told_to=event.reason == "shutdown")

    def _incident(self, event: events.Incident) -> None:
        self.steps_discarded += event.steps_discarded
        before = self.stories.count
        if (story := self.stories.incident(event, self.now)).number > before:
            self._failed(event, story)

    def _failed(self, event: events.Event, story: Story) -> None:
        job = (
            self.jobs.get(event.path.rpartition("/")[0]) if replica_of(event) is None else self.job_of(event)
        )
        if job:
            job.failed(story, needs_quorum=self._needs_quorum(job))

    def _restart_decided(self, event: events.RestartDecided) -> None:
        self.nodes.restarting(event, self.now)
        self.stories.restarting(event, self.now)
        if self.fatal and self.fatal.decisions[-1] is event:
            self.fatal = None

    def _gave_up(self, event: events.SupervisorGaveUp) -> None:
        self.fatal = self.stories.gave_up(event, self.now)

    def _allocation_waiting(self, event: events.AllocationWaiting) -> None:
        self.nodes[event.path].waiting_for = event.reason
        if event.replica is not None:
            self.job_of(event).queued(event.replica, self.now)

    def _allocation_granted(self, event: events.AllocationGranted) -> None:
        node = self.nodes[event.path]
        node.hosts, node.waiting_for = event.hosts, ""
        self.hosts.update(event.hosts)
        if event.replica is not None:
            self.job_of(event).granted(event.replica, event.hosts, self.now)

    def _restored(self, event: events.CheckpointRestored) -> None:
        self.steps_discarded += event.steps_discarded
        self.job_of(event).restored(event)

    def _saved(self, event: events.CheckpointSaved) -> None:
        self.job_of(event).saved_step = event.step

    def _rank_slow(self, event: events.RankSlow) -> None:
        slowness = self.slow.setdefault(event.path, Slowness(event))
        slowness.last = event
        slowness.seconds += event.seconds
        slowness.waited += event.seconds * event.share

    def _events_dropped(self, event: events.EventsDropped) -> None:
        self.events_dropped += event.count

    def _output_dropped(self, event: events.OutputDropped) -> None:
        self.lines_dropped += event.lines if event.where != "console" else 0

    # A table, because a `match` would try each case in turn for every one of millions of events.
    _HANDLERS: ClassVar[dict[type[events.Event], Callable[["RunState", Any], None]]] = {
        events.RunStarted: _run_started,
        events.RunFinished: _run_finished,
        events.ChildStarted: _child_started,
        events.ChildExited: _child_exited,
        events.Incident: _incident,
        events.RestartDecided: _restart_decided,
        events.SupervisorGaveUp: _gave_up,
        events.AllocationWaiting: _allocation_waiting,
        events.AllocationGranted: _allocation_granted,
        events.CheckpointRestored: _restored,
        events.CheckpointSaved: _saved,
        events.RankSlow: _rank_slow,
        events.EventsDropped: _events_dropped,
        events.OutputDropped: _output_dropped,
        events.FaultInjected: lambda run, event: run.stories.fault(event),
        events.QuorumChanged: lambda run, event: run.job_of(event).quorum(event, run.now),
        events.HealFinished: lambda run, event: run.job_of(event).healed(event, run.now),
        events.JobFinished: lambda run, event: run.job_of(event).finished(event, run.now),
    }


class History:
    """All the runs of one folder, kept up to date by `refresh`."""

    def __init__(self, reader: Reader) -> None:
        self.folder = reader.folder
        self._reader = reader
        self._runs: dict[str, RunState] = {}

    def refresh(self) -> list[RunState]:
        """Read what is new. Returns the runs, oldest first."""
        is_live, read_at, run = is_held(self.folder), time.time(), None
        for event in self._reader.read():
            if run is None or event.run_id != run.run_id:
                run = self._runs.get(event.run_id) or RunState(event.run_id)
                self._runs[event.run_id] = run
            run.apply(event)
        runs = list(self._runs.values())
        if not runs:
            raise JournalError(
                f"The journal in {self.folder} has no events that can be read. It must have a JSON "
                "object on each line, as otptorch wrote it."
            )
        for run in runs:
            run.is_live = is_live and run is runs[-1] and run.status is None
            run.read_at = read_at
            for lane in (lane for job in run.jobs.values() for lane in job.lanes.values()):
                lane.charge_until(max(run.end, lane.since))  # An outage costs while it goes on.
        return runs


def read_runs(run_dir: str | os.PathLike[str]) -> list[RunState]:
    """What each run in the folder adds up to, oldest first. A damaged line is a warning."""
    return History(Reader(run_dir)).refresh()
