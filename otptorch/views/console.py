"""The live console: progress, a line for each failure and recovery, and a closing summary.

It runs in the controller, on the tree's thread, so it only queues its text for `Terminal` and never waits.
"""

import math
import shlex
from collections import defaultdict

from otptorch.journal import events
from otptorch.journal.causes import Party, Preempted
from otptorch.journal.state import RunState
from otptorch.views.display.lines import LEVEL_TONES, StyledLine, Tone, render, wants_colour
from otptorch.views.display.terminal import Terminal, is_terminal, stream_of
from otptorch.views.formatting import count, plural, size
from otptorch.views.incidents import restored_from
from otptorch.views.progress import ProgressBar
from otptorch.views.summary import adopted, bad_samples, loss_change, slow_rank_name, snapshot_trouble

# The least time between two lines of progress, and between two pictures of a terminal's bar.
_PROGRESS_SECONDS = 1.0
_BAR_SECONDS = 0.1
# After these the bar is taken away, or it would stand below the summary or over a prompt.
_ENDS_BAR = events.JobFinished | events.RunFinished | events.DebuggerEntered

# More replicas than this are counted, and not listed.
_MOST_LISTED = 12


def _replicas(numbers: list[int]) -> str:
    """Their numbers, or just how many they are if that would be too long a list."""
    if len(numbers) > _MOST_LISTED:
        return count(len(numbers), "replica")
    return ", ".join(map(str, numbers))


def _have_left(gone: list[int]) -> str:
    if len(gone) == 1:
        return f"replica-{gone[0]} has left"
    if len(gone) > _MOST_LISTED:
        return f"{_replicas(gone)} have left"
    return f"replicas {_replicas(gone)} have left"


def _who(event: events.Event) -> str:
    """The replica that an event is about, or else the child's path."""
    if event.replica is None:
        return event.path
    return f"replica-{event.replica}"


def _describe_incident(event: events.Incident) -> str:
    text = f"{event.culprit} {event.cause}"
    ranks = [str(victim.rank) for victim in event.victims if victim.replica == event.culprit.replica]
    if ranks:
        text += f" (victims: {plural(len(ranks), 'rank')} {', '.join(ranks[:16])})"
    return text


def _describe_restart(event: events.RestartDecided) -> str:
    if event.replica is not None and event.child != "standby":
        text = f"restarting {_who(event)} in place"
    else:
        text = f"restarting {event.path}/{event.child}"
    if event.delay:
        text += f" in {event.delay:.1f} s"
    if event.counts:
        text += f" ({event.restarts} of {event.max_restarts} restarts used)"
    return text


