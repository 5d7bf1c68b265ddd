"""Whom an agent takes for its next controller, and what it keeps for that one."""

import socket

import msgspec
import pytest
import trio

import otptorch as otp
from otptorch.journal.events import Event, Logged
from otptorch.journal.folder import record
from otptorch.journal.journal import Journal
from otptorch.journal.reader import Reader
from otptorch.net.streams import Stream
from otptorch.runtime import link, wire
from otptorch.runtime.host import Host
from otptorch.runtime.identity import new_certificate, presenting
from otptorch.runtime.member import Member, unheard_messages
from otptorch.runtime.program import Program
from otptorch.runtime.takeover.handshake import SuccessorListener, reach
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.transcript import Transcript, encode
from otptorch.runtime.takeover.uplink import Uplink
from otptorch.tree.node import Node, Shared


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
