"""`otptorch why`: what broke, where, and what it cost.

`overview` tells a whole run, and `in_full` one incident. A night's run may have thousands of incidents, so
the overview groups them by kind, and explains only the latest of each.
"""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from otptorch.journal import JournalError
from otptorch.journal.incidents import IncidentGroup, IncidentState
from otptorch.journal.state import RunState
from otptorch.views import summary, tracebacks
from otptorch.views.display.lines import StyledLine, block
from otptorch.views.display.tables import table
from otptorch.views.formatting import clock, count, duration, some
from otptorch.views.incidents import brief, facts, title

# These keep the overview short, however long the run.
_GROUPS_SHOWN = 12
_EARLIER_LISTED = 4
# Of a traceback or a stack. The failure that ended the run gets several times as many.
_EVIDENCE_LINES = 6
_RUNS_LISTED = 5


def overview(
    run: RunState, runs: Sequence[RunState], folder: Path, *, every: bool, width: int | None = None
) -> Iterator[StyledLine]:
    """The whole of `run`, one of the folder's `runs`: the latest incident of each kind, or `every` one.

    The table of what broke is wrapped to `width`, if there is one.
    """
    yield summary.headline(run)
    yield from summary.progress(run)
    yield summary.total_cost(run)
    yield from summary.warnings(run)
    fatal = None
    if run.status == "gave_up":
        fatal = run.fatal
    if fatal:
        yield from _section("What ended it")
        yield from _explain(run, fatal, limit=5 * _EVIDENCE_LINES)

    groups = summary.costliest_groups(run)
    if groups:
        yield from _what_broke(groups, width)
    yield from _takeovers(run)
    yield from _where_time_went(run)
    yield from _logged(run)
    if groups:
        if every:
            yield from _every_incident(run)
        else:
            yield from _latest_of_each(run, groups[:_GROUPS_SHOWN], fatal)
        command = f"otptorch why {shlex.quote(str(folder))} NUMBER"
        if run is not runs[-1]:
            command += f" --run {run.run_id}"
        yield StyledLine(f"One in full: {command}", "faint")
    yield from _other_runs([each for each in runs if each is not run])


def _section(name: str) -> list[StyledLine]:
    return [StyledLine(), StyledLine(name, "heading")]


def _what_broke(groups: Sequence[IncidentGroup], width: int | None) -> Iterator[StyledLine]:
    """The table of the kinds of failure, which come with the costliest first."""
    yield from _section("What broke")
    rows = [summary.group_row(group) for group in groups[:_GROUPS_SHOWN]]
    yield from table(summary.GROUP_HEADINGS, rows, 2, width)
    rest = groups[_GROUPS_SHOWN:]
    if rest:
        incidents = count(sum(group.count for group in rest), "incident")
        yield StyledLine(f"  and {incidents} of {len(rest)} other kinds")


def _takeovers(run: RunState) -> Iterator[StyledLine]:
    """What became of each of the latest controllers, and what its successor found."""
    if run.takeovers:
        yield from _section("When the controller was replaced")
    for takeover in run.takeovers:
        event = takeover.event
        text = f"{clock(takeover.at)}  the controller {event.reason}"
        if takeover.injected:
            text += f" [injected: {takeover.injected}]"
        yield StyledLine(text, "warning")
        gap = duration(takeover.at - takeover.silent_since)
        yield _labelled("successor", f"pid {event.pid} on {event.host}, {gap} after the journal's last event")
        yield _labelled("outcome", f"it {summary.adopted(event)}")


def _where_time_went(run: RunState) -> Iterator[StyledLine]:
    for job in run.jobs.values():
        shares = summary.time_shares(run, job)
        if shares:
            yield from _section(f"Where the time of {job.path}'s replicas went")
            # A smaller share would be printed as 0.0%.
            parts = [f"{name} {share:.1%}" for name, _, share in shares if share >= 0.0005]
            yield StyledLine("  " + ", ".join(parts))


def _logged(run: RunState) -> Iterator[StyledLine]:
    for job in run.jobs.values():
        if job.numbers:
            yield from _section(f"What {job.path} logged")
            yield from table(summary.LOGGED_HEADINGS, summary.logged_rows(job), 2)


def _other_runs(others: Sequence[RunState]) -> Iterator[StyledLine]:
    """A line for each of the folder's other runs, since a rerun may hide the one that the reader wants."""
    if others:
        yield from _section(f"This folder has {count(len(others), 'other run')}. Choose one with --run")
    for other in others[-_RUNS_LISTED:]:
        incidents = count(other.incident_log.count, "incident")
        yield StyledLine(f"  {other.run_id}  {incidents}. {summary.headline(other).text}")