def describe(event: events.Event) -> str | None:
    """One line for an event that a person following the run should see, and None for any other."""
    who = _who(event)
    match event:
        case events.Incident():
            return _describe_incident(event)
        case events.ChildExited(cause=Preempted()) if event.rank is None and event.path.endswith("/trainers"):
            return f"{who} was preempted, and has drained"
        case events.RestartDecided():
            return _describe_restart(event)
        case events.SupervisorGaveUp():
            return f"{who} gave up: {event.reason}"
        case events.FaultInjected() if event.kind.startswith("controller"):
            return f"injecting a fault into the controller: {event.kind}"
        case events.FaultInjected(rank=None):
            return f"injecting a fault into {who}: {event.kind}"
        case events.FaultInjected():
            return f"injecting a fault into {Party(event.path, event.replica, event.rank)}: {event.kind}"
        case events.ControllerReplaced():
            return f"the last controller {event.reason}; this one has {adopted(event)}"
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
        case events.FilesFetched(error=""):
            return (
                f"fetched {count(event.count, 'file')} that the job wrote on {event.host} to {event.folder}"
            )
        case events.FilesFetched():
            return f"not all that was written on {event.host} has reached {event.folder}: {event.error}"
        case events.QuorumWaiting():
            return (
                f"waiting for {count(event.min_replicas, 'replica')}; ready: {_replicas(event.participants)}"
            )
        case events.HealFinished():
            moved = f"{size(event.bytes)} in {event.seconds:.2f} s"
            return f"{who} healed from replica-{event.donor} at step {event.step} ({moved}) and rejoined"
        case events.RankSlow():
            return f"{slow_rank_name(event)} is slow: it costs the others {event.share:.0%} of their time"
        case events.PaceChanged(slowness=1):
            return f"{who} keeps pace with the others again, and is dealt an even share"
        case events.PaceChanged():
            pace = f"{event.slowness:.1f} times the usual time"
            return f"{who} takes {pace} for a microbatch, and is dealt fewer"
        case events.SettingsOverruled():
            return (
                f"{who} had another learning rate or the like than replica-{event.leader}, and now has that "
                "one's. If your loop sets it by the loss, use replica.mean(loss)"
            )
        case events.StepSkipped():
            return f"{who} skipped step {event.step}: {event.reason}"
        case events.SyncFailed(own=True):
            return f"{who} broke a sync, which is done again: {event.error}"
        case events.DataEnded(unread=unread) if unread:
            return f"{who} has ended with {count(unread, 'batch', 'es')} of the job's data still to train on"
        case events.BadSamples():
            return bad_samples(event)
        case events.JobScaled():
            return f"{who} is being scaled to {count(event.replicas, 'replica')}"
        case events.ColdStart() if not event.rank:
            return f"{who} starts cold: {event.reason}"
        case events.ServiceFailed(restarts=True):
            return f"the controller's {event.service} {event.cause}, and is restarted"
        case events.StopOverdue():
            return f"{who} has not stopped after {event.seconds:g} s; it needs a longer `shutdown`"
        case events.DrainStarted(seconds=None | math.inf):
            return f"{who} is draining, with no limit"
        case events.DrainStarted():
            return f"{who} is draining, for at most {event.seconds:g} s"
        case events.CheckpointSaved():
            return f"saved step {event.step} to {event.folder}"
        case events.CheckpointFailed():
            return f"could not save step {event.step}: the writer {event.cause}"
        case events.CheckpointSkipped():
            return f"passed over the damaged checkpoint {event.folder}: {event.reason}"
        case events.StateRescued():
            cure = f"give the job checkpoints=Checkpoints({event.folder!r}) and run it again"
            return f"the state of step {event.step} is saved. To resume from it, {cure}"
        case events.HangSuspected():
            spared = f"it gets {event.limit:g} s in all, since no other replica has the state"
            return f"{who} has not moved for {event.seconds:.0f} s; {spared}"
        case events.DebuggerEntered():
            return f"{Party(event.path, event.replica, event.rank)} is in the debugger, at {event.where}"
        case events.CheckpointRestored(steps_discarded=0) | events.SnapshotRestored(steps_discarded=0):
            return f"resumed from {restored_from(event)}"
        case events.CheckpointRestored() | events.SnapshotRestored():
            return f"resumed from {restored_from(event)}, discarding {count(event.steps_discarded, 'step')}"
        case events.SnapshotsPaused() | events.SnapshotLost():
            return snapshot_trouble(event)
        case events.EventsDropped():
            return f"the journal lost {count(event.count, 'event')}: its disk is full or slow"
        case events.OutputDropped():
            return (
                f"{event.path} printed too fast for the {event.where}: {count(event.lines, 'line')} dropped"
            )
    return None


