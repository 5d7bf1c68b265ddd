"""`otptorch report`: one HTML file that needs nothing else, and has no script."""

import html
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from otptorch.journal import JournalError
from otptorch.journal.incidents import IncidentState
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views import summary, tracebacks
from otptorch.views.charts import chart, logged_chart
from otptorch.views.formatting import duration
from otptorch.views.incidents import brief, facts
from otptorch.views.lines import StyledLine, render
from otptorch.views.terminal import plain
from otptorch.views.tree import tree

# These bound the size of the page.
_MOST_INCIDENTS = 300
_MOST_JOBS = 8
_MOST_TREE_LINES = 500
_EVIDENCE_LINES = 24
# A browser then runs no script and fetches nothing, even if a user's text did get past the escaping.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MEANINGS = {
    "training": "steps that were kept",
    "discarded": "from a replica's last sync until its failure was found, hangs included",
    "stalled": "rounds far longer than usual, as when the healthy wait for a replica that hangs",
    "restarting": "stopping the old processes and starting new ones",
    "queued": "waiting for hosts",
    "joining": "setting up, and waiting for a peer to give the state",
    "healing": "receiving the state from a peer",
    "redone": "steps that a return to a checkpoint undid",
    "starting": "a replica's first start, after others had begun",
}
_CSS = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d2733 }
body { max-width: 1100px; margin: 24px auto; padding: 0 20px }
h1 { font-size: 22px; margin: 0 0 4px } h2 { font-size: 17px; margin: 24px 0 8px } p { margin: 4px 0 }
svg { width: 100%; height: auto } svg text { font-family: system-ui, sans-serif !important }
.tiles { display: flex; flex-wrap: wrap; gap: 10px; margin: 14px 0 }
.tiles div { flex: 1; background: #f3f5f7; border-radius: 6px; padding: 8px 14px; white-space: nowrap }
.tiles b { display: block; font-size: 21px } .tiles span, .faint, th { color: #5c6b7a }
.warning { color: #8a5300 } .error { color: #b3261e }
table { border-collapse: collapse } th { text-align: left; font-weight: 500 }
td, th { padding: 3px 18px 3px 0; vertical-align: top } td, summary, p { overflow-wrap: anywhere }
.list { width: 100% } .list tr, details { border-bottom: 1px solid #e8ebee }
.list td:nth-child(-n+3), .list td:last-child, details th { white-space: nowrap }
.list.wide td:last-child { white-space: normal }
details { padding: 4px 0 } summary { cursor: pointer } details table { margin: 6px 18px }
pre { background: #f3f5f7; border-radius: 6px; padding: 10px; font-size: 12.5px; overflow-x: auto }
"""


class _Markup(str):
    """HTML of our own. Any other string is text."""


def _escaped(part: str) -> str:
    if isinstance(part, _Markup):
        return part
    return html.escape(plain(part))


def _tag(name: str, *children: str | Iterable[str], **attributes: str) -> _Markup:
    """An element whose children are escaped, unless they are markup. Write `class_` for `class`."""
    parts: list[str] = []
    for child in children:
        if isinstance(child, str):
            parts.append(child)
        else:
            parts += child
    inside = "".join(map(_escaped, parts))
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{pairs}>{inside}</{name}>")


def write_report(file: Path, run: RunState, others: Sequence[tuple[str, RunState]] = ()) -> None:
    """Writes the page for `run`. `others` are named runs whose loss is drawn beside its own.

    Raises JournalError if the file cannot be written.
    """
    head = _Markup(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
    )
    title = _tag("title", f"{run.name}: otptorch report")
    page = _tag(
        "html",
        _tag("head", head, title, _tag("style", _Markup(_CSS))),
        _tag("body", _body(run, others)),
        lang="en",
    )
    try:
        file.write_text(f"<!DOCTYPE html>\n{page}\n", encoding="utf-8")
    except OSError as error:
        raise JournalError(f"Cannot write {file} ({error.strerror}). Name another file with --out.") from None


def _paragraph(line: StyledLine) -> _Markup:
    return _tag("p", line.text, class_=line.tone)


def _body(run: RunState, others: Sequence[tuple[str, RunState]]) -> Iterator[str]:
    headline = summary.headline(run)
    yield _tag("h1", headline.text, class_=headline.tone)
    yield from map(_paragraph, [summary.total_cost(run), *summary.warnings(run)])
    if run.fatal and run.status == "gave_up":
        yield _tag("h2", "What ended it")
        yield _incident(run, run.fatal, open="")
    jobs = list(run.jobs.values())[:_MOST_JOBS]
    for job in jobs:
        yield from _job(run, job, others)
    if len(run.jobs) > _MOST_JOBS:
        yield _paragraph(
            StyledLine(f"Only the first {_MOST_JOBS} of {len(run.jobs)} jobs are drawn.", "faint")
        )
    incidents = run.incidents[-_MOST_INCIDENTS:]
    yield from _what_broke(run, incidents)
    for job in jobs:
        yield from _where_time_went(run, job)
    yield from _incidents(run, incidents)
    yield _tag("h2", "The tree")
    lines = tree(run, siblings=8)[:_MOST_TREE_LINES]
    yield _tag("pre", "\n".join(render(line, colour=False) for line in lines))
    yield _paragraph(StyledLine(f"Run {run.run_id} on {run.host or 'an unknown host'}.", "faint"))


def _job(run: RunState, job: JobState, others: Sequence[tuple[str, RunState]]) -> Iterator[str]:
    if len(run.jobs) > 1:
        yield _tag("h2", job.path)
    yield _tag("div", _tiles(run, job), class_="tiles")
    # From each other run we take the job with the same path, or else its first.
    compared = []
    for name, other in others:
        if other.jobs:
            first = next(iter(other.jobs.values()))
            compared.append((name, other.jobs.get(job.path, first)))
    yield _Markup(chart(run, job, compared))
    if job.numbers:
        yield _tag("h2", f"What {job.path} logged")
        yield _Markup(logged_chart(job))
        yield _table(summary.LOGGED_HEADINGS, [cells for cells, _ in summary.logged_rows(job)], "list")


def _tiles(run: RunState, job: JobState) -> Iterator[str]:
    """The job's main figures, as far as they are known."""
    if job.quorum_id:
        yield _tile("steps", str(job.step))
    if job.samples is not None:
        yield _tile("samples", f"{job.samples:,}")
    if job.steps_redone:
        yield _tile("steps done again", str(job.steps_redone))
    loss = summary.loss_change(job, "→")
    if loss:
        yield _tile("loss", loss)
    goodput = job.goodput(run.end)
    if goodput is not None:
        yield _tile(summary.goodput_label(job), f"{goodput:.1%}")
    yield _tile("replicas", str(len(job.replicas)))
    times = [each.recovered_at - each.at for each in run.incidents_of(job) if each.recovered_at is not None]
    if times:
        yield _tile("median time to come back", duration(statistics.median_high(times)))


def _tile(name: str, value: str) -> _Markup:
    return _tag("div", _tag("b", value), _tag("span", name))


def _what_broke(run: RunState, on_page: Sequence[IncidentState]) -> Iterator[str]:
    """A row for each kind of failure. It links to the latest of them, if that is among those `on_page`."""
    rows = []
    for group in summary.costliest_groups(run):
        cells, _ = summary.group_row(group)
        latest = cells[-1]
        if group.last.number >= on_page[0].number:
            latest = _tag("a", latest, href=f"#incident-{group.last.number}")
        rows.append([*cells[:-1], latest])
    if rows:
        yield _tag("h2", "What broke")
        yield _table(summary.GROUP_HEADINGS, rows, "list")


def _where_time_went(run: RunState, job: JobState) -> Iterator[str]:
    shares = summary.time_shares(run, job)
    if shares:
        yield _tag("h2", f"Where the time of {job.path}'s replicas went")
        rows = [[name, f"{share:.1%}", duration(seconds), _MEANINGS[name]] for name, seconds, share in shares]
        yield _table(("", "share", "replica time", ""), rows, "list wide")


def _incidents(run: RunState, incidents: Sequence[IncidentState]) -> Iterator[str]:
    if not incidents:
        return
    if len(incidents) == run.incident_log.count:
        yield _tag("h2", "Incidents")
    else:
        yield _tag("h2", f"The latest {_MOST_INCIDENTS} incidents")
    for incident in incidents:
        yield _incident(run, incident, anchor=f"incident-{incident.number}")


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], style: str) -> _Markup:
    lines = (_tag("tr", (_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", (_tag("th", heading) for heading in headings)), lines, class_=style)


def _incident(run: RunState, incident: IncidentState, anchor: str = "", **attributes: str) -> _Markup:
    evidence = tracebacks.shorten(tracebacks.evidence(incident.cause), _EVIDENCE_LINES)
    rows = (_tag("tr", _tag("th", label), _tag("td", text)) for label, text in facts(run, incident))
    if evidence:
        evidence = _tag("pre", evidence)
    # The anchor goes inside, because a link to something within a closed <details> opens it.
    inside = _tag("div", evidence, _tag("table", rows), id=anchor or "end")
    return _tag("details", _tag("summary", brief(incident)), inside, **attributes)
