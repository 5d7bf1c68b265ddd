"""Whom an agent takes for its next controller, and what it keeps for that one."""

import msgspec
import pytest
import trio

from otptorch.runtime import wire
from otptorch.runtime.identity import new_certificate, presenting
from otptorch.runtime.takeover.handshake import SuccessorListener, reach
from otptorch.runtime.takeover.ledger import Ledger
from otptorch.runtime.takeover.transcript import Transcript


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
