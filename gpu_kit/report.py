"""The kit's report: what each check came to, as Markdown."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gpu_kit.processes import CommandFailed

# A script that the kit runs puts a line into the report by printing it after this.
NOTE = "note: "
FAILURE_LINES = 60


@dataclass(frozen=True)
class Result:
    """One row of the report. `notes` are figures or reasons, and `detail` is shown below the table."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    notes: Sequence[str] = ()
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status:8}{self.name}: {'; '.join(self.notes)}".removesuffix(": ")


def note(text: str) -> None:
    print(f"{NOTE}{text}", flush=True)


def notes_in(output: str) -> list[str]:
    return [line.removeprefix(NOTE) for line in output.splitlines() if line.startswith(NOTE)]


def failure(name: str, error: CommandFailed) -> Result:
    """Keeps the figures that the command gave before it failed, and the end of its output."""
    last_lines = [line[:400] for line in error.output.splitlines()[-FAILURE_LINES:]]
    return Result(name, "failed", [*notes_in(error.output), str(error)], "\n".join(last_lines))


def summary(results: Sequence[Result]) -> str:
    counts = Counter(result.status for result in results)
    return f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"


def render(headline: str, results: Sequence[Result]) -> str:
    lines = ["# otptorch GPU kit", "", headline, "", "| Check | Result | Notes |", "|---|---|---|"]
    for result in results:
        cells = [result.name, result.status, "; ".join(result.notes)]
        escaped = [" ".join(cell.split()).replace("|", r"\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    for result in results:
        if result.detail:
            lines += ["", f"## {result.name}", "", textwrap.indent(result.detail.rstrip(), "    ")]
    return "\n".join(lines) + "\n"
