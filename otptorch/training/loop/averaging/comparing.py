"""Comparing the replicas' whole states inside a sync. protocol/drift.py says when, and what follows."""

import msgspec

from otptorch.training.loop.averaging.exchange import Exchange
from otptorch.training.protocol import drift
from otptorch.training.protocol.sync import Agreement
from otptorch.training.state.checksums import StateChecksums


def compare(
    checksums: StateChecksums,
    exchange: Exchange,
    agreement: Agreement,
    *,
    quorum: int,
    replica: int,
    rank: int,
) -> drift.Drift | None:
    """The first drift among replicas that should be equal, or None.

    Every member must call it. It raises if a collective fails on this rank.
    """
    is_compared = any(replica in peers for peers in agreement.comparable)
    wholes = exchange.share(str(checksums.of_all() if is_compared else 0).encode())
    for peers in agreement.comparable:
        camps = drift.camps_of({each: int(wholes[each]) for each in peers})
        if len(camps) > 1:
            # A list of all tensors is long, so only one replica of each camp sends its own.
            speakers = [camp[0] for camp in camps]
            sent = exchange.share(msgspec.msgpack.encode(checksums.marks()) if replica in speakers else b"")
            marks = {each: msgspec.msgpack.decode(sent[each], type=drift.Marks) for each in speakers}
            return drift.judge(quorum, rank, camps, marks, agreement.origin)
    return None
