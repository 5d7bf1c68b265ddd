"""A slow replica is dealt less, and gets new hosts if it stays slow. test_stragglers.py has who is named."""

import os
import random
import time
from collections import Counter

import pytest

from otptorch.journal import causes
from otptorch.training import EveryStep, LocalSGD, Timeouts, TrainingJob
from otptorch.training.control.evictions import Evictions, JobOutlook
from otptorch.training.protocol.dealing import usual_owners
from otptorch.training.protocol.pacing import Pace, SharedWork
from otptorch.training.protocol.place import Place, Plan
from otptorch.training.protocol.progress import Progress, Version
from otptorch.training.protocol.sync import Agreement, Header
from tests.cluster.standin import StandIn
from tests.support import wait_for
from tests.training import probes
from tests.training.loops import finish, loop_job

FOUR = range(4)
WORK = SharedWork(24, FOUR, gives_each_one=False)
PATIENCE = 300


def test_a_replica_at_a_third_of_the_speed_makes_a_step_only_a_third_longer():
    slowness = WORK.slowness_after({}, {0: 0.1, 1: 0.1, 2: 0.3, 3: 0.1})
    shares = Counter(usual_owners(24, FOUR, [], slowness).values())
    assert slowness == {2: 3} and sorted(shares.values()) == [2, 7, 7, 8] and shares[2] == 2
    assert WORK.drag(slowness, 2) == 0.25 and WORK.drag(slowness, 0) == 0


def test_a_replica_that_has_left_is_no_drag():
    assert SharedWork(24, [], gives_each_one=False).drag({2: 3}, 2) == 0


def test_the_even_dealing_comes_back_with_the_replicas_speed():
    assert WORK.slowness_after({2: 3}, {0: 0.1, 1: 0.1, 2: 0.29, 3: 0.1}) == {2: 3}
    assert WORK.slowness_after({2: 3}, {0: 0.1, 1: 0.1, 2: 0.102, 3: 0.1}) == {}


def test_a_sync_in_which_no_data_was_drawn_keeps_the_dealing():
    """Such a sync ends each step of a loop that steps its optimizers in turn."""
    headers = {each: Header(5, 0, False, pace=300_000 if each == 2 else 100_000) for each in FOUR}
    place = Place(plan=Plan("samples", batch_size=1, per_step=24), present=tuple(FOUR), slowness={2: 3})
    after = Agreement(headers, True).advance(Progress(place=place), Version(1, 6), [], None)
    assert after.place.slowness == {2: 3}


def test_a_busy_machine_does_not_change_the_dealing():
    """Each step takes up to a tenth longer, and one in four up to five times as long."""
    chance, paces = random.Random(0), [Pace() for _ in FOUR]
    for _ in range(2000):
        for pace in paces:
            delay = chance.uniform(1, 5) if chance.random() < 0.25 else chance.uniform(1, 1.1)
            pace.note(0.06 * delay, 6)
        known = {replica: pace.seconds for replica, pace in enumerate(paces) if pace.seconds}
        assert WORK.slowness_after({}, known) == {}
    assert len(known) == 4


def test_a_replica_that_was_dealt_nothing_is_tried_again():
    pace = Pace()
    for _ in range(5):
        pace.note(50, 1)
    assert pace.seconds == 50
    for _ in range(100):
        pace.note(0, 0)
    assert pace.seconds is None


def test_a_loop_that_keeps_its_share_claims_no_pace_and_is_not_timed_meanwhile():
    pace = Pace()
    for _ in range(5):
        pace.note(2, 1)
    pace.is_measured = False
    pace.note(1, 1)
    assert pace.microseconds == 0
    pace.is_measured = True
    assert pace.microseconds == 2_000_000


def evicted(is_slow, *, allowed=3, can_spare_one=True, steps=10**6, seconds=3000):
    """When which replica is evicted. A step takes a second, and an evicted replica is away for 100."""
    evictions, back_at, found = Evictions(PATIENCE, allowed), Counter(), []
    for now in range(0, min(seconds, steps), 10):
        members = [replica for replica in FOUR if now >= back_at[replica]]
        outlook = JobOutlook(FOUR, members, can_spare_one and len(members) == 4, now, steps - now)
        verdict = evictions.review(now, outlook, {each: 0.25 for each in members if is_slow(each, now)})
        if verdict:
            back_at[verdict[0]] = now + 100
            found.append((now, verdict[0]))
    return found


