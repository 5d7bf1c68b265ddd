"""Gathers what the report says, and fills the Jinja2 templates with it.

The templates escape every value. Only the charts, which Matplotlib has escaped, are marked as safe.
"""

import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup

from otptorch.journal import JournalError
from otptorch.journal.incidents import IncidentState
from otptorch.journal.jobs import JobState
from otptorch.journal.state import RunState
from otptorch.views import incidents, summary, tracebacks
from otptorch.views.display.lines import render
from otptorch.views.display.terminal import plain
from otptorch.views.formatting import duration
from otptorch.views.report.charts import chart, logged_chart
from otptorch.views.tree import tree

# These bound the size of the page.
_MOST_INCIDENTS = 300
_MOST_JOBS = 8
_MOST_TREE_LINES = 500
_EVIDENCE_LINES = 24


def write_report(file: Path, run: RunState, others: Sequence[tuple[str, RunState]] = ()) -> None:
    """Writes the page for `run`. `others` are named runs whose loss is drawn beside its own.

    Raises JournalError if the file cannot be written.
    """
    jobs = list(run.jobs.values())[:_MOST_JOBS]
    tree_lines = tree(run, siblings=8, height=_MOST_TREE_LINES)
    template = _environment().get_template("page.html")
    page = template.render(
        run=run,
        jobs=jobs,
        charts={job.path: chart(run, job, _counterparts(job, others)) for job in jobs},
        listed=run.incidents[-_MOST_INCIDENTS:],
        tree="\n".join(render(line, colour=False) for line in tree_lines),
    )
    try:
        file.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise JournalError(f"Cannot write {file} ({error.strerror}). Name another file with --out.") from None


def _environment() -> jinja2.Environment:
    """With `StrictUndefined`, a name that a template misspells is an error, and not a blank."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("otptorch.views.report"),
        autoescape=True,
        finalize=_without_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(
        summary=summary, incidents=incidents, figures=_figures, evidence=_evidence, logged_chart=logged_chart
    )
    environment.filters["duration"] = duration
    return environment


def _without_control_characters(value: object) -> object:
    """HTML's escaping leaves them in, and some make a browser show text in another order."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return plain(value)
    return value


def _counterparts(job: JobState, others: Sequence[tuple[str, RunState]]) -> list[tuple[str, JobState]]:
    """From each other run, the job with the same path, or else its first."""
    found = []
    for name, other in others:
        if other.jobs:
            first = next(iter(other.jobs.values()))
            found.append((name, other.jobs.get(job.path, first)))
    return found


def _figures(run: RunState, job: JobState) -> Iterator[tuple[str, str]]:
    """The names and values of the job's main figures, as far as they are known."""
    if job.quorum_id:
        yield "steps", str(job.step)
    if job.samples is not None:
        yield "samples", f"{job.samples:,}"
    if job.steps_redone:
        yield "steps done again", str(job.steps_redone)
    loss = summary.loss_change(job, "→")
    if loss:
        yield "loss", loss
    goodput = job.goodput(run.end)
    if goodput is not None:
        yield summary.goodput_label(job), f"{goodput:.1%}"
    yield "replicas", str(len(job.replicas))
    times = [each.recovered_at - each.at for each in run.incidents_of(job) if each.recovered_at is not None]
    if times:
        yield "median time to come back", duration(statistics.median_high(times))


def _evidence(incident: IncidentState) -> str:
    return tracebacks.shorten(tracebacks.evidence(incident.cause), _EVIDENCE_LINES)