def _every_incident(run: RunState) -> Iterator[StyledLine]:
    incidents = run.incidents
    if len(incidents) == run.incident_log.count:
        yield from _section("Every incident")
    else:
        yield from _section(f"The latest {len(incidents)} incidents")
    for incident in incidents:
        yield from _explain(run, incident, limit=_EVIDENCE_LINES)
        yield StyledLine()


def _latest_of_each(
    run: RunState, groups: Sequence[IncidentGroup], fatal: IncidentState | None
) -> Iterator[StyledLine]:
    """The `fatal` incident has been explained already, so it is not explained again."""
    groups = [group for group in groups if group.last is not fatal or group.count > 1]
    if groups:
        yield from _section("The latest of each kind")
    for group in groups:
        if group.last is fatal:
            yield StyledLine(f"{title(group.last)}, told above", "error")
        else:
            yield from _explain(run, group.last, limit=_EVIDENCE_LINES)
        yield from _earlier_in(run, group)
        yield StyledLine()


def _earlier_in(run: RunState, group: IncidentGroup) -> Iterator[StyledLine]:
    """A line for each of the last few incidents of that kind before the latest, and a count of the rest."""
    earlier = [each for each in run.incidents if each.group is group and each is not group.last]
    listed = earlier[-_EARLIER_LISTED:]
    label = "earlier"
    for incident in reversed(listed):
        yield _labelled(label, brief(incident))
        label = ""
    unlisted = group.count - 1 - len(listed)
    if unlisted:
        yield _labelled("", f"and {unlisted} more, from #{group.first.number} on")


def _labelled(label: str, text: str) -> StyledLine:
    return StyledLine(f"    {label:<10}{text}")


def _quoted(text: str, limit: int | None) -> list[StyledLine]:
    """A traceback or a stack, shortened to about `limit` lines unless that is None."""
    if limit is not None:
        text = tracebacks.shorten(text, limit)
    return block(text, 4)


def _explain(run: RunState, incident: IncidentState, *, limit: int | None) -> Iterator[StyledLine]:
    """An incident's title, about `limit` lines of its traceback or stack, and what came of it."""
    yield StyledLine(title(incident), "error")
    yield from _quoted(tracebacks.evidence(incident.cause), limit)
    for label, text in facts(run, incident):
        yield _labelled(label, text)


def find(run: RunState, number: int) -> IncidentState:
    """The incident with that number. Raises JournalError if there was none, or it is no longer kept."""
    log = run.incident_log
    kept = list(log.recent)
    for group in log.groups.values():
        # A group keeps these two, however old they are.
        kept += [group.first, group.last]
    for incident in kept:
        if incident.number == number:
            return incident
    if 0 < number <= log.count:
        raise JournalError(
            f"Only the latest {len(log.recent)} incidents are told. See this one with "
            "`otptorch logs RUN_DIR --event incident`."
        )
    raise JournalError(f"There is no incident {number}: this run had {count(log.count, 'incident')}.")


def in_full(run: RunState, incident: IncidentState, last_output: Sequence[str]) -> Iterator[StyledLine]:
    """One incident with its whole traceback, the other ranks' stacks, and its culprit's `last_output`."""
    yield from _explain(run, incident, limit=None)
    others = {path: stack for path, stack in incident.stacks.items() if path != incident.culprit.path}
    if others:
        yield from _section("Where the other ranks were")
        yield from stacks(others, limit=2 * _EVIDENCE_LINES)
    if last_output:
        yield from _section(f"The last output of {incident.culprit.path}")
        yield from block("\n".join(last_output), 4)
    group = incident.group
    if incident.recovered_at is not None and group.count > 1:
        text = f"It is one of {group.count} like it"
        if group.cost:
            text += f", which cost {duration(group.cost)} in all"
        yield StyledLine()
        yield StyledLine(f"{text}.", "faint")


def stacks(by_path: Mapping[str, str], *, limit: int | None) -> Iterator[StyledLine]:
    """Each different stack once, under the processes that share it."""
    for paths, stack in tracebacks.group_by_stack(by_path):
        yield StyledLine(f"{count(len(paths), 'process', 'es')}: {some(paths, 8)}")
        yield from _quoted(stack or "It gave no stack.", limit)
