"""A run in a few sentences. `why`, `top`, `tree` and the report all begin with these."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from otptorch.journal import events
from otptorch.journal.incidents import IncidentGroup, IncidentState
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views.display.lines import Row, StyledLine
from otptorch.views.formatting import clock, count, cut, duration, plural, ranges, some

GROUP_HEADINGS = ("count", "cost", "steps", "what", "where", "latest")
LOGGED_HEADINGS = ("name", "first", "latest")
# Of warnings that are alike, such as those about slow ranks, this many are spelt out.
_WARNINGS_NAMED = 5
# So many of a bad batch's samples are named. The journal has them all.
_SAMPLES_NAMED = 256


def headline(run: RunState) -> StyledLine:
    """Whether the run is live or how it ended, and how long it took."""
    name = run.name or "The run"
    took = duration(run.seconds)
    end = clock(run.now, "%b %d %H:%M:%S %Z")
    if run.is_live:
        return StyledLine(f"{name} has been running for {took}.", "heading")
    match run.status:
        case "finished":
            return StyledLine(f"{name} finished after {took}, on {end}.", "heading")
        case "stopped":
            return StyledLine(f"{name} was stopped after {took}, on {end}.", "heading")
        case "gave_up":
            return StyledLine(f"{name} gave up after {took}, on {end}.", "error")
    return StyledLine(
        f"{name} has no end in its journal, which stops after {took}, on {end}. Its controller was "
        "killed, or this is a copy of a live run.",
        "warning",
    )


def loss_change(job: JobState, arrow: str = "->") -> str:
    """The first loss and the latest, or nothing if the job has given none."""
    if job.losses.first is None or job.loss is None:
        return ""
    return f"{job.losses.first:.3f} {arrow} {job.loss:.3f}"


def logged_rows(job: JobState) -> list[Row]:
    """What the loop has logged, as the cells under LOGGED_HEADINGS."""
    return [
        ([name, f"{each.first:.6g}", f"{each.latest:.6g}"], "plain") for name, each in job.numbers.items()
    ]


def goodput_label(job: JobState) -> str:
    """A plain script reports no steps, so all that we know of it is the share of time that it was up."""
    if job.quorum_id:
        return "goodput"
    return "up"


def progress(run: RunState) -> list[StyledLine]:
    """A sentence for each job, on how far it has got."""
    lines = []
    for job in run.jobs.values():
        text = _progress_of(run, job)
        if len(run.jobs) > 1:
            lines.append(StyledLine(f"{job.path}: {text}."))
        else:
            lines.append(StyledLine(f"{text[0].upper()}{text[1:]}."))
    return lines


def _progress_of(run: RunState, job: JobState) -> str:
    """All that is known of it, in one sentence. The quorum and the last sync are told until the job ends."""
    parts = []
    if job.quorum_id:
        parts.append(f"step {job.step}")
    if job.samples is not None:
        parts.append(f"{job.samples:,} samples")
    if job.steps_redone:
        parts.append(f"{count(job.steps_redone, 'step')} done again")
    loss = loss_change(job)
    if loss:
        parts.append(f"loss {loss}")
    if job.status is None and job.quorum_id:
        quorum = f"{len(job.participants)} of {len(job.replicas)} replicas in the quorum"
        if job.participants:
            quorum += f" ({ranges(job.participants)})"
        parts.append(quorum)
    if job.status is None and job.committed_at:
        since_sync = duration(run.end - job.committed_at)
        if run.is_live:
            parts.append(f"last sync {since_sync} ago")
        else:
            parts.append(f"last sync {since_sync} before")
    if job.saved_step is not None:
        parts.append(f"last checkpoint at step {job.saved_step}")
    goodput = job.goodput(run.end)
    if goodput is not None:
        parts.append(f"{goodput_label(job)} {goodput:.1%}")
    if not job.trained_from or not parts:
        return "no training yet"
    return ", ".join(parts)


def total_cost(run: RunState) -> StyledLine:
    """How many incidents there were, what they cost, and whether the run has recovered from them."""
    log = run.incident_log
    if not log.groups:
        return StyledLine("Nothing failed.", "good")
    text = count(log.count, "incident")
    injected = sum(group.injected for group in log.groups.values())
    if injected:
        text += f" ({injected} injected)"
    if run.jobs:
        cost = sum(group.cost for group in log.groups.values())
        text += f" cost {duration(cost)} of replica time"
        if run.steps_discarded:
            text += f" and {count(run.steps_discarded, 'step')}"

    unresolved = some([f"#{incident.number}" for incident in log.recent if is_unresolved(incident)], 8)
    if unresolved and run.is_live:
        return StyledLine(f"{text}. It has not recovered from {unresolved}.", "warning")
    if unresolved:
        return StyledLine(f"{text}. It ended before it had recovered from {unresolved}.", "warning")
    if log.count == 1:
        return StyledLine(f"{text}. It recovered from it.")
    return StyledLine(f"{text}. It recovered from all of them.")


def is_unresolved(incident: IncidentState) -> bool:
    """Whether its child is still down, with no later incident to answer for that."""
    return incident.recovered_at is None and incident.overtaken_by is None


class TimeShare(NamedTuple):
    """The seconds that a job's replicas spent on one activity, and what share of all their time that is."""

    activity: str
    seconds: float
    share: float


