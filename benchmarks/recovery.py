"""What a kill costs a training job, seen from outside. Every system runs the same train.py.

Kills hit one replica after another: first `--lone` of them, each once the job has recovered from the last,
then `--kills` on a fixed clock. One JSON line has the figures, under "lone" and "clocked":

step_ms        the median step before the first kill
stall_steps    the other replicas' longest pause after a kill, beyond a normal step (median of kills)
heal_steps     the same, within the 2 s before the replacement's first step
rejoin_s       from a kill until a new process of that replica commits a step (median; null if none did)
goodput        distinct (replica, step) pairs committed, over what the fault-free pace would have given
diverged       steps at which two replicas last logged different weights
process_mib    how far any trainer's peak resident memory rose above a trainer's before the first kill
machine_mib    the same for all anonymous and shared memory of the machine, sampled every 20 ms
"""

import argparse
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import running, show, wait_for

HERE = Path(__file__).resolve().parent
BIN = Path(sys.executable).parent
WARM_UP_SECONDS = 1.0
SETTLE_SECONDS = 1.0
JOIN_SECONDS = 2.0


class Commit(NamedTuple):
    time: float
    replica: int
    step: int
    pid: int
    checksum: str


class Kill(NamedTuple):
    victim: Commit
    time: float
    until: float  # The next kill, or the end.


def launchers(replicas, folder):
    monarch = [sys.executable, HERE / "under_monarch.py", replicas]
    ray = [sys.executable, HERE / "under_ray.py", replicas]
    restarts = ["--max-restarts", 1000]
    launch = [BIN / "otptorch", "launch", "--replicas", replicas, "--nproc-per-node", 1]
    return {
        "otptorch": [*launch, *restarts, "--run-dir", folder / "run"],
        "monarch": [*monarch, 5000],  # TorchFT's default heartbeat timeout, in milliseconds.
        "monarch-tuned": [*monarch, 300],
        "ray-train": [*ray, 5000, 2],  # The same, and Ray Train's default seconds between looks at workers.
        "ray-train-tuned": [*ray, 300, 0.1],
        "torchrun": [BIN / "torchrun", "--standalone", "--nproc-per-node", replicas, *restarts],
    }


def mebibytes(path, *fields):
    found = re.findall(rf"^(?:{'|'.join(fields)}):\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return sum(map(int, found)) / 1024


class Job:
    """A running job, as its log and /proc show it."""

    def __init__(self, process, log, replicas):
        self.commits = []
        self.newest = {}
        self.machine_peak = self.process_peak = 0
        self._process = process
        self._log = log
        self._replicas = replicas
        self._unread = ""
        self._turn = 0

    def look(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"The job ended by itself, with status {self._process.returncode}.")
        *lines, self._unread = (self._unread + self._log.read()).split("\n")
        for at, replica, step, pid, checksum in map(str.split, lines):
            self.commits.append(Commit(float(at), int(replica), int(step), int(pid), checksum))
            self.newest[int(replica)] = self.commits[-1]
        return self.newest

    def watch(self, seconds, until=lambda: False):
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not until():
            self.machine_peak = max(self.machine_peak, self.machine_memory())
            time.sleep(min(left, 0.02))
        self.look()
        self.process_peak = max(self.process_peak, self.process_memory("VmHWM"))

    def machine_memory(self):
        return mebibytes("/proc/meminfo", "AnonPages", "Shmem")

    def process_memory(self, field):
        sizes = [0]
        for commit in self.newest.values():
            with suppress(OSError):
                sizes.append(mebibytes(f"/proc/{commit.pid}/status", field))
        return max(sizes)

    def kill(self, every=None):
        """Kill the next replica, and watch for `every` seconds, or else until the job has recovered."""
        victim, self._turn = self.look()[self._turn % self._replicas], self._turn + 1
        at = time.time()
        try:
            os.kill(victim.pid, signal.SIGKILL)
        except ProcessLookupError:  # It is not back from the last kill yet.
            victim = None
        if every is None and victim:
            self.watch(60, until=lambda: self.look()[victim.replica].pid != victim.pid)
        self.watch(every or SETTLE_SECONDS)
        return Kill(victim, at, time.time())


def pace_of(commits):
    times = defaultdict(list)
    for commit in commits:
        times[commit.replica].append(commit.time)
    return statistics.median(b - a for series in times.values() for a, b in pairwise(series))


def score(commits, kills, pace, replicas):
    start, end = kills[0].time, kills[-1].until
    commits = [commit for commit in commits if commit.time <= end]
    stalls, heals, rejoins = [], [], []
    for victim, at, until in (kill for kill in kills if kill.victim):
        others = sorted(c.time for c in commits if c.replica != victim.replica and at < c.time < until)
        pauses = list(pairwise([at, *others, until]))
        stalls.append(max(b - a for a, b in pauses) / pace - 1)
        returns = (c for c in commits if c.replica == victim.replica and c.pid != victim.pid)
        if back := next((c.time for c in returns if c.time > at), None):
            rejoins.append(back - at)
            if back < until:
                heals.append(max(b - a for a, b in pauses if b > back - JOIN_SECONDS and a < back) / pace - 1)
    before = {(c.replica, c.step) for c in commits if c.time <= start}
    useful = {(c.replica, c.step) for c in commits} - before
    medians = {"stall_steps": stalls, "heal_steps": heals, "rejoin_s": rejoins}
    return {name: statistics.median(values) if values else None for name, values in medians.items()} | {
        "kills": len(stalls),
        "rejoined": len(rejoins),
        "goodput": len(useful) * pace / ((end - start) * replicas),
    }


def diverged(commits):
    checksums = defaultdict(set)
    for commit in {(commit.replica, commit.step): commit for commit in commits}.values():
        checksums[commit.step].add(commit.checksum)
    return sum(len(values) > 1 for values in checksums.values())


def measure(job, options):
    wait_for(lambda: len(job.look()) == options.replicas, "every replica's first step")
    job.watch(WARM_UP_SECONDS)
    warm = len(job.commits)
    job.watch(options.calm)
    job.watch(60, until=lambda: job.look() and len(job.commits) > warm + 2 * options.replicas)
    pace, process, machine = pace_of(job.commits[warm:]), job.process_memory("VmRSS"), job.machine_memory()
    job.machine_peak = machine
    phases = {
        "lone": [job.kill() for _ in range(options.lone)],
        "clocked": [job.kill(options.every) for _ in range(options.kills)],
    }
    return {
        "system": options.system,
        "step_ms": pace * 1e3,
        **{
            name: score(job.commits, kills, pace, options.replicas) for name, kills in phases.items() if kills
        },
        "diverged": diverged(job.commits),
        "process_mib": job.process_peak - process,
        "machine_mib": job.machine_peak - machine,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("system", choices=launchers(0, HERE))
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--calm", type=float, default=3, help="seconds in which the pace is measured")
    parser.add_argument("--lone", type=int, default=0, help="kills that each wait for recovery")
    parser.add_argument("--kills", type=int, default=0, help="kills on the clock")
    parser.add_argument("--every", type=float, default=5, help="seconds between those")
    parser.add_argument("--ballast-mib", type=int, default=0, help="more state to heal")
    options = parser.parse_args()
    env = os.environ | {"OMP_NUM_THREADS": "1", "BALLAST_MIB": str(options.ballast_mib)}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (path := Path(folder, "steps")).touch()
        argv = [*launchers(options.replicas, path.parent)[options.system], HERE / "train.py", path]
        with path.open() as log, running(argv, env=env) as process:
            show(measure(Job(process, log, options.replicas), options))


if __name__ == "__main__":
    main()
