"""What ends up in a run folder."""

import errno
import fcntl
import json
import os
from datetime import datetime, timedelta

import pytest
import structlog
import structlog.testing
import trio

import otptorch as otp
from otptorch.journal import read_events
from otptorch.journal.events import ChildStarted, FaultInjected, QuorumChanged, RunStarted, StepCommitted
from otptorch.journal.folder import RunFolderError, record
from otptorch.journal.journal import Journal, Output
from otptorch.journal.output import OutputFiles, output_file


def write(folder, *events, **options):
    with record(journal := Journal(), folder, **options):
        for event in events:
            journal.emit(event)
    return journal


def lines(folder):
    return [json.loads(line) for line in (folder / "events.jsonl").read_text().splitlines()]


async def test_every_line_of_a_run_has_the_envelope(tmp_path):
    async def crash():
        raise ValueError("two\nlines")

    spec = otp.Supervisor("root", [otp.Worker("w", crash)], max_restarts=1)
    with pytest.raises(otp.GaveUp):
        async with otp.open_tree(spec, run_dir=tmp_path):
            await trio.sleep_forever()
    written = lines(tmp_path)
    for seq, line in enumerate(written, 1):
        assert (line["v"], line["run_id"], line["seq"]) == (1, written[0]["run_id"], seq)
        assert datetime.fromisoformat(line["timestamp"]).utcoffset() == timedelta(0)
        assert line["level"] in ("info", "warning", "error")
        assert line["path"] in ("root", "root/w")
    assert (written[0]["event"], written[-1]["event"]) == ("run_started", "run_finished")
    exits = [line for line in written if line["event"] == "child_exited"]
    assert [(line["attempt"], line["reason"]) for line in exits] == [
        (1, "crash"),
        (2, "crash"),
        (1, "gave_up"),
    ]
    assert {line["cause"]["message"] for line in exits} == {"two\nlines"}


def test_path_is_always_written_and_the_other_places_only_where_they_apply(tmp_path):
    write(tmp_path, ChildStarted(), ChildStarted(path="job", replica=0, rank=0))
    bare, placed = lines(tmp_path)
    assert set(bare) == {"v", "run_id", "seq", "timestamp", "level", "event", "path"}
    assert (placed["replica"], placed["rank"]) == (0, 0)


def test_a_used_folder_is_appended_to_under_a_new_run_id(tmp_path):
    first = write(tmp_path, ChildStarted())
    before = (tmp_path / "events.jsonl").read_bytes()
    second = write(tmp_path, ChildStarted())
    assert (tmp_path / "events.jsonl").read_bytes().startswith(before)
    assert [(line["run_id"], line["seq"]) for line in lines(tmp_path)] == [
        (first.run_id, 1),
        (second.run_id, 1),
    ]


def test_a_rerun_starts_on_a_new_line_after_a_torn_one(tmp_path):
    write(tmp_path, FaultInjected("whole"), FaultInjected("torn"))
    file = tmp_path / "events.jsonl"
    file.write_bytes(before := file.read_bytes()[:-20])
    write(tmp_path, FaultInjected("rerun"))
    assert file.read_bytes().startswith(before)
    with pytest.warns(UserWarning, match="line 2"):
        assert [event.kind for event in read_events(tmp_path)] == ["whole", "rerun"]


def test_one_controller_holds_the_folder_at_a_time(tmp_path):
    with record(Journal(), tmp_path), pytest.raises(RunFolderError, match="otptorch stop"):
        write(tmp_path, FaultInjected("intruder"))
    write(tmp_path, FaultInjected("successor"))
    assert [line["kind"] for line in lines(tmp_path)] == ["successor"]


def test_a_copy_of_the_locks_descriptor_does_not_keep_the_lock(tmp_path, monkeypatch):
    flock, copies = fcntl.flock, []

    def flock_and_copy(file, operation):
        copies.append(os.dup(file.fileno()))  # As a fork would.
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_and_copy)
    try:
        write(tmp_path, ChildStarted())
        write(tmp_path, ChildStarted())
    finally:
        for copy in copies:
            os.close(copy)
    assert len(lines(tmp_path)) == 2


def test_a_file_system_without_locks_is_only_a_warning(tmp_path, monkeypatch):
    def refuse(file, operation):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.warns(UserWarning, match="Cannot lock"):
        write(tmp_path, ChildStarted())
    assert len(lines(tmp_path)) == 1


