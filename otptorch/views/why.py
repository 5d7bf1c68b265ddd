"""`otptorch why`: what broke, where, and what it cost."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from otptorch.journal import JournalError
from otptorch.journal.state import RunState
from otptorch.journal.stories import Repeats, Story
from otptorch.views import summary, tracebacks
from otptorch.views.lines import Line, block, table
from otptorch.views.story import brief, facts, title
from otptorch.views.words import count, duration, some

_KINDS_TOLD = 12
_REPEATS_LISTED = 4
_EVIDENCE_LINES = 6
_RUNS_LISTED = 5


def overview(run: RunState, runs: Sequence[RunState], folder: Path, *, every: bool) -> Iterator[Line]:
    yield summary.headline(run)
    yield from summary.progress(run)
    yield summary.toll(run)
    yield from summary.suspects(run)
    fatal = run.fatal if run.status == "gave_up" else None
    if fatal:
        yield from _section("What ended it")
        yield from _tell(run, fatal, limit=5 * _EVIDENCE_LINES)
    if kinds := summary.kinds(run):
        yield from _section("What broke")
        yield from table(summary.KIND_HEADS, [summary.kind_row(each) for each in kinds[:_KINDS_TOLD]], 2)
        if rest := kinds[_KINDS_TOLD:]:
            yield Line(
                f"  and {count(sum(each.count for each in rest), 'incident')} of {len(rest)} other kinds"
            )
        yield from _time(run)
        if every:
            yield from _every(run)
        elif untold := [each for each in kinds[:_KINDS_TOLD] if each.last is not fatal or each.count > 1]:
            yield from _section("The latest of each kind")
            for repeats in untold:
                yield from _latest(run, repeats, fatal)
        chosen = "" if run is runs[-1] else f" --run {run.run_id}"
        yield Line(f"One in full: otptorch why {shlex.quote(str(folder))} NUMBER{chosen}", "faint")
    else:
        yield from _time(run)
    if others := [each for each in runs if each is not run]:
        yield from _section(f"This folder has {count(len(others), 'other run')}. Choose one with --run")
        for other in others[-_RUNS_LISTED:]:
            incidents = count(other.stories.count, "incident")
            yield Line(f"  {other.run_id}  {incidents}. {summary.headline(other).text}")


def _section(name: str) -> list[Line]:
    return [Line(), Line(name, "heading")]


def _time(run: RunState) -> Iterator[Line]:
    for job in run.jobs.values():
        if shares := summary.time_shares(run, job):
            yield from _section(f"Where the time of {job.path}'s replicas went")
            yield Line(
                "  " + ", ".join(f"{name} {share:.1%}" for name, _, share in shares if share >= 0.0005)
            )


def _every(run: RunState) -> Iterator[Line]:
    kept = len(run.stories.recent)
    yield from _section("Every incident" if kept == run.stories.count else f"The latest {kept} incidents")
    for story in run.stories.recent:
        yield from _tell(run, story, limit=_EVIDENCE_LINES)
        yield Line()


def _latest(run: RunState, repeats: Repeats, told: Story | None) -> Iterator[Line]:
    if repeats.last is told:
        yield Line(f"{title(told)}, told above", "error")
    else:
        yield from _tell(run, repeats.last, limit=_EVIDENCE_LINES)
    earlier = [each for each in run.stories.recent if each.repeats is repeats and each is not repeats.last]
    for number, story in enumerate(reversed(earlier[-_REPEATS_LISTED:])):
        yield Line(f"    {'' if number else 'earlier':<10}{brief(story)}")
    if unlisted := repeats.count - 1 - min(len(earlier), _REPEATS_LISTED):
        yield Line(f"    {'':<10}and {unlisted} more, from #{repeats.first.number} on")
    yield Line()


def _tell(run: RunState, story: Story, *, limit: int | None) -> Iterator[Line]:
    yield Line(title(story), "error")
    evidence = tracebacks.evidence(story.cause)
    yield from block(evidence if limit is None else tracebacks.shorten(evidence, limit), 4)
    for label, text in facts(run, story):
        yield Line(f"    {label:<10}{text}")


def find(run: RunState, number: int) -> Story:
    ends = (story for each in run.stories.repeats.values() for story in (each.first, each.last))
    if story := next((each for each in (*run.stories.recent, *ends) if each.number == number), None):
        return story
    if 0 < number <= run.stories.count:
        raise JournalError(
            f"Only the latest {len(run.stories.recent)} incidents are told. See this one with "
            "`otptorch logs RUN_DIR --event incident`."
        )
    raise JournalError(f"There is no incident {number}: this run had {count(run.stories.count, 'incident')}.")


def in_full(run: RunState, story: Story, last_output: Sequence[str]) -> Iterator[Line]:
    yield from _tell(run, story, limit=None)
    if others := {path: stack for path, stack in story.stacks.items() if path != story.culprit.path}:
        yield from _section("Where the other ranks were")
        yield from stacks(others, limit=2 * _EVIDENCE_LINES)
    if last_output:
        yield from _section(f"The last output of {story.culprit.path}")
        yield from block("\n".join(last_output), 4)
    if story.recovered_at is not None and story.repeats.count > 1:
        repeats = story.repeats
        cost = f", which cost {duration(repeats.cost)} in all" if repeats.cost else ""
        yield from (Line(), Line(f"It is one of {repeats.count} like it{cost}.", "faint"))


def stacks(by_path: Mapping[str, str], *, limit: int | None) -> Iterator[Line]:
    for paths, stack in tracebacks.alike(by_path):
        yield Line(f"{count(len(paths), 'process', 'es')}: {some(paths, 8)}")
        text = stack or "It gave no stack."
        yield from block(text if limit is None else tracebacks.shorten(text, limit), 4)
