"""How fast a run folder grows, and reading one that turns its files over."""

import msgspec
import pytest

from otptorch.journal import output, read_events, thinning
from otptorch.journal.events import AllocationGranted, Logged, QuorumChanged, StepCommitted
from otptorch.journal.folder import record
from otptorch.journal.journal import Journal, Output
from otptorch.journal.reader import Reader
from otptorch.journal.thinning import Thinner


def commit(step, replica, attempt=1):
    path = f"llama/replica-{replica}/trainers"
    return StepCommitted(step, step, 2.3456789012345, step, path=path, replica=replica, attempt=attempt)


def hosts(number):
    return AllocationGranted([f"n{each}" for each in range(number)], [])


def test_a_month_on_a_thousand_hosts_is_under_a_gigabyte():
    (thinner := Thinner()).judge(hosts(1000), 0)
    journal, written = Journal(), []
    for step in range(40):  # Of 1,000 replicas, four times a second.
        for replica in range(1000):
            if thinner.judge(event := commit(10**6 + step, replica), step / 4) is not None and step >= 4:
                journal.emit(event)
                written.append(len(msgspec.json.encode(event)))
    assert len(written) == 9 and max(written) * 31 * 86400 < 10**9


def test_thinning_keeps_the_commits_that_show_a_recovery():
    (thinner := Thinner()).judge(hosts(17), 0)
    assert [thinner.judge(commit(step, 0), 0) for step in (1, 2, 3)] == [0, None, None]
    assert thinner.judge(commit(3, 0, attempt=2), 0) == 2
    thinner.judge(QuorumChanged(1, [0], path="llama"), 0)
    assert [thinner.judge(commit(step, 0, attempt=2), 0) for step in (4, 5)] == [0, None]


@pytest.mark.parametrize(("size", "steps"), [(16, list(range(50))), (17, [0])])
def test_only_a_large_runs_file_is_thinned_and_never_its_subscribers(tmp_path, monkeypatch, size, steps):
    monkeypatch.setattr(thinning, "COMMIT_SECONDS", 3600)
    with record(journal := Journal(), tmp_path):
        journal.emit(hosts(size))
        journal.subscribers.append((heard := []).append)
        for step in range(50):
            journal.emit(commit(step, 0))
        journal.emit(commit(50, 0, attempt=2))
    *written, last = read_events(tmp_path, StepCommitted)
    assert ([event.step for event in written], last.thinned, len(heard)) == (steps, 50 - len(steps), 51)


def test_a_flood_of_records_is_cut_and_counted():
    thinner, line = Thinner(), Logged("info", "mine", "again")
    assert sum(thinner.judge(line, 0) is not None for _ in range(10_500)) == 10_000
    assert thinner.judge(line, 2) == 500


def test_a_reader_keeps_its_place_through_torn_lines_and_segments(tmp_path):
    with record(journal := Journal(), tmp_path / "whole"):
        for step in range(9):
            journal.emit(commit(step, 0))
    reader, newest, seen = Reader(tmp_path, pytest.fail), tmp_path / "events.jsonl", []
    for step, line in enumerate((tmp_path / "whole/events.jsonl").read_bytes().splitlines(keepends=True)):
        for piece in (line[:20], line[20:-1], line[-1:]):
            with newest.open("ab") as file:
                file.write(piece)
            if step not in (3, 4, 5):
                seen += [event.step for event in reader.read()]
        if step % 2:
            newest.rename(tmp_path / f"events.{step // 2 + 1}.jsonl")
    assert seen == list(range(9))


def test_output_is_bounded_and_can_be_followed_as_its_file_turns_over(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "MOST_FILE_BYTES", 100)
    files, file = output.OutputFiles(tmp_path, "run"), output.output_file(tmp_path, "run", "root/p", 1)
    tail, followed = output.OutputTail(file), b""
    lines = [b"line %04d\n" % number for number in range(205)]
    for number, line in enumerate(lines):
        files.append(Output("root/p", 1, 1, line, echo=False))
        followed += b"".join(tail.read()) if number % 3 == 0 else b""
    assert followed == b"".join(lines)
    assert b"".join(output.OutputTail(file).read()) == b"".join(lines[190:])
    assert sum(each.stat().st_size for each in file.parent.iterdir()) == 150
