"""Whom an agent takes for its next controller, and what it keeps for that one."""

import socket
import threading
from functools import partial

import msgspec
import pytest
import trio

import otptorch as otp
from otptorch.journal.events import Event, Logged
from otptorch.journal.folder import record
from otptorch.journal.journal import Journal
from otptorch.journal.reader import Reader
from otptorch.journal.spool import Spool
from otptorch.net.streams import Stream
from otptorch.runtime import link, wire
from otptorch.runtime.host import Host
from otptorch.runtime.identity import new_certificate, presenting
from otptorch.runtime.member import Member, unheard_messages
from otptorch.runtime.program import Program
from otptorch.runtime.takeover.acknowledgements import Acknowledgements
from otptorch.runtime.takeover.handshake import SuccessorListener, reach
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.term import Term
from otptorch.runtime.takeover.transcript import Transcript, encode
from otptorch.runtime.takeover.uplink import Uplink
from otptorch.tree.node import Node, Shared
from otptorch.tree.write_ahead import WriteAhead


@pytest.mark.parametrize("address", [None, "127.0.0.1"])
async def test_an_agent_switches_only_for_its_token_the_runs_key_and_a_later_term(nursery, address):
    certificate, key = new_certificate()
    ours, another_runs = presenting(certificate, key), presenting(*new_certificate())
    listener = SuccessorListener(wire.Outlive(0, 5, certificate, 600, ""), address)
    switches = []
    nursery.start_soon(listener.serve, lambda stream: switches.append(stream) or stream.close())

    async def offer(contact, context, term):
        """Returns once the agent has hung up."""
        with trio.fail_after(30):
            stream = await reach(contact, context, term)
            await stream.receive()
        stream.close()

    with pytest.raises(OSError):
        await offer(msgspec.structs.replace(listener.contact, token="another agent's"), ours, 6)
    with pytest.raises(OSError):
        await offer(listener.contact, another_runs, 6)
    counts = []
    for term in (5, 7, 7, 6, 8):
        await offer(listener.contact, ours, term)
        counts.append(len(switches))
    assert counts == [0, 1, 1, 1, 2]