def time_shares(run: RunState, job: JobState) -> list[TimeShare]:
    """What the replicas' time went into, largest first."""
    seconds = job.seconds(run.end)
    total = sum(seconds.values())
    largest_first = sorted(seconds, key=lambda activity: -seconds[activity])
    return [TimeShare(name, seconds[name], seconds[name] / total) for name in largest_first]


def warnings(run: RunState) -> list[StyledLine]:
    """What deserves a look, though no single incident shows it."""
    texts = [
        *_standstills(run),
        *_first_few(_bad_samples(run), "batches"),
        *_first_few(_failing_hosts(run), "hosts"),
        *_first_few(_slow_ranks(run), "ranks"),
        *_first_few(_lighter_loads(run), "replicas"),
        *_first_few(_waits_for_hosts(run), "waits"),
        *_mishaps(run),
    ]
    return [StyledLine(text, "warning") for text in texts]


def _first_few(texts: Iterable[str], noun: str) -> list[str]:
    """The first few warnings of one kind, and then a count of the rest, which are called `noun`."""
    listed = list(texts)
    rest = len(listed) - _WARNINGS_NAMED
    if rest <= 0:
        return listed
    return [*listed[:_WARNINGS_NAMED], f"And {rest} more such {noun}."]


def _standstills(run: RunState) -> Iterator[str]:
    """The jobs whose next sync is very late, or was when they were stopped."""
    for job in run.jobs.values():
        seconds = job.overdue(run.end) or job.stuck_for
        if not seconds:
            continue
        took = duration(seconds)
        if run.is_live:
            yield f"{job.path} has stood still for {took}. `why --stacks` shows where each rank is."
        else:
            yield f"{job.path} stood still at step {job.step} for its last {took}."


def bad_samples(event: events.BadSamples) -> str:
    """Which samples they were, and what came of it."""
    named = event.where
    if event.samples:
        named = f"{plural(len(event.samples), 'sample')} {some([*map(str, event.samples)], _SAMPLES_NAMED)}"
    outcome = "That batch was skipped"
    if not event.skipped:
        outcome = 'Mend the data, or give the job bad_samples="skip"'
    return f"At step {event.step}, whoever trained on {named} {event.cause}. {outcome}."


def _bad_samples(run: RunState) -> Iterator[str]:
    for job in run.jobs.values():
        yield from map(bad_samples, reversed(job.bad_samples))


def _failing_hosts(run: RunState) -> Iterator[str]:
    total = run.incident_log.failures_by_host.total()
    for host, failures in run.failing_hosts():
        yield f"Host {host} keeps failing: {failures} of the {total} failures that began on a host."


def _slow_ranks(run: RunState) -> Iterator[str]:
    for slow in sorted(run.slow.values(), key=lambda each: -each.waited):
        share = 0.0
        if slow.seconds:
            share = slow.waited / slow.seconds
        yield (
            f"{slow_rank_name(slow.last)} is slow: it cost the others {share:.0%} of their time, "
            f"over {duration(slow.seconds)}."
        )


def _lighter_loads(run: RunState) -> Iterator[str]:
    """The replicas that were dealt less for being slow, the slowest first."""
    for change in sorted(run.slowest_paces.values(), key=lambda each: -each.slowness):
        yield (
            f"replica-{change.replica} was dealt fewer microbatches: at step {change.step}, it took "
            f"{change.slowness:.1f} times the usual time for each."
        )


