"""A slow or full disk costs events, progress first, and never holds up the caller."""

import errno
import os
import threading
from collections import Counter

import pytest

from otptorch.journal import folder, read_events
from otptorch.journal.events import FaultInjected, StepCommitted
from otptorch.journal.journal import Journal, Output
from otptorch.journal.spool import Spool

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Disk:
    """Stands in for `os` in the journal's writer."""

    def __init__(self):
        self.responsive = threading.Event()
        self.responsive.set()
        self.refusals = 0  # How many more lines find it full.
        self._partial = False

    def __getattr__(self, name):
        return getattr(os, name)

    def write(self, fd, data):
        self.responsive.wait()
        if not self.refusals:
            return os.write(fd, data)
        self._partial = not self._partial
        if self._partial:  # A disk fills up in the middle of a line.
            return os.write(fd, data[:10])
        self.refusals -= 1
        raise OSError(errno.ENOSPC, "No space left on device")


@pytest.fixture
def disk(monkeypatch):
    monkeypatch.setattr(folder, "os", disk := Disk())
    monkeypatch.setattr(folder, "_FLUSH_SECONDS", 600)
    yield disk
    disk.responsive.set()


def tally(run_dir):
    counts = Counter()
    for event in read_events(run_dir):
        counts[event.event] += getattr(event, "count", 1)
    return counts


def emit(journal, *, steps=0, faults=0):
    for step in range(steps):
        journal.emit(StepCommitted(step, step))
    for _ in range(faults):
        journal.emit(FaultInjected("kill"))


@pytest.mark.parametrize("faults", [20, 1000])
def test_a_stalled_disk_drops_progress_first_and_counts_every_loss(tmp_path, disk, monkeypatch, faults):
    monkeypatch.setattr(folder, "_BACKLOG_BYTES", 50_000)
    monkeypatch.setattr(folder, "_REPORT_SECONDS", 600)
    disk.responsive.clear()
    with folder.record(journal := Journal(), tmp_path):
        emit(journal, steps=1000, faults=faults)  # If this waited for the disk, it would wait for ever.
        disk.responsive.set()
    counts = tally(tmp_path)
    assert 0 < counts["step_committed"] < 100
    assert 20 <= counts["fault_injected"] < 100
    assert counts.total() == 1000 + faults


def test_a_full_disk_drops_progress_and_keeps_the_rest_until_there_is_room(tmp_path, disk):
    disk.refusals = 13
    with folder.record(journal := Journal(), tmp_path):
        disk.responsive.clear()
        emit(journal, steps=10, faults=3)
        disk.responsive.set()
    assert tally(tmp_path) == {"fault_injected": 3, "events_dropped": 10}


def test_only_so_many_events_wait_for_room(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(folder, "_HELD_EVENTS", 4)
    disk.refusals = 10
    with folder.record(journal := Journal(), tmp_path):
        disk.responsive.clear()
        emit(journal, faults=10)
        disk.responsive.set()
    assert tally(tmp_path) == {"fault_injected": 4, "events_dropped": 6}


def test_a_disk_that_stays_full_is_reported_to_the_other_subscribers(tmp_path, disk):
    disk.refusals, seen = 10**9, []
    with folder.record(journal := Journal(), tmp_path):
        journal.subscribers.append(seen.append)
        emit(journal, steps=5, faults=5)
    assert (seen[-1].event, seen[-1].count) == ("events_dropped", 10)
    assert (tmp_path / "events.jsonl").read_bytes() == b""


def test_a_disk_that_never_answers_does_not_keep_the_run_from_ending(tmp_path, disk, monkeypatch):
    monkeypatch.setattr(folder, "_FLUSH_SECONDS", 0)
    disk.responsive.clear()
    with folder.record(journal := Journal(), tmp_path):
        emit(journal, faults=5)
    assert tally(tmp_path) == {}


def test_output_that_cannot_be_written_is_counted(tmp_path):
    (tmp_path / "output").touch()
    with folder.record(journal := Journal(), tmp_path):
        journal.output(Output("root/p", 1, 1, b"a\nb\n", echo=False))
    [event] = read_events(tmp_path)
    assert (event.event, event.path, event.lines) == ("output_dropped", "root/p", 2)


def test_a_spool_outlives_a_write_that_raises(capsys):
    spool, written = Spool("test", 10_000), []
    spool.offer(lambda: 1 / 0, 1)
    spool.offer(lambda: written.append("next"), 1)
    spool.close(600)
    assert written == ["next"]
    assert "ZeroDivisionError" in capsys.readouterr().err
