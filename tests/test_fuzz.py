"""Damaged input ends in a documented error, and in nothing else."""

import json
import re
import socket
from contextlib import suppress
from typing import get_args

import msgspec
import pytest
import trio

from otptorch.actors.transport.address import Address
from otptorch.actors.transport.channel import CallChannel
from otptorch.journal import JournalError, events
from otptorch.journal.causes import Exited, Hung
from otptorch.journal.query import Filter, parse_time
from otptorch.journal.reader import Reader
from otptorch.journal.state import History
from otptorch.net.frames import FrameError, Unframer, framed
from otptorch.net.streams import Stream
from otptorch.runtime import wire
from otptorch.runtime.connection import LeasedConnection
from otptorch.views import logs, metrics, why
from otptorch.views.display.lines import render
from otptorch.views.report import write_report
from otptorch.views.top import frame
from otptorch.views.tree import tree
from tests.mutations import chances, disordered, with_a_bad_field, with_bad_bytes
from tests.support import ROOT

MESSAGES = [
    wire.Ping(),
    wire.Welcome(30.0),
    wire.Dismiss(),
    wire.Warm(1, ("torch",), {"LANG": "C"}, ["/code"]),
    wire.Spawn(2, "server", wire.LaunchSpec("job/a", "/work", {"RANK": "0"}, ["sleep", "1"], cold=False)),
    wire.Signal(2, 15),
    wire.Inspect(3, 2, stack=True),
    wire.Data(2, b"opaque"),
    wire.Tell([2, 4], b"opaque"),
    wire.Die(),
    wire.CompareFiles(5, {"/code": {"a.py": b"digest"}}),
    wire.CopyFiles(6, [wire.File("/code/a.py", b"pass", is_executable=False)], ["/code"]),
    wire.MarkFolders(7, ["/work"]),
    wire.Hello(wire.PROTOCOL, "n1", 100, False, "127.0.0.1", {"GLOO_SOCKET_IFNAME": "lo"}, ["/code"]),
    wire.FilesDone(5, ["/code"]),
    wire.Warmed(1, "server", error=Hung(1.5, "a stack")),
    wire.Spawned(2, 101),
    wire.Wrote(2, 1, b"a line\n", 0),
    wire.Ended(2, Exited(1, "its last words")),
    wire.Inspected(3, stack="a stack"),
    wire.StopProgram(2, 10),
    wire.Preempt(),
    wire.AnswerIdent(("127.0.0.1", 29500), b"key"),
    wire.SendWritten(8),
    wire.WrittenPart(8, b"/code/model.pt", b"weights"),
    wire.AskKeeper(9, b"key"),
    wire.KeeperState(9, wire.KeeperAddress("keeper", "127.0.0.1", 4000), {"block": b"label"}),
    wire.CopyBlocks(10, b"key", {"block": 64}, wire.KeeperAddress("keeper", "127.0.0.1", 4001)),
    wire.ForgetBlocks(b"key", 3),
    wire.Relabel(2, wire.Label("job/a", 1, "job/a/0", 0, 2)),
    wire.StopReason(2, None),
    wire.Outlive(11, 1, "a certificate", 600.0, "/run/takeover"),
    wire.Listening(11, "127.0.0.1", 4002, "a token"),
    wire.Acknowledge(5),
    wire.RenewElsewhere(b"{}", "an agent"),
    wire.Disown(),
    wire.Superseded(),
]
REFUSAL = "sent something that is not otptorch's protocol"


async def served(data):
    """What a connection makes of these bytes: its messages, and why it ended."""
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    heard, decoder = [], msgspec.msgpack.Decoder(wire.ToAgent | wire.ToController)
    with trio.fail_after(10):
        return heard, await LeasedConnection(Stream(ours), decoder.decode).serve(heard.append)


async def test_every_message_crosses_whole():
    assert set(map(type, MESSAGES)) == set(get_args(wire.ToAgent | wire.ToController))
    data = b"".join(framed(msgspec.msgpack.encode(message)) for message in MESSAGES)
    assert await served(data) == (MESSAGES, "closed the connection")


