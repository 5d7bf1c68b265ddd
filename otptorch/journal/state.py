"""The fold: what a run's events add up to. Every view reads this. Times are seconds since the epoch.

`RunState.apply` takes each event in turn, and hands it to the parts that it concerns: the tree's nodes, the
incidents, and the training job that it belongs to.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from otptorch.journal import events
from otptorch.journal.incidents import IncidentLog, IncidentState, replica_of
from otptorch.journal.jobs import JobState
from otptorch.journal.lock import is_held
from otptorch.journal.nodes import NodeStates
from otptorch.journal.query import parse_time
from otptorch.journal.reader import JournalError, Reader
from otptorch.journal.repeats import RankReport, Repeats

# A host keeps failing if it has this many failures, and this many times the other hosts' mean.
_SUSPECT_FAILURES = 3
_SUSPECT_FACTOR = 3.0
_TAKEOVERS_KEPT = 5


@dataclass
class SlowRank:
    """The sum of one rank's `rank_slow` events."""

    last: events.RankSlow
    # How long it has been watched while slow, and for how much of that the others waited.
    seconds: float = 0.0
    waited: float = 0.0


@dataclass(frozen=True)
class Takeover:
    """One replacement of a detached run's controller."""

    event: events.ControllerReplaced
    at: float
    # The moment of the last controller's last event, and the fault that was injected into it, if any.
    silent_since: float
    injected: str | None


