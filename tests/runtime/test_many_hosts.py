"""What spares the controller of a large job, and leaves a small one as it is."""

import gc

import otptorch as otp
from otptorch.cluster import Local
from otptorch.runtime import host
from otptorch.runtime.collector import room_for_a_host
from otptorch.training.settings import JobTimeouts


async def test_only_hosts_beyond_a_number_ping_more_rarely_under_a_long_lease(monkeypatch, no_leftovers):
    monkeypatch.setattr(host, "_HOSTS_PINGED_OFTEN", 0)
    spec = otp.Supervisor("root", [otp.Command("sleep", ["sleep", "600"])], on=Local(lease=640))
    async with otp.open_tree(spec):
        assert max(each._connection.tick for each in host._connected.get()) == 20
    monkeypatch.undo()
    async with otp.open_tree(spec):
        assert {each._connection.tick for each in host._connected.get()} == {1}


def test_pulses_grow_rarer_with_the_job_but_stay_ten_to_a_hang():
    assert JobTimeouts(ranks=8, hang=600).pulse == 1
    assert JobTimeouts(ranks=100_000).pulse == 5
    assert JobTimeouts(ranks=100_000, hang=300).pulse == 30


def test_the_collectors_threshold_comes_back_and_a_collector_that_is_off_stays_off():
    before = gc.get_threshold()
    with room_for_a_host(), room_for_a_host():
        assert gc.get_threshold()[0] > before[0]
    assert gc.get_threshold() == before
    gc.set_threshold(0)
    try:
        with room_for_a_host():
            assert gc.get_threshold()[0] == 0
    finally:
        gc.set_threshold(*before)
