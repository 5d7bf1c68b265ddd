"""A sitting's folder as Markdown: the figures, and the machine and versions that gave them."""

import json
import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import psutil

from benchmarks.sitting import ROOT

_VERSIONS = """
import sys
from importlib.metadata import version
print(", ".join(f"{name} {version(name)}" for name in sys.argv[1:]))
"""


def _output(*argv):
    return subprocess.run(argv, capture_output=True, text=True, cwd=ROOT).stdout.strip()


def surroundings(sitting):
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    ours = ["otptorch", "torch", "torchft", "torchtitan", "trio"]
    lines = [
        f"{datetime.now(UTC):%Y-%m-%d}, on {cores} cores of {model[1] if model else platform.machine()} with "
        f"{memory:.0f} GiB, Linux {platform.release()} and Python {platform.python_version()}. No GPU.",
        f"Ours: {_output(sitting.python('otptorch'), '-c', _VERSIONS, *ours)}; "
        f"commit {_output('git', 'describe', '--always', '--dirty') or 'unknown'}.",
    ]
    if peers := sitting.python("ray"):
        lines.append(f"Peers: {_output(peers, '-c', _VERSIONS, 'torchmonarch', 'ray', 'torch', 'torchft')}.")
    return lines


def save_row(folder, name, **row):
    """A row that is run again takes the place of the earlier one."""
    path = folder / "rows.json"
    rows = (json.loads(path.read_text()) if path.exists() else {}) | {name: row}
    path.write_text(json.dumps(rows, indent=1))
    (folder / "report.md").write_text(markdown(rows.values()))


def markdown(rows):
    table = [("Work", "Figure", "otptorch", "Beside it", "Target", "Verdict"), ("---",) * 6]
    notes = []
    for row in rows:
        table += [("" if number else row["title"], *figure) for number, figure in enumerate(row["figures"])]
        notes += row["notes"]
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |" for cells in table]
    return "\n".join([*lines, "", *(f"- {note}" for note in dict.fromkeys(notes)), ""])