def test_frames_are_the_same_however_the_bytes_are_cut():
    payloads = [b"", *map(msgspec.msgpack.encode, MESSAGES)]
    for chance in chances(200):
        data, unframer, frames = b"".join(map(framed, payloads)), Unframer(), []
        while data:
            frames += unframer.feed(data[: (size := chance.choice([1, 3, 4, 100]))])
            data = data[size:]
        assert frames == payloads
    with pytest.raises(FrameError, match="over the limit"):
        unframer.feed(b"\xff" * 4)


async def test_damaged_messages_are_taken_or_end_the_connection():
    endings = set()
    for chance in chances(1000):
        payload = msgspec.msgpack.encode(chance.choice(MESSAGES))
        forms = [with_bad_bytes(chance, framed(payload)), framed(with_bad_bytes(chance, payload))]
        with suppress(UnicodeEncodeError):  # msgpack has no form for a lone surrogate.
            wrong = with_a_bad_field(chance, msgspec.msgpack.decode(payload))
            forms.append(framed(msgspec.msgpack.encode(wrong)))
        _, why = await served(chance.choice(forms))
        endings.add(why.partition(" (")[0])
    assert endings == {"closed the connection", REFUSAL}


@pytest.mark.parametrize(
    "payload",
    [
        b"\x93\xa4Mark\x01\x91\xa1\xff",
        b"\x92\xa4Ping" + b"\x91" * 50_000 + b"\xc0",
        b"\x93\xa4Mark\x01\xdd\xff\xff\xff\xff",
        msgspec.msgpack.encode(wire.Welcome(float("nan"))),
        msgspec.msgpack.encode(wire.Welcome(-1.0)),
    ],
    ids=["not UTF-8", "deep", "a list of four billion", "a lease of NaN", "a negative lease"],
)
async def test_a_message_that_cannot_be_used_ends_only_its_connection(payload):
    heard, why = await served(framed(payload))
    assert heard == [] and why.startswith(REFUSAL)


def test_an_actors_channel_trusts_no_damaged_handshake():
    def shake(damage):
        """Relays a real handshake, with `damage` done to the challenge and the proof that one side sends."""
        (near, to_near), (far, to_far) = socket.socketpair(), socket.socketpair()
        with near, to_near, far, to_far:
            ours = CallChannel(near, Address("name"), b"key", dialled=False)
            theirs = CallChannel(far, Address("name"), b"key", dialled=True)
            to_far.sendall(to_near.recv(32))
            theirs.receive()
            to_near.sendall(arrived := damage(sent := to_far.recv(64, socket.MSG_WAITALL)))
            to_near.shutdown(socket.SHUT_WR)
            with suppress(PermissionError, ConnectionResetError):
                assert ours.receive() == []
            return ours.trusted, arrived.startswith(sent)

    assert shake(bytes) == (True, True)
    for chance in chances(300):
        is_trusted, is_whole = shake(lambda data, chance=chance: with_bad_bytes(chance, data))
        assert is_trusted == is_whole


