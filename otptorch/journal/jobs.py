"""The fold's picture of a training job: its quorum, its loss, and where each replica's time went.

A replica's time first counts as whatever its timeline (replicas.py) says. Some training turns out later to
have been wasted, and is then moved: to `stalled` if a round took far too long, and to `redone` if the job
went back to a checkpoint. Moving never changes the total.

Commits do not come in the order of their steps. Replicas report over separate links, and a controller that
takes a run over journals what it has missed replica by replica. So `step` goes back only if the job has: to a
checkpoint, or to its start. Any other commit of an earlier step is *late*. It changes nothing, so that step's
loss is the mean over the replicas that were in time.
"""

import math
from collections import defaultdict, deque

from otptorch.journal import events
from otptorch.journal.causes import Hung
from otptorch.journal.incidents import IncidentState
from otptorch.journal.loss import LoggedSeries, LossHistory, Point
from otptorch.journal.replicas import Activity, Departure, ReplicaTimeline, Span
from otptorch.journal.rounds import FirstCommit, LateRound, Rounds

# These two bound the memory of a long run: its latest bad batches, and the names that it logs.
_BAD_SAMPLES_KEPT = 100
_MOST_NAMES = 256
# A replica counts in the job's headcount during these activities.
_PRESENT = ("training", "stalled", "healing")


