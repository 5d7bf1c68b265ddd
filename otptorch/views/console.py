"""The live console: progress, a line for each failure and recovery, and a closing summary."""

import math
import shlex
import sys

from otptorch.journal import events
from otptorch.journal.causes import Party, Preempted
from otptorch.journal.state import RunState
from otptorch.views.lines import LEVEL_TONES, Line, Tone, render, wants_colour
from otptorch.views.summary import loss_change, slow_one
from otptorch.views.terminal import Terminal
from otptorch.views.words import count, size

_PROGRESS_SECONDS = 1.0


def _replicas(numbers: list[int]) -> str:
    return ", ".join(map(str, numbers)) if len(numbers) <= 12 else count(len(numbers), "replica")


def _who(event: events.Event) -> str:
    return event.path if event.replica is None else f"replica-{event.replica}"


def describe(event: events.Event) -> str | None:
    """One line for an event that a person following the run should see."""
    who = _who(event)
    match event:
        case events.Incident():
            ranks = [str(victim.rank) for victim in event.victims if victim.replica == event.culprit.replica]
            victims = f" (victims: rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:16])})" if ranks else ""
            return f"{event.culprit} {event.cause}{victims}"
        case events.ChildExited(cause=Preempted()) if event.rank is None and event.path.endswith("/trainers"):
            return f"{who} was preempted, and has drained"
        case events.RestartDecided():
            wait = f" in {event.delay:.1f} s" if event.delay else ""
            is_replica = event.replica is not None and event.child != "standby"
            child = f"{who} in place" if is_replica else f"{event.path}/{event.child}"
            budget = f" ({event.restarts} of {event.max_restarts} restarts used)" if event.counts else ""
            return f"restarting {child}{wait}{budget}"
        case events.SupervisorGaveUp():
            return f"{who} gave up: {event.reason}"
        case events.FaultInjected():
            target = Party(event.path, event.replica, event.rank) if event.rank is not None else who
            return f"injecting a fault into {target}: {event.kind}"
        case events.AllocationWaiting():
            return f"{who} is waiting for hosts: {event.reason}"
        case events.AllocationGranted(attempt=attempt) if attempt != 1:
            return f"{who} has a new allocation: {', '.join(event.hosts)}"
        case events.AllocationsReaped() if event.error:
            return f"jobs tagged {event.tag} may be left at {event.scheduler}: {event.error}"
        case events.AllocationsReaped():
            return f"removed {count(event.count, 'job')} that an earlier run left at {event.scheduler}"
        case events.SpareReady():
            return f"a spare allocation is warm: {', '.join(event.hosts)}"
        case events.SpareTaken():
            return f"{who} takes a spare"
        case events.CodeShipped():
            return f"{event.host} works in a temporary copy of {', '.join(event.folders)}"
        case events.QuorumWaiting():
            return (
                f"waiting for {count(event.min_replicas, 'replica')}; ready: {_replicas(event.participants)}"
            )
        case events.HealFinished():
            moved = f"{size(event.bytes)} in {event.seconds:.2f} s"
            return f"{who} healed from replica-{event.donor} at step {event.step} ({moved}) and rejoined"
        case events.RankSlow():
            return f"{slow_one(event)} is slow: the others wait for it {event.share:.0%} of the time"
        case events.StepSkipped():
            return f"{who} skipped step {event.step}: {event.reason}"
        case events.SyncFailed(own=True):
            return f"{who} broke a sync, which is done again: {event.error}"
        case events.DataEnded(unread=unread) if unread:
            return f"{who} leaves {count(unread, 'batch', 'es')} unread"
        case events.ColdStart() if not event.rank:
            return f"{who} starts cold: {event.reason}"
        case events.StopOverdue():
            return f"{who} has not stopped after {event.seconds:g} s; it needs a longer `shutdown`"
        case events.DrainStarted(seconds=None | math.inf):
            return f"{who} is draining, with no limit"
        case events.DrainStarted():
            return f"{who} is draining, for at most {event.seconds:g} s"
        case events.CheckpointSaved():
            return f"saved step {event.step} to {event.folder}"
        case events.CheckpointFailed():
            return f"could not save step {event.step}, and trains on: the writer {event.cause}"
        case events.CheckpointRestored():
            lost = f", discarding {count(event.steps_discarded, 'step')}" if event.steps_discarded else ""
            return f"resumed from the checkpoint of step {event.step}{lost}"
        case events.EventsDropped():
            return f"the journal lost {count(event.count, 'event')}: its disk is full or slow"
        case events.OutputDropped():
            return (
                f"{event.path} printed too fast for the {event.where}: {count(event.lines, 'line')} dropped"
            )
    return None