def test_each_term_goes_to_one_controller_and_a_late_claim_to_none(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.create()
    assert [ledger.claim_term(term) for term in (1, 1, 3, 2)] == [True, False, True, False]


def test_a_transcript_keeps_the_last_on_each_topic_in_order_and_does_not_grow():
    transcript = Transcript()
    for number in range(1000):
        for topic in ("first", "*series", "", "last"):
            transcript.add(topic, (topic, number))
    series = [("*series", number) for number in range(744, 1000)]
    assert transcript.messages() == [*series[:-1], ("first", 999), series[-1], ("last", 999)]
    for number in range(3):
        transcript.add("*series", number, size=20 << 20)
    assert transcript.messages() == [("first", 999), ("last", 999), 1, 2]


@pytest.mark.parametrize("written", [0, 1, 3, 5])
async def test_a_new_controller_journals_exactly_the_events_that_the_last_did_not(tmp_path, nursery, written):
    """Two processes log the same line five times, and the first controller dies having written some."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        uplink = Uplink(Stream(theirs), disown=lambda: None)
        host = Host(Stream(ours), controller_address="127.0.0.1", lease=None)
        uplink.remember()
        said = []
        for id in (1, 2):
            launch = wire.LaunchSpec("p", "/", {}, None, cold=False)
            uplink.heard(wire.Spawn(id, "", launch, wire.Label("p", 1, f"p/{id}", id, 2)))
            for message in [link.Ready(), *[Logged("info", "root", "the same line", {}, "", 0)] * 5]:
                said.append(wire.Data(id, encode(message)))
                uplink.send(said[-1])

    def members_of(journal):
        context = Node(otp.Command("p", ["true"]), None, Shared(journal, nursery)).begin(None)
        members = {id: Member(context, host, f"p/{id}", id, lambda *_: None) for id in (1, 2)}
        return context.shared.past, members

    with record(journal := Journal(), tmp_path):
        _, members = members_of(journal)
        for data in said[: 1 + written]:  # Nothing of the second process's has reached it.
            members[data.id]._hear(data)

    with record(journal := Journal(), tmp_path):
        past, members = members_of(journal)
        for event in Reader(tmp_path).read():
            past.apply(event)
        for survivor in msgspec.msgpack.decode(
            msgspec.msgpack.encode(uplink._memory.hand_over()), type=list[wire.Survivor]
        ):
            members[survivor.id].inherit(survivor, Program())
            others = [each for each in unheard_messages(survivor) if not isinstance(each, Event)]
            assert others == [link.Ready()]
            members[survivor.id].catch_up(survivor)

    assert [event.path for event in Reader(tmp_path).read()] == ["p/1"] * 5 + ["p/2"] * 5


def test_news_is_acknowledged_only_once_a_slow_disk_has_it():
    journal = Journal()
    spool = Spool("events", 1 << 20)
    journal.spools = [spool]
    acknowledgements = Acknowledgements(journal)
    disk_wakes = threading.Event()
    try:
        assert acknowledgements.at_ping(3) is None, "a task may have yet to make events of these"
        assert acknowledgements.at_ping(5) == 3
        spool.offer(lambda: disk_wakes.wait(60), 0)
        assert [acknowledgements.at_ping(arrived) for arrived in range(6, 50)] == [None] * 44
        disk_wakes.set()
        spool.flush(60)
        assert [acknowledgements.at_ping(49) for _ in range(3)] == [12, 49, None]
    finally:
        disk_wakes.set()
        spool.close(60)


async def test_a_disk_that_stands_still_holds_up_one_restart_and_no_more(autojump_clock):
    journal = Journal()
    journal.spools = [spool := Spool("events", 1 << 20)]
    write_ahead = WriteAhead(journal)

    async def seconds_waited():
        began = trio.current_time()
        await write_ahead.wait()
        return trio.current_time() - began

    try:
        for _ in range(2):
            assert await seconds_waited() == 0
            disk_wakes = threading.Event()
            spool.offer(partial(disk_wakes.wait, 60), 0)
            assert [await seconds_waited() for _ in range(3)] == [pytest.approx(1), 0, 0]
            disk_wakes.set()
            spool.flush(60)
    finally:
        disk_wakes.set()
        spool.close(60)


async def test_news_outlives_a_new_controller_that_dies_before_it_has_written_any():
    with socket.socket() as unused:
        uplink = Uplink(Stream(unused), disown=lambda: None)
        uplink.remember()
        launch = wire.LaunchSpec("p", "/", {}, None, cold=False)
        uplink.heard(wire.Spawn(1, "", launch, wire.Label("p", 1, "p", None, 1)))
        uplink.send(wire.Wrote(2, 1, b"of a process that no controller adopts", 0))
        uplink.send(wire.Wrote(1, 1, b"one", 0))

        def take_over():
            """A new controller's host, whose orders reach the agent at once, and the output it is given."""
            host = Host(Stream(unused), controller_address="127.0.0.1", lease=None)
            host.send = uplink.heard
            host.follow(Term(None, None, 1), None, Journal())
            survivors = uplink._memory.hand_over()
            host._handle(wire.Hello(wire.PROTOCOL, "n1", 1, False, "127.0.0.1", {}, [], survivors=survivors))
            return host, [news.data for news in survivors[0].unheard]

        def ping(host, times):
            for _ in range(times):
                host._handle(wire.Ping())

        host, given = take_over()
        assert given == [b"one"]
        ping(host, 5)  # Its tree never gets so far as to listen to the process.

        host, given = take_over()
        assert given == [b"one"]
        host.listen(1, lambda news: None)
        ping(host, 1)
        uplink.send(two := wire.Wrote(1, 1, b"two", 0))
        host._handle(two)
        ping(host, 1)

        assert take_over()[1] == [b"two"]
