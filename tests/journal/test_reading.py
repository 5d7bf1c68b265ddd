"""Reading journals that other versions, editors and crashes have left."""

import json

import pytest

from otptorch.journal import JournalError, read_events

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def line(seq, **fields):
    envelope = {"v": 1, "run_id": "r", "seq": seq, "level": "info", "event": "child_started", "path": "é"}
    return json.dumps(envelope | fields, ensure_ascii=False).encode() + b"\n"


def read(folder, *parts):
    (folder / "events.jsonl").write_bytes(b"".join(parts))
    return [event.seq for event in read_events(folder)]


def test_unknown_events_and_fields_are_skipped(tmp_path):
    assert read(tmp_path, line(1, event="from_the_future"), line(2, colour={"deep": [1]})) == [2]


def test_a_last_line_torn_at_any_byte_is_skipped(tmp_path):
    for length in range(len(line(2)) - 1):
        assert read(tmp_path, line(1), line(2)[:length]) == [1]
    assert read(tmp_path, line(1), line(2)[:-1]) == [1, 2]


def test_crlf_byte_order_marks_and_blank_lines_are_harmless(tmp_path):
    edited = [b"\xef\xbb\xbf" + line(seq).replace(b"\n", b"\r\n\r\n") for seq in (1, 2)]
    assert read(tmp_path, *edited) == [1, 2]


@pytest.mark.parametrize(
    "damage",
    [
        *(b"\0\0\0\n", b"\xff\xfe\n", b"[1]\n", b"{}\n", line(2, pid="text"), line(2, event="child_exited")),
        line(2, event="events_dropped", count=10**400),
    ],
    ids=["zeros", "not UTF-8", "no object", "no version", "wrong type", "missing field", "huge number"],
)
def test_a_damaged_line_is_a_warning(tmp_path, damage):
    with pytest.warns(UserWarning, match="Skipped line 2 of"):
        assert read(tmp_path, line(1), damage, line(3)) == [1, 3]


@pytest.mark.parametrize("newer", [line(2, v=2), b'{"v": 2, "kind": "all different"}\n'])
def test_a_newer_format_asks_for_an_upgrade(tmp_path, newer):
    with pytest.raises(JournalError, match=r"format 2.*Upgrade otptorch"):
        read(tmp_path, line(1), newer)


def test_a_path_without_a_journal_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        with pytest.raises(JournalError, match="Name the run folder"):
            list(read_events(path))
    (tmp_path / "events.jsonl").mkdir()
    with pytest.raises(JournalError, match="Cannot read"):
        list(read_events(tmp_path))


def test_segments_are_read_in_the_order_of_their_numbers(tmp_path):
    for number in (10, 2):
        (tmp_path / f"events.{number}.jsonl").write_bytes(line(number))
    (tmp_path / "events.old.jsonl").write_bytes(line(0))
    assert [event.seq for event in read_events(tmp_path)] == [2, 10]
    assert read(tmp_path, line(11)) == [2, 10, 11]


def test_a_segment_made_during_the_reading_leaves_no_gap(tmp_path):
    (tmp_path / "events.1.jsonl").write_bytes(line(1))
    (newest := tmp_path / "events.jsonl").write_bytes(line(2))
    events = read_events(tmp_path)
    assert next(events).seq == 1
    newest.rename(tmp_path / "events.2.jsonl")
    newest.write_bytes(line(3))
    assert [event.seq for event in events] == [2]


def test_a_line_finished_during_the_reading_is_not_damage(tmp_path):
    (file := tmp_path / "events.jsonl").write_bytes(line(1) + line(2)[:-1])
    events = read_events(tmp_path)
    assert [next(events).seq, next(events).seq] == [1, 2]
    file.write_bytes(line(1) + line(2) + line(3)[:9])
    assert list(events) == []