class Console:
    def __init__(self, terminal: Terminal, fd: int, run_dir: str | None) -> None:
        self._terminal = terminal
        self._fd = fd
        self._run_dir = run_dir
        self._colour = wants_colour(sys.stdout if fd == 1 else sys.stderr)
        self._state = RunState()
        self._next_progress = 0.0
        self._explained: set[str] = set()
        self._unexplained: dict[str, events.RestartDecided] = {}
        self._shown: dict[str, tuple[int, list[int]]] = {}

    def __call__(self, event: events.Event) -> None:
        before = self._state.job_of(event).participants if isinstance(event, events.QuorumChanged) else []
        self._state.apply(event)
        match event:
            case events.QuorumChanged(participants=staying) if staying and set(staying) < set(before):
                gone = sorted(set(before) - set(staying))
                self._say(f"replica-{gone[0]} has left the quorum; participants {_replicas(staying)}")
            case events.RunStarted() if self._run_dir:
                self._say(
                    f"running {event.path}; the journal and each process's output are in {self._run_dir}"
                )
            case events.StepCommitted():
                self._progress(event)
            case events.RunFinished():
                self._say(self._summary(event))
                if self._run_dir and self._state.stories.count:
                    self._say(f"for what broke and what it cost: otptorch why {shlex.quote(self._run_dir)}")
            case events.Incident() | events.RestartDecided() if event.replica is not None:
                self._in_order(event)
            case _:
                self._describe(event)

    def _describe(self, event: events.Event) -> None:
        if line := describe(event):
            self._say(line, "good" if isinstance(event, events.HealFinished) else LEVEL_TONES[event.level])

    def _in_order(self, event: events.Incident | events.RestartDecided) -> None:
        """An incident may wait to count its cost while the restart goes ahead. Show the cause first."""
        child = event.path if isinstance(event, events.Incident) else f"{event.path}/{event.child}"
        if isinstance(event, events.Incident):
            self._describe(event)
            if restart := self._unexplained.pop(child, None):
                self._describe(restart)
            else:
                self._explained.add(child)
        elif child in self._explained:
            self._explained.remove(child)
            self._describe(event)
        else:
            self._unexplained[child] = event

    def _progress(self, event: events.StepCommitted) -> None:
        job = self._state.job_of(event)
        step, participants = self._shown.get(job.path, (-1, []))
        is_due = self._state.seconds >= self._next_progress or participants != job.participants
        if job.commits >= len(job.participants) and job.step != step and is_due:
            self._shown[job.path] = job.step, job.participants
            self._next_progress = self._state.seconds + _PROGRESS_SECONDS
            loss = "" if job.loss is None else f"  loss {job.loss:.3f}"
            name = f"{job.path}  " if len(self._state.jobs) > 1 else ""
            self._say(f"{name}step {job.step:>5}{loss}  participants {_replicas(job.participants)}")

    def _summary(self, event: events.RunFinished) -> str:
        state = self._state
        counts = state.counts
        parts = [count(counts[events.Incident], "failure"), count(counts[events.RestartDecided], "restart")]
        jobs = [job for job in state.jobs.values() if job.quorum_id]  # A plain script tells no steps.
        for job in jobs:
            parts.insert(0, f"step {job.step}" + (f", loss {loss}" if (loss := loss_change(job)) else ""))
        if jobs:
            parts += [
                count(counts[events.HealFinished], "heal"),
                f"{count(state.steps_discarded, 'step')} discarded",
            ]
        return (
            f"{event.path} {event.status.replace('_', ' ')} after {state.seconds:.1f} s: {', '.join(parts)}"
        )

    def _say(self, line: str, tone: Tone = "plain") -> None:
        line = render(Line(line, tone), colour=self._colour)
        self._terminal.write(f"[{self._state.seconds:7.1f}s] {line}\n", self._fd, urgent=True)
