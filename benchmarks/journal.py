"""How long the views take over a large journal, and how much memory. A JSON line for each case.

    python -m benchmarks.journal [--events 1000000] [--events-per-failure 500]

The journal is made up: 64 replicas of 8 ranks that commit each step, with ranks that fail, restart and heal.
Each view runs as a user would run it, in a process of its own, on a quarter of the events and on all of them.
Seconds include Python's start. Memory is the process's peak resident size.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from benchmarks.measuring import show
from otptorch.journal import events
from otptorch.journal.causes import Party, Raised

REPLICAS, RANKS = 64, 8
VIEWS = (["why"], ["tree"], ["report"], ["logs", "--level", "error"])


def _place(replica: int, attempt: int, rank: int | None = None) -> dict:
    place = {"path": f"llama/replica-{replica}/trainers", "replica": replica, "attempt": attempt}
    if rank is None:
        return place
    return place | {
        "path": f"{place['path']}/{rank}",
        "rank": rank,
        "host": f"n{replica}",
        "pid": 1000 + rank,
    }


def _start(replica: int, attempt: int) -> Iterator[events.Event]:
    return (events.ChildStarted(**_place(replica, attempt, rank)) for rank in (None, *range(RANKS)))


def _failure(replica: int, attempt: int, step: int) -> Iterator[events.Event]:
    frames = "".join(
        f'  File "/code/model.py", line {line}, in forward\n    x = f(x)\n' for line in range(30)
    )
    cause = Raised("RuntimeError", f"bad batch {step}", f"{frames}RuntimeError: bad batch {step}")
    yield events.QuorumChanged(2 * step, [each for each in range(REPLICAS) if each != replica], path="llama")
    culprit, *victims = (
        Party(f"llama/replica-{replica}/trainers/{n}", replica, n, f"n{replica}") for n in range(RANKS)
    )
    for rank in range(RANKS):
        reason = ("shutdown", None) if rank else ("crash", cause)
        yield events.ChildExited(*reason, **_place(replica, attempt, rank))
    yield events.Incident(culprit, victims, cause, 1, **_place(replica, attempt))
    yield events.ChildExited("crash", cause, **_place(replica, attempt))
    yield events.RestartDecided(
        "trainers", ["trainers"], 1, 3, 0, True, path=f"llama/replica-{replica}", replica=replica
    )
    yield from _start(replica, attempt + 1)
    yield events.QuorumChanged(2 * step + 1, list(range(REPLICAS)), path="llama")
    donor = (replica + 1) % REPLICAS
    yield events.HealFinished(donor, step, 1 << 30, 0.01, {"transfer": 0.01}, **_place(replica, attempt + 1))


def _run(events_per_failure: int) -> Iterator[events.Event]:
    attempts = [1] * REPLICAS
    yield events.RunStarted(sys.argv, path="llama")
    for replica in range(REPLICAS):
        yield from _start(replica, 1)
    yield events.QuorumChanged(1, list(range(REPLICAS)), path="llama")
    for step in itertools.count(1):
        for replica, attempt in enumerate(attempts):
            yield events.StepCommitted(step, step, 2 + 8 / step**0.3, step, **_place(replica, attempt))
        if step % max(events_per_failure // REPLICAS, 1) == 0:
            yield from _failure(replica := step % 61, attempts[replica], step)
            attempts[replica] += 1


def write(folder: Path, count: int, events_per_failure: int) -> int:
    """Returns the journal's size."""
    start = datetime(2026, 1, 1, tzinfo=UTC)
    with (folder / "events.jsonl").open("wb") as file:
        for seq, event in enumerate(itertools.islice(_run(events_per_failure), count), 1):
            event.v, event.run_id, event.seq, event.level = (
                1,
                "20260101-000000-abcd",
                seq,
                events.level_of(event),
            )
            event.timestamp = (start + timedelta(seconds=seq / REPLICAS)).isoformat(timespec="microseconds")
            file.write(msgspec.json.encode(event) + b"\n")
        return file.tell()


def measure(folder: Path, name: str, *words: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds and megabytes."""
    argv, began = [sys.executable, "-m", "otptorch", name, str(folder), *words], time.monotonic()
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(argv[0], argv, os.environ, file_actions=quiet), 0)
    if status:
        raise SystemExit(f"otptorch {name} failed.")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--events-per-failure", type=int, default=500)
    options = parser.parse_args()
    for count in (options.events // 4, options.events):
        with tempfile.TemporaryDirectory() as name:
            size = write(folder := Path(name), count, options.events_per_failure)
            for view in VIEWS:
                figures = zip(("seconds", "cpu_s", "megabytes"), measure(folder, *view), strict=True)
                show({"case": f"{view[0]}, {count:,} events", **dict(figures)})
            page = (folder / "report.html").stat().st_size
            show({"case": f"files, {count:,} events", "journal_mb": size / 1e6, "report_kb": page / 1e3})


if __name__ == "__main__":
    main()