def journal():
    """The sample's lines, with one of each event that its run did not have."""
    lines = list(map(json.loads, (ROOT / "tests/data/journal-v1/events.jsonl").read_text().splitlines()))
    others = [
        events.StopOverdue(5.0),
        events.HangSuspected(61.0, 1800.0, "a stack"),
        events.DebuggerEntered("train.py:7"),
        events.LoopStarted(100),
        events.CheckpointSkipped(30, "saves/step-00000030", "it has no otptorch.json"),
        events.StateRescued(30, "run/rescue"),
        events.ServiceFailed("control socket", Exited(1), True),
        events.ColdStart("a thread"),
        events.AllocationWaiting("Priority"),
        events.AllocationsReaped("slurm", "tag", 1, "it is down"),
        events.SpareReady(["n2"]),
        events.SpareTaken(["n2"]),
        events.CodeShipped(["/code"], 1000),
        events.GpuChecked({"0000:01:00.0": 1 << 30}, 0.5),
        events.QuorumWaiting([0], 2),
        events.StepSkipped(60, "its loss is NaN"),
        events.SyncFailed("RuntimeError: aborted", True),
        events.DataEnded(60, 2),
        events.NumbersLogged(60, {"loss": 0.5, "norm": None}),
        events.BadSamples(60, [3, 37], "", Exited(1), True),
        events.JobScaled(3),
        events.StandbyReady(1.5),
        events.BufferConnected("a", "b", "tcp"),
        events.RankSlow(0.5, 40.0),
        events.RankSlow(0.25, 40.0),
        events.Logged("error", "data", "no shard", {"shard": "7"}, "KeyError"),
        events.CheckpointFailed(60, Exited(1)),
        events.CheckpointRestored(50, 10, {"load": 0.5}),
        events.PaceChanged(60, 3.0),
        events.SettingsOverruled(60, 1),
        events.SnapshotsStarted(60, 2, True),
        events.SnapshotRestored(58, 2, {"load": 0.1}),
        events.SnapshotsPaused(60, "there is no room"),
        events.SnapshotLost(58, "its host is gone"),
        events.ControllerReplaced("it died", ["n1"], 4, ["n2"]),
        events.FilesFetched("run/from-hosts/n1", 2, 1000),
        events.EventsDropped(3),
        events.OutputDropped(3, "disk"),
    ]
    at = next(n for n, line in enumerate(lines) if line["event"] == "step_committed" and line["step"] > 70)
    envelope = {name: value for name, value in lines[at].items() if name in events.Event.__struct_fields__}
    lines[at:at] = [envelope | json.loads(msgspec.json.encode(event)) for event in others]
    assert {line["event"] for line in lines} == set(events.EVENT_TYPES)
    return lines


def damaged_runs(folder, count):
    """Yields the runs of each damaged journal that has any, while it is in `folder`."""
    lines = journal()
    for chance in chances(count):
        share, texts = chance.choice([0.02, 0.2, 0.9]), []
        for line in disordered(chance, lines):
            if chance.random() < share:
                # Another `v` is an error that would end most cases early.
                line = with_a_bad_field(chance, line, huge=[10**400]) | {"v": 1, "run_id": line["run_id"]}
            text = json.dumps(line).encode() + b"\n"
            texts.append(with_bad_bytes(chance, text) if chance.random() < share / 10 else text)
        (folder / "events.jsonl").write_bytes(b"".join(texts))
        try:
            runs = History(Reader(folder, damaged=lambda message: None)).refresh()
        except JournalError as error:
            assert re.search("Upgrade otptorch|no events that can be read", str(error))
        else:
            yield runs


def test_every_text_view_bears_a_damaged_journal(tmp_path):
    told = 0
    for runs in damaged_runs(tmp_path, 60):
        read = list(Reader(tmp_path, damaged=lambda message: None).read())
        lines = [*map(logs.as_text, read), *map(logs.as_json, read)]
        assert len(list(filter(Filter(since=parse_time("2000-01-01"), path="*"), read))) <= len(read)
        for run in runs:
            lines += [*tree(run, siblings=2), *frame(run, 80, 24)]
            lines += [*why.overview(run, runs, tmp_path, every=told % 2 == 0)]
            lines += [line for incident in run.incidents for line in why.in_full(run, incident, [])]
            assert b"otptorch_run_info" in metrics.exposition(run)
            told += len(run.incidents)
        assert not re.search(r"[\x00-\x08\x0a-\x1f]", "".join(render(line, colour=False) for line in lines))
    assert told > 100


@pytest.mark.long
def test_the_report_bears_a_damaged_journal(tmp_path):
    for runs in damaged_runs(tmp_path, 6):
        write_report(page := tmp_path / "report.html", runs[0], [("other", runs[-1])])
        assert page.read_text().endswith("</html>\n")
