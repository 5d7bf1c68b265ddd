"""Who is named as slow, from made-up pulses of stand-in ranks. tests/views has a real straggler."""

import random
from types import SimpleNamespace

import pytest

from otptorch.training.control.attempt import ReplicaAttempt
from otptorch.training.control.stragglers import WINDOW, WINDOWS, Stragglers
from otptorch.training.protocol.messages import Pulse


class StandInRank:
    def __init__(self, place, told):
        self.place = place
        self.emit = lambda event: told.append((place, event))


def watch(pulse_of, windows, replicas=3, ranks=4, drags=None):
    """`pulse_of(replica, rank, beat)` gives a pulse's fields. Returns who was named, with the event."""
    told, attempts = [], {}
    for replica in range(replicas):
        members = [StandInRank((replica, rank), told) for rank in range(ranks)]
        attempts[replica] = ReplicaAttempt(
            replica, SimpleNamespace(members=members, context=StandInRank(replica, told)), print
        )
    roster = SimpleNamespace(
        attempts=attempts,
        members=set(attempts.values()),
        entry=lambda attempt: SimpleNamespace(drag=(drags or {}).get(attempt.replica, 0.0)),
    )
    stragglers = Stragglers(roster, 1.0, plain=False)
    for beat in range(1, windows * WINDOW + 1):
        for member in (member for attempt in attempts.values() for member in attempt.group.members):
            stragglers.hear(member, Pulse(**{"stepped": True, "beat": beat} | pulse_of(*member.place, beat)))
        stragglers.tick()
    return told


def one_slow_rank(replica, rank, beat):
    is_held_up = beat % 2 == 0
    if replica == 1:
        return {"collectives": {"0": beat + (is_held_up and rank != 2)}}
    return {"waiting": is_held_up}


def test_the_rank_that_the_rest_wait_for_is_named_once_it_has_persisted():
    assert watch(one_slow_rank, WINDOWS - 1) == []
    ((place, event),) = watch(one_slow_rank, WINDOWS + 20)
    assert (place, event.share, event.seconds) == ((1, 2), 0.5, WINDOWS * WINDOW)


def test_a_replica_whose_ranks_are_all_slow_is_named_as_one():
    told = watch(lambda replica, rank, beat: {"waiting": replica != 2 and beat % 2 == 0}, WINDOWS)
    assert [place for place, _ in told] == [2]


def test_a_replica_that_is_dealt_less_is_still_named_although_nobody_waits_for_it():
    ((place, event),) = watch(lambda replica, rank, beat: {}, WINDOWS, drags={1: 0.2, 2: 0.05})
    assert (place, event.share) == (1, 0.2)


@pytest.mark.parametrize(
    "pulse_of",
    [
        lambda replica, rank, beat: {"waiting": random.Random(f"{replica} {rank} {beat}").random() < 0.5},
        lambda replica, rank, beat: {"collectives": {"pipeline": (100 + beat) * (1 + (rank in (1, 2)))}},
        lambda replica, rank, beat: {"waiting": replica != 0, "allowance": 600 if replica == 0 else None},
    ],
    ids=["chance", "sends and receives", "a slow section"],
)
def test_nobody_is_named_for(pulse_of):
    assert watch(pulse_of, 20) == []