class RunState:
    """One run of a controller. `read_runs` makes them. Moments are seconds since the epoch.

    These attributes are public, as are `end`, `incidents` and `failing_hosts`. Any other may change.

    Attributes:
        run_id: The run's id.
        name: Its root's name.
        status: `"finished"`, `"stopped"`, `"gave_up"`, or None if the journal has no end.
        is_live: Whether its controller was alive when the journal was read.
        started: The moment of its first event.
        jobs: A `JobState` for each training job, by path.
        steps_discarded: The steps lost to all failures and returns to checkpoints.
    """

    def __init__(self, run_id: str = "") -> None:
        self.run_id = run_id
        self.name = ""
        self.argv: list[str] = []
        self.host: str | None = None
        self.status: events.Status | None = None
        self.is_live = False
        # The moments of the first event, of the latest event, and of the latest reading of the journal.
        self.started = 0.0
        self.now = 0.0
        self.read_at = 0.0
        self.nodes = NodeStates()
        self.jobs: dict[str, JobState] = {}
        self.incident_log = IncidentLog()
        # The failure that a supervisor last gave up over, unless the one above it then restarted it.
        self.fatal: IncidentState | None = None
        self.slow: dict[str, SlowRank] = {}
        # For each replica that has been dealt less for being slow, by path: when it was at its slowest.
        self.slowest_paces: dict[str, events.PaceChanged] = {}
        self.hosts: set[str] = set()
        # The latest few. `counts` has their number.
        self.takeovers: deque[Takeover] = deque(maxlen=_TAKEOVERS_KEPT)
        # For the next takeover: the fault that was injected into the controller, and when it last wrote.
        self._controller_fault: str | None = None
        self._previous_moment = 0.0
        self._repeats = Repeats()
        # For each type of event but commits: how many there were, and the last.
        self.counts: Counter[type[events.Event]] = Counter()
        self.last: dict[type[events.Event], events.Event] = {}
        self.steps_discarded = 0
        self.events_dropped = 0
        self.lines_dropped = 0
        # This spares us from taking the path of each commit apart to find its job.
        self._job_by_event_path: dict[str, JobState] = {}

    @property
    def end(self) -> float:
        """The moment of its last event. For a live run, which goes on in silence too, that of the reading."""
        if self.is_live:
            return max(self.now, self.read_at)
        return self.now

    @property
    def seconds(self) -> float:
        return self.end - self.started

    @property
    def incidents(self) -> list[IncidentState]:
        """The latest 1,000, oldest first."""
        return list(self.incident_log.recent)

    def failing_hosts(self) -> list[tuple[str, int]]:
        """The hosts with many more than their share of failures, each with its count, worst first."""
        failures = self.incident_log.failures_by_host
        total = failures.total()
        other_hosts = len(self.hosts | failures.keys()) - 1
        if not other_hosts:
            return []
        failing = []
        for host, count in failures.most_common():
            mean_of_others = (total - count) / other_hosts
            if count >= max(_SUSPECT_FAILURES, _SUSPECT_FACTOR * mean_of_others):
                failing.append((host, count))
        return failing

    def incidents_of(self, job: JobState) -> list[IncidentState]:
        """Those of the latest incidents that befell the job or anything below it."""
        return [each for each in self.incident_log.recent if f"{each.path}/".startswith(f"{job.path}/")]

    def job_of(self, event: events.Event) -> JobState:
        """The job that a training event belongs to. Its first event creates it."""
        job = self._job_by_event_path.get(event.path)
        if job is None:
            path = events.job_path(event)
            if path not in self.jobs:
                self.jobs[path] = JobState(path)
            job = self.jobs[path]
            self._job_by_event_path[event.path] = job
        return job

    def apply(self, event: events.Event) -> None:
        """Takes the run's next event."""
        if isinstance(event, events.StepCommitted):
            # Commits are nearly all of a long journal, so only a step's first has its time parsed.
            job = self.job_of(event)
            if event.step != job.step:
                self._advance_clock(event)
            job.on_step_committed(event, self.now)
            return
        self._previous_moment = self.now
        self._advance_clock(event)
        if isinstance(event, RankReport) and self._repeats.is_repeat(event):
            return
        kind = type(event)
        self.counts[kind] += 1
        self.last[kind] = event
        handler = self._HANDLERS.get(kind)
        if handler:
            handler(self, event)

    def _advance_clock(self, event: events.Event) -> None:
        """Never goes back, because a host's clock that is set back must not make a duration negative."""
        moment = parse_time(event.timestamp)
        if moment is None:
            return
        self.now = max(self.now, moment.timestamp())
        if not self.started:
            self.started = self.now

    def _needs_quorum(self, job: JobState) -> bool:
        """False for a plain script, which has no Lighthouse."""
        return f"{job.path}/lighthouse" in self.nodes or job.quorum_id > 0

    def _run_started(self, event: events.RunStarted) -> None:
        self.name = event.path
        self.argv = event.argv
        self.host = event.host

    def _controller_replaced(self, event: events.ControllerReplaced) -> None:
        self.host = event.host
        self.takeovers.append(Takeover(event, self.now, self._previous_moment, self._controller_fault))
        self._controller_fault = None
        self._repeats.on_takeover()
        for job in self.jobs.values():
            job.on_takeover(self.now)

    def _fault_injected(self, event: events.FaultInjected) -> None:
        if event.kind.startswith("controller"):
            self._controller_fault = event.kind
        self.incident_log.on_fault_injected(event)

    def _run_finished(self, event: events.RunFinished) -> None:
        self.status = event.status

    def _child_started(self, event: events.ChildStarted) -> None:
        self.name = self.name or event.path.partition("/")[0]
        self.nodes.on_child_started(event, self.now)
        self.incident_log.on_child_started(event, self.now)
        self._repeats.on_child_started(event.path)
        if event.host:
            self.hosts.add(event.host)
        replica = replica_of(event)
        if replica is None:
            return
        job = self.job_of(event)
        if event.rank is None:
            job.on_replica_started(replica, self.now)
        else:
            job.on_rank_started(replica, self.now, needs_quorum=self._needs_quorum(job))

    def _child_exited(self, event: events.ChildExited) -> None:
        """One failure shows in several events. The job is told only of the one that opens its incident."""
        self.nodes.on_child_exited(event, self.now)
        replica = replica_of(event)
        if event.reason in ("crash", "gave_up"):
            known = self.incident_log.count
            incident = self.incident_log.on_child_failed(event, self.now)
            if incident and incident.number > known:
                self._tell_job_of_failure(event, incident)
        elif event.rank is None and replica is not None:
            self.job_of(event).on_replica_stopped(replica, self.now, was_told_to=event.reason == "shutdown")

    def _incident(self, event: events.Incident) -> None:
        self.steps_discarded += event.steps_discarded
        known = self.incident_log.count
        incident = self.incident_log.on_incident(event, self.now)
        if incident.number > known:
            self._tell_job_of_failure(event, incident)

    def _tell_job_of_failure(self, event: events.Event, incident: IncidentState) -> None:
        """A failure outside a replica concerns a job only if it is that job's own child: its Lighthouse."""
        if replica_of(event) is None:
            job = self.jobs.get(event.path.rpartition("/")[0])
        else:
            job = self.job_of(event)
        if job:
            job.on_failure(incident, needs_quorum=self._needs_quorum(job))

    def _restart_decided(self, event: events.RestartDecided) -> None:
        """If the restart answers the failure that a supervisor gave up over, the run has survived that."""
        self.nodes.on_restart_decided(event, self.now)
        self.incident_log.on_restart_decided(event, self.now)
        if self.fatal and self.fatal.decisions[-1] is event:
            self.fatal = None

    def _gave_up(self, event: events.SupervisorGaveUp) -> None:
        self.fatal = self.incident_log.on_gave_up(event, self.now)

    def _allocation_waiting(self, event: events.AllocationWaiting) -> None:
        self.nodes[event.path].waiting_for = event.reason
        if event.replica is not None:
            self.job_of(event).on_allocation_waiting(event.replica, self.now)

    def _allocation_granted(self, event: events.AllocationGranted) -> None:
        node = self.nodes[event.path]
        node.hosts = event.hosts
        node.waiting_for = ""
        self.hosts.update(event.hosts)
        if event.replica is not None:
            self.job_of(event).on_allocation_granted(event.replica, event.hosts, self.now)

    def _restored(self, event: events.Restored) -> None:
        self.steps_discarded += event.steps_discarded
        self.job_of(event).on_restored(event)

    def _saved(self, event: events.CheckpointSaved) -> None:
        self.job_of(event).saved_step = event.step

    def _rank_slow(self, event: events.RankSlow) -> None:
        slow_rank = self.slow.setdefault(event.path, SlowRank(event))
        slow_rank.last = event
        slow_rank.seconds += event.seconds
        slow_rank.waited += event.seconds * event.share

    def _pace_changed(self, event: events.PaceChanged) -> None:
        """Keeps each replica's slowest pace. A slowness of 1 is the typical pace, and is not kept."""
        before = self.slowest_paces.get(event.path)
        slowest = before.slowness if before else 1
        if event.slowness > slowest:
            self.slowest_paces[event.path] = event

    def _events_dropped(self, event: events.EventsDropped) -> None:
        self.events_dropped += event.count

    def _output_dropped(self, event: events.OutputDropped) -> None:
        # Lines that only the console missed are still in the output files.
        if event.where != "console":
            self.lines_dropped += event.lines

    # This is a table, because a `match` would try each case in turn for every one of millions of events.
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
        events.SnapshotRestored: _restored,
        events.CheckpointSaved: _saved,
        events.RankSlow: _rank_slow,
        events.PaceChanged: _pace_changed,
        events.EventsDropped: _events_dropped,
        events.OutputDropped: _output_dropped,
        events.FaultInjected: _fault_injected,
        events.ControllerReplaced: _controller_replaced,
        events.QuorumChanged: lambda run, event: run.job_of(event).on_quorum_changed(event, run.now),
        events.HealFinished: lambda run, event: run.job_of(event).on_heal_finished(event, run.now),
        events.NumbersLogged: lambda run, event: run.job_of(event).on_numbers_logged(event, run.now),
        events.BadSamples: lambda run, event: run.job_of(event).bad_samples.append(event),
        events.JobFinished: lambda run, event: run.job_of(event).on_job_finished(event, run.now),
    }


class History:
    """All the runs of one folder, kept up to date by `refresh`."""

    def __init__(self, reader: Reader) -> None:
        self.folder = reader.folder
        self._reader = reader
        self._runs: dict[str, RunState] = {}

    def refresh(self) -> list[RunState]:
        """Read what is new. Returns the runs, oldest first."""
        is_live = is_held(self.folder)
        read_at = time.time()
        run = None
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
            for job in run.jobs.values():
                for timeline in job.replicas.values():
                    # A replica that is still away costs time even while no event says so.
                    timeline.charge_until(max(run.end, timeline.since))
        return runs


def read_runs(run_dir: str | os.PathLike[str]) -> list[RunState]:
    """What each run in the folder `run_dir` adds up to, oldest first.

    A damaged line is skipped, with a warning.

    Args:
        run_dir: The run folder.

    Raises:
        JournalError: The folder has no journal that can be read.

    Example:
        ```python
        run = read_runs("runs/llama")[-1]
        print(run.status, [incident.cost for incident in run.incidents])
        ```
    """
    return History(Reader(run_dir)).refresh()
