"""Runs otptorch beside its peers, and prints a table of figures and targets. Use an idle machine."""

import argparse
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import psutil

from benchmarks.report import save_row, surroundings
from benchmarks.rows import ROWS
from benchmarks.sitting import ISOLATED, ROOT, Sitting

BUSY_PERCENT = 15


def parse():
    rows = "rows:\n" + "\n".join(f"  {name:14}{row.__doc__}" for name, row in ROWS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", None, __doc__, rows, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="default: all")
    add("--out", type=Path, help="a new folder, or an earlier one to add to (default: in build/bench)")
    add("--peers", type=Path, default=ROOT / "build/peers", help="their environment (default: build/peers)")
    add("--no-peers", action="store_const", dest="peers", const=None, help="measure otptorch alone")
    add("--quick", action="store_true", help="short runs, which show only that the rows work")
    options = parser.parse_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}. Choose from: {', '.join(ROWS)}.")
    if options.peers and not (options.peers / "bin/python").exists():
        parser.error(f"{options.peers} has no Python. `make bench` installs the peers; or pass --no-peers.")
    if not shutil.which(ISOLATED[0]) or subprocess.run([*ISOLATED, "true"]).returncode:
        parser.error("cannot make namespaces. Install util-linux and iproute2, and allow user namespaces.")
    return options


def main():
    options = parse()
    folder = options.out or ROOT / "build/bench" / f"{datetime.now():%Y%m%d-%H%M%S}"
    sitting = Sitting(folder, options.peers and options.peers.absolute(), quick=options.quick)
    common, failed = surroundings(sitting), False
    if options.quick:
        common.append("These were quick runs, whose figures mean little.")
    print(f"Saving in {folder}", file=sys.stderr)
    for name in options.rows or ROWS:
        row, busy = ROWS[name], psutil.cpu_percent(0.5)
        figures = list(row(sitting))
        notes = [*common, *sitting.failures]
        if busy > BUSY_PERCENT:
            notes.append(f"The processors were {busy:.0f}% busy before the row {name}.")
        save_row(folder, name, title=row.__doc__, figures=figures, notes=notes)
        failed |= bool(sitting.failures)
        sitting.failures.clear()
    print((folder / "report.md").read_text(), end="")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