class JobState:
    """One training job, as far as its events have told. `RunState.jobs` has them by path.

    These attributes are public, as are `loss`, `goodput` and `seconds`. Any other may change.

    Attributes:
        step: The last committed step.
        participants: The replicas in the latest quorum.

    Example:
        ```python
        run = read_runs("runs/llama")[-1]
        job = run.jobs["llama"]
        print(job.step, job.loss, job.goodput(run.end))
        ```
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self.status: events.Status | None = None
        self.participants: list[int] = []
        self.quorum_id = 0
        # The last committed step, how many replicas have committed it, and when the first did.
        self.step = 0
        self.commits = 0
        self.committed_at: float | None = None
        self.saved_step: int | None = None
        self.losses = LossHistory()
        # What `replica.log` was given, by name.
        self.numbers: dict[str, LoggedSeries] = {}
        # How many samples the job has trained on, if it reads through `replica.loader`.
        self.samples: int | None = None
        # Steps that had been committed, and that a return to a checkpoint undid.
        self.steps_redone = 0
        self.bad_samples: deque[events.BadSamples] = deque(maxlen=_BAD_SAMPLES_KEPT)
        self.replicas: dict[int, ReplicaTimeline] = {}
        # Each moment when the number of replicas that train changed, with the new number.
        self.headcount: list[tuple[float, int]] = []
        # The start and end of each time that healthy replicas stood still.
        self.stalls: list[tuple[float, float]] = []
        # How long the job had stood still when it was stopped.
        self.stuck_for = 0.0
        # Time counts towards goodput only from this moment, when the first replica began to train.
        self.trained_from: float | None = None
        # The replicas' time by activity, without the activities that they are in now.
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._rounds = Rounds()
        # The incident that pays for a stall in the round under way.
        self._disturbed_by: IncidentState | None = None
        # The latest failure of a replica, which pays for a return to a checkpoint.
        self._last_incident: IncidentState | None = None
        # The last step that each replica has committed, and the replicas that have started since `step` did.
        self._replica_steps: dict[int, int] = {}
        self._started_since: set[int] = set()

    @property
    def loss(self) -> float | None:
        """The replicas' mean, at the latest step for which any gave one. None if none has."""
        return self.losses.latest

    @property
    def pace(self) -> float | None:
        """The seconds that a step takes when nothing is wrong."""
        return self._rounds.pace

    def curve(self) -> list[Point]:
        """The moment, the step and the loss, from the first step to the latest."""
        return self.losses.points(self.committed_at, self.step)

    def seconds(self, now: float) -> dict[str, float]:
        """The replicas' time by activity, from when the job first trained until `now`, such as `run.end`."""
        totals: dict[str, float] = dict(self._seconds)
        for timeline in self.replicas.values():
            current = self._counted_seconds(timeline.since, now)
            totals[timeline.activity] = totals.get(timeline.activity, 0.0) + current
        overdue = self.overdue(now)
        if overdue:
            cost = overdue * self._survivors(self.committed_at or 0.0)
            totals["training"] -= cost
            totals["stalled"] = totals.get("stalled", 0) + cost
        return {name: seconds for name, seconds in totals.items() if name != "stopped" and seconds > 0}

    def goodput(self, now: float) -> float | None:
        """The share of `seconds(now)` that went into steps that were kept. None until it has trained."""
        seconds = self.seconds(now)
        if not seconds:
            return None
        return seconds.get("training", 0.0) / sum(seconds.values())

    def overdue(self, now: float) -> float:
        """How long the job has been standing still, if its next sync is very late. Otherwise 0."""
        began = self.committed_at
        if began is None or not self._survivors(began):
            return 0.0
        return self._rounds.overdue(now - began)

    def on_rank_started(self, replica: int, now: float, *, needs_quorum: bool) -> None:
        """A rank has started. Its replica is now setting up, unless it is a plain script's, which trains."""
        timeline = self._timeline(replica, now)
        self._started_since.add(replica)
        if not needs_quorum and timeline.activity != "training":
            # A plain script reports no quorum, so it counts as training as soon as it runs.
            self._resume_training(timeline, now)
        elif timeline.activity in ("restarting", "queued"):
            if timeline.incident:
                self._switch(timeline, "joining", now)
            else:
                self._switch(timeline, "starting", now)

    def on_replica_started(self, replica: int, now: float) -> None:
        """A replica's supervisor, or its group of ranks, has started. That may revive an ended job."""
        timeline = self._timeline(replica, now)
        self.status = None
        if timeline.activity == "stopped":
            timeline.incident = None
            self._switch(timeline, "restarting", now)

    def on_allocation_waiting(self, replica: int, now: float) -> None:
        timeline = self._timeline(replica, now)
        if timeline.activity in ("starting", "restarting"):
            self._switch(timeline, "queued", now)

    def on_allocation_granted(self, replica: int, hosts: list[str], now: float) -> None:
        timeline = self._timeline(replica, now)
        activity: Activity = "starting"
        if timeline.incident:
            timeline.incident.new_hosts = hosts
            activity = "restarting"
        if timeline.activity == "queued":
            self._switch(timeline, activity, now)

    def on_quorum_changed(self, event: events.QuorumChanged, now: float) -> None:
        """Those that have left lose their work since the last commit, and newcomers begin to train."""
        before = set(self.participants)
        after = set(event.participants)
        self.participants = event.participants
        self.quorum_id = event.quorum_id
        self._rounds.is_disturbed = True
        for replica in before - after:
            timeline = self._timeline(replica, now)
            if timeline.activity == "training":
                self._leave_quorum(timeline, now, kept_until=self.committed_at or 0.0)
        for replica in after - before:
            timeline = self._timeline(replica, now)
            if timeline.activity != "training":
                self._resume_training(timeline, now)

    def on_failure(self, incident: IncidentState, *, needs_quorum: bool) -> None:
        """Takes a new incident of one of the job's replicas, or of its Lighthouse."""
        self._rounds.is_disturbed = True
        self._disturbed_by = incident
        incident.step = self.step
        replica = incident.culprit.replica
        if replica is None:
            return
        self._last_incident = incident
        self.participants = [other for other in self.participants if other != replica]
        timeline = self._timeline(replica, incident.at)
        if timeline.activity == "training":
            self._leave_quorum(timeline, incident.at, self._kept_until(incident, needs_quorum=needs_quorum))

        departure = timeline.departure
        if departure:
            timeline.departure = None
            incident.at = departure.at
            incident.step = departure.step
            incident.stall = departure.stall
            incident.add_lost_time("discarded", departure.discarded_seconds)
            incident.add_cost(departure.stall_cost)
        else:
            # It was not training, so it has failed on its way in, perhaps from an earlier failure.
            self._switch(timeline, "restarting", incident.at)
            if timeline.incident:
                timeline.incident.overtaken_by = incident.number
        timeline.incident = incident

    def on_replica_stopped(self, replica: int, now: float, *, was_told_to: bool) -> None:
        """A replica has ended without failing: by itself, or because it `was_told_to`."""
        timeline = self._timeline(replica, now)
        if was_told_to and timeline.activity == "training":
            stall = self.overdue(now)
            if stall:
                # The round that it was stuck in never ended, so no commit will count this stall.
                self._switch(timeline, "stalled", now - stall)
                self.stuck_for = stall
        self._switch(timeline, "stopped", now)
        timeline.incident = None
        timeline.departure = None

    def on_heal_finished(self, event: events.HealFinished, now: float) -> None:
        """A heal is told only once it is over, so its span is entered after the fact."""
        timeline = self._timeline(event.replica or 0, now)
        if timeline.activity not in ("training", "joining", "starting"):
            return
        began = now - event.seconds
        if timeline.incident and timeline.incident.heal:
            # That recovery has had its heal already. This time a live replica has only fallen behind.
            timeline.incident = None
        elif timeline.activity == "training" and not timeline.has_committed:
            # It entered a quorum in order to heal at a sync, so all its time in there was healing.
            began = timeline.since
        self._switch(timeline, "healing", began)
        self._resume_training(timeline, now)
        if timeline.incident:
            timeline.incident.heal = event

    def on_restored(self, event: events.Restored) -> None:
        """The job has gone back to a checkpoint or a snapshot. The steps since then count as `redone`."""
        redone = event.steps_discarded * (self.pace or 0.0) * len(self.replicas)
        self._move_from_training("redone", redone)
        self.steps_redone += event.steps_discarded
        incident = self._last_incident
        if incident:
            incident.restored = event
            incident.add_discarded_steps(event.steps_discarded)
            incident.add_cost(redone)
        self.losses.close_step(self.committed_at or 0.0, self.step)
        self.step = event.step
        self.commits = 0
        self._forget_steps()

    def on_takeover(self, now: float) -> None:
        """A new controller has the run, and will now journal the commits that it has missed."""
        if self.committed_at is not None:
            self._rounds.on_takeover(now, FirstCommit(self.committed_at, self.step))

    def on_step_committed(self, event: events.StepCommitted, now: float) -> None:
        """Takes one replica's commit. Nearly all events are these, so the usual case does little."""
        replica = event.replica or 0
        step = event.step
        if step > self.step:
            self._advance(step, now)
        elif step < self.step:
            if not self._has_gone_back(replica, step):
                return
            self._forget_steps()
            self._advance(step, now)
        elif self._rounds.is_catching_up and self._replica_steps.get(replica) == step:
            return  # The earlier controller has journalled this commit too.
        self._replica_steps[replica] = step
        self.commits += 1
        if event.samples is not None:
            self.samples = event.samples
        if event.loss is not None:
            self.losses.add(step, event.loss)
        timeline = self.replicas.get(replica)
        if timeline and not timeline.has_committed and timeline.activity == "training":
            timeline.has_committed = True

    def on_numbers_logged(self, event: events.NumbersLogged, now: float) -> None:
        """Adds each number to its series, unless that is past this step already."""
        for name, value in event.numbers.items():
            if name not in self.numbers and len(self.numbers) < _MOST_NAMES:
                self.numbers[name] = LoggedSeries()
            series = self.numbers.get(name)
            if series is None or event.step < series.step:
                continue
            if self._rounds.is_catching_up and event.step == series.step:
                continue  # The earlier controller has journalled it too.
            series.add(now, event.step, math.nan if value is None else value)

    def on_job_finished(self, event: events.JobFinished, now: float) -> None:
        self.status = event.status
        # A large job's journal is thinned, and may lack its last commits.
        self.step = max(self.step, event.step)
        for replica in self.replicas:
            self.on_replica_stopped(replica, now, was_told_to=event.status != "finished")

    def _timeline(self, replica: int, now: float) -> ReplicaTimeline:
        if replica not in self.replicas:
            self.replicas[replica] = ReplicaTimeline(now)
        return self.replicas[replica]

    def _kept_until(self, incident: IncidentState, *, needs_quorum: bool) -> float:
        """The moment up to which the failed replica's work was of use."""
        if needs_quorum:
            return self.committed_at or 0.0
        # A plain script reports no steps, so all that we know to be lost is the length of a hang.
        if isinstance(incident.cause, Hung):
            return incident.at - incident.cause.seconds
        return incident.at

    def _has_gone_back(self, replica: int, step: int) -> bool:
        """Whether a commit of a step before the job's shows that training has begun anew, or is just late."""
        if replica in self._started_since:
            return True  # It would have healed to the job's step, had any replica still had that.
        if self._rounds.is_catching_up:
            return False
        # A live replica repeats a step of its own only if its script has begun to train again.
        return step <= self._replica_steps.get(replica, -1)

    def _forget_steps(self) -> None:
        """The job has gone back, so the steps that it now repeats must not be taken for late ones."""
        self._replica_steps.clear()
        self._rounds.stop_catching_up()
        for series in self.numbers.values():
            series.step = -1

    def _advance(self, step: int, now: float) -> None:
        """Moves the job to another step, at that step's first commit."""
        if self.committed_at is not None and step > self.step:
            stall = self._rounds.judge(FirstCommit(self.committed_at, self.step), FirstCommit(now, step))
            if stall:
                self._charge_stall(stall, now)
        self.losses.close_step(self.committed_at or 0.0, self.step)
        self.step = step
        self.commits = 0
        self.committed_at = now
        self.stuck_for = 0.0
        self._started_since.clear()
        if not self._rounds.is_catching_up:
            self._rounds.is_disturbed = False
            self._disturbed_by = None

    def _survivors(self, began: float) -> int:
        """How many replicas have been training ever since the moment `began`."""
        return sum(each.activity == "training" and each.since <= began for each in self.replicas.values())

    def _charge_stall(self, stall: LateRound, now: float) -> None:
        """Counts the survivors' wait against the failure that caused it, whether or not that is told yet."""
        survivors = self._survivors(stall.began)
        if not survivors:
            return
        cost = stall.seconds * survivors
        self.stalls.append((now - stall.seconds, now))
        self._move_from_training("stalled", cost)
        departures = [each.departure for each in self.replicas.values() if each.departure]
        if departures:
            departures[0].stall += stall.seconds
            departures[0].stall_cost += cost
        elif self._disturbed_by:
            self._disturbed_by.stall += stall.seconds
            self._disturbed_by.add_cost(cost)

    def _move_from_training(self, activity: str, seconds: float) -> None:
        self._seconds["training"] -= seconds
        self._seconds[activity] += seconds

    def _leave_quorum(self, timeline: ReplicaTimeline, now: float, kept_until: float) -> None:
        """A replica stops training. What it has done since the moment `kept_until` is discarded."""
        timeline.incident = None
        discarded_from = min(max(timeline.since, kept_until), now)
        self._switch(timeline, "discarded", discarded_from, noticed_at=now)
        self._switch(timeline, "restarting", now)
        timeline.departure = Departure(now, self.step, now - discarded_from)
        timeline.has_committed = False

    def _resume_training(self, timeline: ReplicaTimeline, now: float) -> None:
        if self.trained_from is None:
            self.trained_from = now
        self._switch(timeline, "training", now)
        timeline.departure = None
        if timeline.incident:
            timeline.incident.recovered_at = now
            # The others may wait for its heal or its first step, and that is a cost of its failure too.
            self._disturbed_by = self._disturbed_by or timeline.incident

    def _switch(
        self, timeline: ReplicaTimeline, activity: Activity, at: float, noticed_at: float | None = None
    ) -> None:
        """Ends the current activity at `at`. The headcount changes then too, or else at `noticed_at`."""
        at = max(at, timeline.since)
        if at > timeline.since:
            timeline.spans.append(Span(timeline.since, at, timeline.activity))
            self._seconds[timeline.activity] += self._counted_seconds(timeline.since, at)
        timeline.charge_until(at)

        change = int(activity in _PRESENT) - int(timeline.activity in _PRESENT)
        if change:
            present = 0
            if self.headcount:
                _, present = self.headcount[-1]
            self.headcount.append((noticed_at or at, present + change))
        timeline.activity = activity
        timeline.since = at
        timeline.charged = 0.0

    def _counted_seconds(self, start: float, end: float) -> float:
        """The part of that time which came after the job first trained."""
        if self.trained_from is None:
            return 0.0
        return max(0.0, end - max(start, self.trained_from))
