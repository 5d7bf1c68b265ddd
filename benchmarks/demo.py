"""Kills replicas of `otptorch demo`, which trains with TorchTitan, and reads its journal. One JSON line:

computing_s  from a kill until the replacement has the job's state and starts on its first step (median)
worst_s      the longest of those
commit_s     from a kill until the replacement's work is in a committed sync (median)
phases       the journal's own account of the median recovery
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

from benchmarks.measuring import running, show, wait_for
from otptorch.journal import JournalError, read_events


def moment(event):
    return datetime.fromisoformat(str(event.timestamp)).timestamp()


def first(run_dir, name, replica, after):
    def look():
        time.sleep(0.4)  # Reading the journal takes processor time from the job.
        try:
            events = read_events(run_dir)
            return next(
                (e for e in events if (e.event, e.replica) == (name, replica) and moment(e) > after), None
            )
        except JournalError:
            return None

    return wait_for(look, f"{name} of replica {replica}")


def recover(run_dir, replica):
    first(run_dir, "step_committed", replica, 0)
    starts = [
        e for e in read_events(run_dir) if (e.event, e.replica, e.rank) == ("child_started", replica, 0)
    ]
    at = time.time()
    os.kill(starts[-1].pid, signal.SIGKILL)
    healed = first(run_dir, "heal_finished", replica, at)
    committed = first(run_dir, "step_committed", replica, moment(healed))
    return moment(healed) - at, moment(committed) - at, healed.phases


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--replicas", type=int, default=4)
    options = parser.parse_args()
    demo = [Path(sys.executable).with_name("otptorch"), "demo", "--steps", 100_000, "--fault-every", 0]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as run_dir,
        running([*demo, "--replicas", options.replicas, "--run-dir", run_dir]),
    ):
        recoveries = [recover(run_dir, number % options.replicas) for number in range(options.kills)]
    computing, commits, phases = zip(*sorted(recoveries, key=lambda one: one[0]), strict=True)
    show(
        {
            "computing_s": statistics.median(computing),
            "worst_s": computing[-1],
            "commit_s": statistics.median(commits),
            "phases": phases[len(phases) // 2],
        }
    )


if __name__ == "__main__":
    main()