def _waits_for_hosts(run: RunState) -> Iterator[str]:
    for node in run.nodes.values():
        if node.waiting_for:
            yield f"{node.path} is waiting for hosts: {node.waiting_for}"


def snapshot_trouble(event: events.SnapshotsPaused | events.SnapshotLost) -> str:
    """A clause that the console shows as it is, and `warnings` as a sentence."""
    if isinstance(event, events.SnapshotLost):
        return (
            f"the snapshot of step {event.step} went with its hosts, since it could not be moved to the "
            f"controller's machine: {event.reason}"
        )
    return (
        f"from step {event.step}, replica-{event.replica} could keep no snapshots in memory, and relied on "
        f"checkpoints: {event.reason}"
    )


def _mishaps(run: RunState) -> Iterator[str]:
    """Things that went wrong without making any child fail."""
    failed = run.last.get(events.CheckpointFailed)
    if isinstance(failed, events.CheckpointFailed):
        saves = count(run.counts[events.CheckpointFailed], "checkpoint")
        yield f"{saves} could not be saved. At step {failed.step}, the writer {failed.cause}."
    for trouble in map(run.last.get, (events.SnapshotsPaused, events.SnapshotLost)):
        if isinstance(trouble, events.SnapshotsPaused | events.SnapshotLost):
            text = snapshot_trouble(trouble)
            yield f"{text[0].upper()}{text[1:]}."
    skip = run.last.get(events.StepSkipped)
    if isinstance(skip, events.StepSkipped):
        skips = count(run.counts[events.StepSkipped], "step")
        yield f"Replicas skipped {skips}, last step {skip.step}: {skip.reason}."
    overruled = run.last.get(events.SettingsOverruled)
    if isinstance(overruled, events.SettingsOverruled):
        yield (
            f"At step {overruled.step}, replica-{overruled.replica} had other optimizer settings than "
            f"replica-{overruled.leader}, and took that one's."
        )
    if run.takeovers:
        times = count(run.counts[events.ControllerReplaced], "time")
        yield f"The controller was replaced {times}. The last to go {run.takeovers[-1].event.reason}."
    overdue = run.last.get(events.StopOverdue)
    if overdue:
        stops = count(run.counts[events.StopOverdue], "stop")
        yield f"{stops} outlasted the grace, last that of {overdue.path}."
    if run.events_dropped:
        yield f"The journal lost {count(run.events_dropped, 'event')}, so this account may have gaps."
    if run.lines_dropped:
        yield f"The output files lack {count(run.lines_dropped, 'line')} that came too fast."


def adopted(event: events.ControllerReplaced) -> str:
    """What a new controller has found, as in "it has ..."."""
    text = f"adopted {count(event.processes, 'process', 'es')} under {count(len(event.hosts), 'agent')}"
    if event.lost_hosts:
        text += f", and found no agent on {some(event.lost_hosts, 8)}"
    return text


def slow_rank_name(event: events.RankSlow) -> str:
    """As in "replica-2 rank 3 on n17". An event that blames a whole replica has no rank."""
    name = f"replica-{event.replica}"
    if event.rank is not None:
        name += f" rank {event.rank}"
    if event.host:
        name += f" on {event.host}"
    return name


def costliest_groups(run: RunState) -> list[IncidentGroup]:
    """Every kind of failure in the run, the costliest first."""
    return sorted(run.incident_log.groups.values(), key=lambda group: (-group.cost, -group.count))


def group_row(group: IncidentGroup) -> Row:
    """One kind of failure, as the cells under GROUP_HEADINGS."""
    cost = ""
    if group.cost:
        cost = duration(group.cost)
    what = what_happened(group.last)
    if group.is_mixed:
        what = "failed in other ways"
    places = []
    for place, times in group.places.most_common():
        if times > 1:
            places.append(f"{place} ({times})")
        else:
            places.append(place)
    steps = str(group.steps_discarded or "")
    return [str(group.count), cost, steps, cut(what, 60), some(places, 3), f"#{group.last.number}"], "plain"


def what_happened(incident: IncidentState) -> str:
    """The words that follow the culprit's name."""
    if incident.cause:
        return str(incident.cause)
    if incident.has_returned:
        return "ended, though it is permanent"
    return "gave up"