class Console:
    """Subscribes to a journal's events, and keeps a fold of its own to know the step and the loss.

    It writes to the stream `fd`. `run_dir` is the folder that its lines point the reader to, if the run has
    one.
    """

    def __init__(self, terminal: Terminal, fd: int, run_dir: str | None) -> None:
        self._terminal = terminal
        self._fd = fd
        self._run_dir = run_dir
        self._colour = wants_colour(stream_of(fd))
        self._state = RunState()
        # In seconds since the start.
        self._next_progress = 0.0
        # A terminal gets a bar in place of the lines of progress. With several jobs, they take turns at it.
        self._has_bar = is_terminal(stream_of(fd))
        self._bars: defaultdict[str, ProgressBar] = defaultdict(ProgressBar)
        # The replicas that have stopped in pdb. A bar would write over the prompt until they train again.
        self._debugged: set[int | None] = set()
        # These two pair each replica's incident with its restart, by the path of the child that failed. The
        # first has the incidents that came first, and the second the restarts that wait for theirs.
        self._explained: set[str] = set()
        self._unexplained: dict[str, events.RestartDecided] = {}
        # For each job, the step and the participants in its last line of progress.
        self._shown: dict[str, tuple[int, list[int]]] = {}

    def __call__(self, event: events.Event) -> None:
        before = []
        if isinstance(event, events.QuorumChanged):
            before = self._state.job_of(event).participants
        self._state.apply(event)
        if self._has_bar and isinstance(event, _ENDS_BAR):
            self._terminal.set_status(None, self._fd)
        match event:
            case events.QuorumChanged(participants=staying) if staying and set(staying) < set(before):
                gone = sorted(set(before) - set(staying))
                self._say(f"{_have_left(gone)} the quorum; participants {_replicas(staying)}")
            case events.RunStarted() if self._run_dir:
                self._say(
                    f"running {event.path}; the journal and each process's output are in {self._run_dir}"
                )
            case events.DebuggerEntered():
                self._debugged.add(event.replica)
                self._describe(event)
            case events.LoopStarted():
                self._bars[self._state.job_of(event).path].plan(event)
            case events.StepCommitted() if self._has_bar:
                self._draw_bar(event)
            case events.StepCommitted():
                self._progress(event)
            case events.RunFinished():
                self._say(self._summary(event))
                if self._run_dir and (self._state.incident_log.count or self._state.takeovers):
                    self._say(f"for what broke and what it cost: otptorch why {shlex.quote(self._run_dir)}")
            case events.Incident() | events.RestartDecided() if event.replica is not None:
                self._cause_first(event)
            case _:
                self._describe(event)

    def _describe(self, event: events.Event) -> None:
        """Shows the event's line, if it has one."""
        line = describe(event)
        if not line:
            return
        if isinstance(event, events.HealFinished):
            self._say(line, "good")
        else:
            self._say(line, LEVEL_TONES[event.level])

    def _cause_first(self, event: events.Incident | events.RestartDecided) -> None:
        """An incident may wait to count its cost while the restart goes ahead. We still show it first."""
        if isinstance(event, events.Incident):
            self._describe(event)
            if event.path in self._unexplained:
                self._describe(self._unexplained.pop(event.path))
            else:
                self._explained.add(event.path)
            return
        child = f"{event.path}/{event.child}"
        if child in self._explained:
            self._explained.remove(child)
            self._describe(event)
        else:
            self._unexplained[child] = event

    def _progress(self, event: events.StepCommitted) -> None:
        """Shows a step that all participants have committed: about one a second, or when they change."""
        job = self._state.job_of(event)
        step, participants = self._shown.get(job.path, (-1, []))
        is_due = self._state.seconds >= self._next_progress or participants != job.participants
        if not is_due or job.step == step or job.commits < len(job.participants):
            return
        self._shown[job.path] = job.step, job.participants
        self._next_progress = self._state.seconds + _PROGRESS_SECONDS
        parts = []
        if len(self._state.jobs) > 1:
            parts.append(job.path)
        parts.append(f"step {job.step:>5}")
        if job.loss is not None:
            parts.append(f"loss {job.loss:.3f}")
        parts.append(f"participants {_replicas(job.participants)}")
        self._say("  ".join(parts))

    def _draw_bar(self, event: events.StepCommitted) -> None:
        """Redraws the bar after a commit, if that is due and no debugger's prompt is in the way."""
        now = self._state.seconds
        job = self._state.job_of(event)
        self._debugged -= {event.replica, None}
        is_late = event.step < job.step
        if now < self._next_progress or self._debugged or is_late:
            return
        is_shared = len(self._state.jobs) > 1
        self._next_progress = now + _BAR_SECONDS
        if is_shared:  # Each job's turn at the bar must last long enough to be read.
            self._next_progress = now + _PROGRESS_SECONDS
        line = self._bars[job.path].line(now, job, event, named=is_shared)
        self._terminal.set_status(line.draw, self._fd)

    def _summary(self, event: events.RunFinished) -> str:
        """The run's last line."""
        state = self._state
        # A plain script has no quorum, and reports no steps.
        jobs = [job for job in state.jobs.values() if job.quorum_id]
        parts = []
        for job in reversed(jobs):
            parts.append(f"step {job.step}")
            loss = loss_change(job)
            if loss:
                parts.append(f"loss {loss}")
        parts.append(count(state.counts[events.Incident], "failure"))
        parts.append(count(state.counts[events.RestartDecided], "restart"))
        if jobs:
            parts.append(count(state.counts[events.HealFinished], "heal"))
            parts.append(f"{count(state.steps_discarded, 'step')} discarded")
        status = event.status.replace("_", " ")
        text = f"{event.path} {status} after {state.seconds:.1f} s: {', '.join(parts)}"
        if state.takeovers:  # This console began with its controller, and has seen no earlier event.
            text += " (all since the last takeover)"
        return text

    def _say(self, line: str, tone: Tone = "plain") -> None:
        """Prints a line, after the seconds since the start. Processes' output cannot crowd it out."""
        line = render(StyledLine(line, tone), colour=self._colour)
        self._terminal.write(f"[{self._state.seconds:7.1f}s] {line}\n", self._fd, urgent=True)
