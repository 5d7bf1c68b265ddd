"""A run in a few sentences. `why`, `top`, `tree` and the report all begin with these."""

from otptorch.journal import events
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.journal.stories import Repeats, Story
from otptorch.views.lines import Line, Tone
from otptorch.views.words import clock, count, cut, duration, ranges, some

_NAMED = 5


def headline(run: RunState) -> Line:
    name, took, end = run.name or "The run", duration(run.seconds), clock(run.now, "%b %d %H:%M:%S %Z")
    if run.is_live:
        return Line(f"{name} has been running for {took}.", "heading")
    if run.status is None:
        return Line(
            f"{name} has no end in its journal, which stops after {took}, on {end}. Its controller was "
            "killed, or this is a copy of a live run.",
            "warning",
        )
    verb = {"finished": "finished", "stopped": "was stopped", "gave_up": "gave up"}[run.status]
    return Line(f"{name} {verb} after {took}, on {end}.", "error" if run.status == "gave_up" else "heading")


def loss_change(job: JobState, arrow: str = "->") -> str:
    first, last = job.first_loss, job.loss
    return "" if first is None or last is None else f"{first:.3f} {arrow} {last:.3f}"


def progress(run: RunState) -> list[Line]:
    lines = []
    for job in run.jobs.values():
        parts = [f"step {job.step}"] if job.quorum_id else []
        if loss := loss_change(job):
            parts.append(f"loss {loss}")
        if job.status is None and job.quorum_id:
            members = f" ({ranges(job.participants)})" if job.participants else ""
            parts.append(f"{len(job.participants)} of {len(job.lanes)} replicas in the quorum{members}")
        if job.status is None and job.committed_at:
            parts.append(
                f"last sync {duration(run.end - job.committed_at)} {'ago' if run.is_live else 'before'}"
            )
        if job.saved_step is not None:
            parts.append(f"last checkpoint at step {job.saved_step}")
        if (goodput := job.goodput(run.end)) is not None:
            parts.append(f"{'goodput' if job.quorum_id else 'up'} {goodput:.1%}")
        text = ", ".join(parts) if job.trained_from and parts else "no training yet"
        lines.append(Line(f"{job.path}: {text}." if len(run.jobs) > 1 else f"{text[0].upper()}{text[1:]}."))
    return lines


def toll(run: RunState) -> Line:
    kinds = run.stories.repeats.values()
    if not kinds:
        return Line("Nothing failed.", "good")
    injected, cost = sum(each.injected for each in kinds), sum(each.cost for each in kinds)
    text = count(run.stories.count, "incident") + (f" ({injected} injected)" if injected else "")
    if run.jobs:
        steps = f" and {count(run.steps_discarded, 'step')}" if run.steps_discarded else ""
        text += f" cost {duration(cost)} of replica time{steps}"
    if down := [f"#{story.number}" for story in run.stories.recent if is_unresolved(story)]:
        lead = "It has not recovered" if run.is_live else "It ended before it had recovered"
        return Line(f"{text}. {lead} from {some(down, 8)}.", "warning")
    return Line(f"{text}. It recovered from {'it' if run.stories.count == 1 else 'all of them'}.")


def is_unresolved(story: Story) -> bool:
    return story.recovered_at is None and story.overtaken_by is None


def time_shares(run: RunState, job: JobState) -> list[tuple[str, float, float]]:
    """What the replicas' time went into, with its seconds and its share, largest first."""
    seconds = job.seconds(run.end)
    total = sum(seconds.values())
    return [(name, each, each / total) for name, each in sorted(seconds.items(), key=lambda item: -item[1])]


def suspects(run: RunState) -> list[Line]:
    """What deserves a look, though no single incident shows it."""
    total = run.stories.hosts.total()
    hosts = [
        f"Host {host} keeps failing: {failures} of the {total} failures that began on a host."
        for host, failures in run.failing_hosts()
    ]
    slow = []
    for slowness in sorted(run.slow.values(), key=lambda each: -each.waited):
        share = slowness.waited / slowness.seconds if slowness.seconds else 0.0
        slow.append(
            f"{slow_one(slowness.last)} is slow: the others waited for it {share:.0%} of the time, "
            f"over {duration(slowness.seconds)}."
        )
    texts = [text for job in run.jobs.values() if (text := _standstill(run, job))]
    texts += _first(hosts, "hosts") + _first(slow, "ranks")
    waiting = [node for node in run.nodes.values() if node.waiting_for]
    texts += _first([f"{node.path} is waiting for hosts: {node.waiting_for}" for node in waiting], "waits")
    if isinstance(failed := run.last.get(events.CheckpointFailed), events.CheckpointFailed):
        saves = count(run.counts[events.CheckpointFailed], "checkpoint")
        texts.append(f"{saves} could not be saved. At step {failed.step}, the writer {failed.cause}.")
    if isinstance(skip := run.last.get(events.StepSkipped), events.StepSkipped):
        skips = count(run.counts[events.StepSkipped], "step")
        texts.append(f"Replicas skipped {skips}, last step {skip.step}: {skip.reason}.")
    if overdue := run.last.get(events.StopOverdue):
        stops = count(run.counts[events.StopOverdue], "stop")
        texts.append(f"{stops} outlasted the grace, last that of {overdue.path}.")
    if run.events_dropped:
        texts.append(f"The journal lost {count(run.events_dropped, 'event')}, so this account may have gaps.")
    if run.lines_dropped:
        texts.append(f"The output files lack {count(run.lines_dropped, 'line')} that came too fast.")
    return [Line(text, "warning") for text in texts]


def _standstill(run: RunState, job: JobState) -> str:
    if not (seconds := job.overdue(run.end) or job.stuck_for):
        return ""
    if run.is_live:
        return f"{job.path} has stood still for {duration(seconds)}. `why --stacks` shows where each rank is."
    return f"{job.path} stood still at step {job.step} for its last {duration(seconds)}."


def _first(texts: list[str], noun: str) -> list[str]:
    return texts[:_NAMED] + ([f"And {len(texts) - _NAMED} more such {noun}."] if texts[_NAMED:] else [])


def slow_one(event: events.RankSlow) -> str:
    rank = "" if event.rank is None else f" rank {event.rank}"
    return f"replica-{event.replica}{rank}" + (f" on {event.host}" if event.host else "")


KIND_HEADS = ("count", "cost", "steps", "what", "where", "latest")


def kinds(run: RunState) -> list[Repeats]:
    """The costliest first."""
    return sorted(run.stories.repeats.values(), key=lambda each: (-each.cost, -each.count))


def kind_row(repeats: Repeats) -> tuple[list[str], Tone]:
    what = "failed in other ways" if repeats.is_mixed else what_happened(repeats.last)
    places = [f"{name} ({n})" if n > 1 else name for name, n in repeats.places.most_common()]
    cells = [
        str(repeats.count),
        duration(repeats.cost) if repeats.cost else "",
        str(repeats.steps_discarded or ""),
        cut(what, 60),
        some(places, 3),
        f"#{repeats.last.number}",
    ]
    return cells, "plain"


def what_happened(story: Story) -> str:
    return str(story.cause or ("ended, though it is permanent" if story.has_returned else "gave up"))