def test_a_folder_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder/events.jsonl").mkdir(parents=True)
    for name in ("file", "file/below", "folder"):
        with pytest.raises(RunFolderError, match="Choose another run folder"):
            write(tmp_path / name)


def test_a_full_file_becomes_a_numbered_segment(tmp_path):
    for steps in (range(30), range(30, 60)):
        write(tmp_path, *(StepCommitted(step, step) for step in steps), segment_bytes=500)
    sizes = {path.name: path.stat().st_size for path in tmp_path.glob("events*")}
    assert {"events.jsonl", "events.1.jsonl", "events.10.jsonl"} <= set(sizes)
    assert max(sizes.values()) < 700
    assert [event.step for event in read_events(tmp_path)] == list(range(60))


def test_values_that_json_lacks_lose_no_event(tmp_path):
    class Tensor:
        def item(self):
            return 1.5

    name = os.fsdecode(b"caf\xe9")
    write(tmp_path, RunStarted([name]), StepCommitted(1, 1, Tensor()), StepCommitted(2, 2, float("nan")))
    started, first, second = read_events(tmp_path)
    assert (started.argv, first.loss, second.loss) == (["caf\\udce9"], 1.5, None)


def test_an_event_is_written_as_it_was_when_emitted(tmp_path):
    participants = [0]
    with record(journal := Journal(), tmp_path):
        for replica in range(1, 50):
            journal.emit(QuorumChanged(replica, participants))
            participants.append(replica)
    assert [len(line["participants"]) for line in lines(tmp_path)] == list(range(1, 50))


def test_each_attempts_output_has_its_own_file(tmp_path):
    with record(journal := Journal(), tmp_path):
        for attempt, data in [(1, b"one "), (2, b"\xff\n"), (1, b"line\n"), (3, b"")]:
            journal.output(Output("root/p", attempt, 1, data, echo=False))
    files = [output_file(tmp_path, journal.run_id, "root/p", attempt) for attempt in (1, 2, 3)]
    assert [file.read_bytes() for file in files if file.exists()] == [b"one line\n", b"\xff\n"]
    assert journal.subscribers == journal.output_subscribers == []


def test_all_subscribers_see_one_order_even_if_one_of_them_emits():
    journal, seen = Journal(), []
    journal.subscribers.append(lambda event: event.seq == 1 and journal.emit(ChildStarted()))
    journal.subscribers.append(lambda event: seen.append(event.seq))
    journal.emit(ChildStarted())
    assert seen == [1, 2]


def test_structlog_is_left_unconfigured(tmp_path, capfd):
    write(tmp_path, ChildStarted())
    assert not structlog.is_configured()
    assert capfd.readouterr() == ("", "")


def test_the_applications_structlog_and_the_journal_do_not_meet(tmp_path):
    capture = structlog.testing.LogCapture()  # It also drops every event that it sees.
    structlog.configure(processors=[structlog.contextvars.merge_contextvars, capture])
    try:
        configured = structlog.get_config()
        with structlog.contextvars.bound_contextvars(user="me"):
            write(tmp_path, ChildStarted())
            structlog.get_logger().info("mine")
        assert structlog.get_config() == configured
    finally:
        structlog.reset_defaults()
    assert [entry["event"] for entry in capture.entries] == ["mine"]
    [line] = lines(tmp_path)
    assert "user" not in line


@pytest.mark.parametrize(
    ("writes", "text"),
    [
        ([(1, b"loss 3"), (2, b"warning"), (1, b"\n")], "loss 3\nwarning\n"),
        ([(2, b"\r10%"), (1, b"loss "), (1, b"3\n"), (2, b"\r20%")], "\r10%\nloss 3\n\r20%"),
        ([(1, b"loss 3\n"), (2, b"warning\n")], "loss 3\nwarning\n"),
    ],
)
def test_no_line_of_an_output_file_mixes_the_two_streams(tmp_path, writes, text):
    files = OutputFiles(tmp_path, "run")
    for fd, data in writes:
        files.append(Output("root/p", 1, fd, data, echo=False))
        files.append(Output("root/other", 1, 2, b".", echo=False))
    assert output_file(tmp_path, "run", "root/p", 1).read_bytes().decode() == text