def test_a_replica_is_evicted_once_it_has_been_slow_without_a_break():
    assert evicted(lambda replica, now: replica == 2 and now <= 500) == [(PATIENCE, 2)]
    assert evicted(lambda replica, now: replica == 2 and now % PATIENCE) == []


def test_new_hosts_that_did_not_help_are_not_replaced_but_those_that_did_may_be():
    assert evicted(lambda replica, now: replica == 2) == [(PATIENCE, 2)]
    assert evicted(lambda replica, now: replica == 2 and not 300 < now < 1000) == [(300, 2), (1300, 2)]


def test_evictions_go_one_at_a_time_and_within_the_budget():
    assert evicted(lambda replica, now: replica < 3, allowed=2) == [(300, 0), (400, 1)]


def test_nobody_is_evicted_from_a_job_that_cannot_spare_it_or_is_about_to_end():
    assert evicted(lambda replica, now: replica == 2, can_spare_one=False) == []
    assert evicted(lambda replica, now: replica < 2, steps=450) == [(PATIENCE, 0)]


def sleepy(replica):
    """A microbatch is a sleep, as a GPU's work is for the CPU. Node n1 is at a third of the speed."""
    import torch

    model = torch.nn.Linear(1, 1)
    replica.manage(model, torch.optim.SGD(model.parameters(), 0.0))
    loader = replica.loader(torch.ones(240, 1), 1)
    for step in replica.steps(10**9):
        count = 0
        model.zero_grad()
        for x in replica.microbatches(loader, per_step=24):
            time.sleep(0.06 if os.environ["OTPTORCH_HOST"] == "n1" else 0.02)
            model(x).sum().backward()
            count += 1
        replica.step()
        probes.note("dealt", step=step, count=count, host=os.environ["OTPTORCH_HOST"], at=time.time())


@pytest.mark.thorough
@pytest.mark.parametrize("sync", [EveryStep(), LocalSGD(2)], ids=str)
def test_a_slow_host_is_dealt_less(otptorch, sync):
    run = otptorch(TrainingJob("job", sleepy, replicas=4, min_replicas=4, sync=sync, on=StandIn()))
    change = run.wait_for("pace_changed", replica=run.wait_for("child_started", host="n1", rank=0).replica)
    run.wait_for("step_committed", where=lambda event: event.step >= change.step + 6)
    notes = [note for note in probes.notes(run.folder, "dealt") if note["host"] == "n1"]
    assert notes[0]["count"] == 6 and notes[-1]["count"] <= 3
    assert f"replica-{change.replica} was dealt fewer microbatches" in run.command("why").stdout


@pytest.mark.thorough
@pytest.mark.parametrize("sync", [EveryStep(), LocalSGD(2)], ids=str)
def test_a_host_that_stays_slow_is_replaced(otptorch, sync):
    timeouts = Timeouts(slow=4, hang=5)
    run = otptorch(TrainingJob("job", sleepy, replicas=4, sync=sync, on=StandIn(), timeouts=timeouts))
    incident = run.wait_for("incident")
    assert isinstance(incident.cause, causes.TooSlow) and incident.culprit.host == "n1"
    heal = run.wait_for("heal_finished", replica=incident.replica, after=incident)
    run.wait_for("step_committed", replica=incident.replica, after=heal)
    assert "n1" not in run.events("allocation_granted", replica=incident.replica)[-1].hosts
    assert "stayed slow for" in " ".join(run.command("why").stdout.split())
    assert run.events("incident") == [incident]


def spin(replica):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass


@pytest.mark.thorough
def test_a_throttled_replica_is_dealt_less_and_stays_on_the_one_machine(otptorch):
    loop = {"per_step": 12, "pause": 0, "during": spin}
    run = otptorch(loop_job(loop, replicas=2, timeouts=Timeouts(slow=1, hang=5)))
    run.wait_for("step_committed", replica=1)
    fault = run.inject("throttle", replica=1)
    run.wait_for("pace_changed", replica=1, where=lambda event: event.slowness > 1.5, after=fault)
    wait_for(lambda: run.events("rank_slow", replica=1))
    finish(run)
    assert run.events("incident") == []
    probes.assert_synced_is_bit_equal(run.folder, inner=True)
