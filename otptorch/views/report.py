"""`otptorch report`: one HTML file that needs nothing else, and has no script."""

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from otptorch.journal import JournalError
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.journal.stories import Story
from otptorch.views import summary, tracebacks
from otptorch.views.charts import chart
from otptorch.views.lines import Line, render
from otptorch.views.story import brief, facts
from otptorch.views.terminal import plain
from otptorch.views.tree import tree
from otptorch.views.words import duration

_STORIES, _JOBS, _EVIDENCE_LINES = 300, 8, 24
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


def _tag(name: str, *children: str | Iterable[str], **attributes: str) -> _Markup:
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    inside = "".join(part if isinstance(part, _Markup) else html.escape(plain(part)) for part in parts)
    pairs = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return _Markup(f"<{name}{pairs}>{inside}</{name}>")


def write_report(file: Path, run: RunState, others: Sequence[tuple[str, RunState]] = ()) -> None:
    """`others` are named runs whose loss is drawn beside this one's."""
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


def _paragraph(line: Line) -> _Markup:
    return _tag("p", line.text, class_=line.tone)


def _body(run: RunState, others: Sequence[tuple[str, RunState]]) -> Iterator[str]:
    headline = summary.headline(run)
    yield _tag("h1", headline.text, class_=headline.tone)
    yield from map(_paragraph, [summary.toll(run), *summary.suspects(run)])
    if run.fatal and run.status == "gave_up":
        yield _tag("h2", "What ended it")
        yield _story(run, run.fatal, open="")
    jobs = list(run.jobs.values())[:_JOBS]
    for job in jobs:
        if len(run.jobs) > 1:
            yield _tag("h2", job.path)
        yield _tag("div", _tiles(run, job), class_="tiles")
        rivals = [(name, rival) for name, other in others if (rival := _counterpart(other, job))]
        yield _Markup(chart(run, job, rivals))
    if len(run.jobs) > _JOBS:
        yield _paragraph(Line(f"Only the first {_JOBS} of {len(run.jobs)} jobs are drawn.", "faint"))
    stories = run.incidents[-_STORIES:]
    if kinds := summary.kinds(run):
        yield _tag("h2", "What broke")
        rows = []
        for repeats in kinds:
            *cells, latest = summary.kind_row(repeats)[0]
            is_told = repeats.last.number >= stories[0].number
            rows.append(
                [*cells, _tag("a", latest, href=f"#incident-{repeats.last.number}") if is_told else latest]
            )
        yield _table(summary.KIND_HEADS, rows, "list")
    for job in jobs:
        if shares := summary.time_shares(run, job):
            yield _tag("h2", f"Where the time of {job.path}'s replicas went")
            rows = [[name, f"{share:.1%}", duration(each), _MEANINGS[name]] for name, each, share in shares]
            yield _table(("", "share", "replica time", ""), rows, "list wide")
    if stories:
        yield _tag(
            "h2", "Incidents" if len(stories) == run.stories.count else f"The latest {_STORIES} incidents"
        )
        yield from (_story(run, story, anchor=f"incident-{story.number}") for story in stories)
    yield _tag("h2", "The tree")
    yield _tag("pre", "\n".join(render(line, colour=False) for line in tree(run, siblings=8)[:500]))
    yield _paragraph(Line(f"Run {run.run_id} on {run.host or 'an unknown host'}.", "faint"))


def _counterpart(other: RunState, job: JobState) -> JobState | None:
    return other.jobs.get(job.path) or next(iter(other.jobs.values()), None)


def _tiles(run: RunState, job: JobState) -> Iterator[str]:
    goodput, stories = job.goodput(run.end), run.incidents_of(job)
    times = sorted(story.recovered_at - story.at for story in stories if story.recovered_at is not None)
    tiles = {
        "steps": str(job.step) if job.quorum_id else "",
        "loss": summary.loss_change(job, "→"),
        "goodput" if job.quorum_id else "up": "" if goodput is None else f"{goodput:.1%}",
        "replicas": str(len(job.lanes)),
        "median time to come back": duration(times[len(times) // 2]) if times else "",
    }
    return (_tag("div", _tag("b", value), _tag("span", name)) for name, value in tiles.items() if value)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]], style: str) -> _Markup:
    lines = (_tag("tr", (_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", (_tag("th", head) for head in heads)), lines, class_=style)


def _story(run: RunState, story: Story, anchor: str = "", **attributes: str) -> _Markup:
    evidence = tracebacks.shorten(tracebacks.evidence(story.cause), _EVIDENCE_LINES)
    rows = (_tag("tr", _tag("th", label), _tag("td", text)) for label, text in facts(run, story))
    # A link to something inside a closed <details> opens it.
    inside = _tag("div", _tag("pre", evidence) if evidence else "", _tag("table", rows), id=anchor or "end")
    return _tag("details", _tag("summary", brief(story)), inside, **attributes)
