"""The protocol keeps its invariants on thousands of schedules, and the simulation notices if not."""

import inspect
import sys
import textwrap
from dataclasses import replace

import pytest

from otptorch.training.protocol import drift
from otptorch.training.protocol.committing import try_sync
from otptorch.training.protocol.membership import Membership
from otptorch.training.protocol.place import Place
from otptorch.training.protocol.replica import ReplicaMachine
from otptorch.training.protocol.resumable_roster import ResumableRoster
from otptorch.training.protocol.roster import Roster
from otptorch.training.protocol.snapshots import SlotTurns, outdated_before
from otptorch.training.protocol.sync import Agreement
from tests.simulation.__main__ import run
from tests.simulation.checks import Violation
from tests.simulation.world import FAULTS, Shape, World

SCHEDULES = 2000


def test_the_invariants_hold_on_schedules_that_reach_every_fault_and_order():
    seen, failures = run(range(SCHEDULES))
    assert failures == []
    orders = "Train Heal Found SaveLast Release Dissolve Regroup DonateRest SaveSoon Drain CutHeal Rescue"
    expected = [*FAULTS, *orders.split(), "DismissAttempt", "FailAttempt", "finished", "stopped", "failed"]
    expected += ["early sums", "wrong guess", "DropMicrobatches", "Lend", "mid-turn state", "DoPart"]
    expected += ["lost order", "lost between controllers", "quorum outlives a controller"]
    expected += ["majority", "guess", "uneven dealing", "resumed from a snapshot", "death in a snapshot"]
    assert [name for name in expected if seen[name] < 10] == []
    shapes = [World(seed).shape for seed in range(SCHEDULES)]
    assert {shape.replicas for shape in shapes} == {shape.ranks for shape in shapes} == {*range(1, 9)}


def test_the_invariants_hold_for_loops_that_await_their_replicas(monkeypatch):
    def awaiting(chance, make=Shape.random):
        shape = make(chance)
        return replace(shape, steps_per_round=None, streams=False, awaits=chance.choice([1, shape.replicas]))

    monkeypatch.setattr(Shape, "random", awaiting)
    seen, failures = run(range(100))
    assert failures == [] and seen["finished"] > 50


def test_schedules_in_which_a_controller_and_all_that_it_has_told_die_together():
    seen, failures = run([22110, 27288, 68384, 78867])
    assert failures == [] and seen["lost between controllers"] > 0


def test_a_takeover_does_not_repeat_a_meeting_that_only_joiners_have_held():
    seen, failures = run([310960])
    assert failures == [] and seen["takeover"] > 0 and seen["DoPart"] > 0


@pytest.mark.parametrize("seed", [392772, 406441])
def test_copies_of_a_flaw_have_one_vote_although_a_replica_between_them_has_died(seed):
    seen, failures = run([seed])
    assert failures == [] and seen["drift"] > 0 and seen["guess"] > 0


def test_a_seed_fixes_the_whole_schedule():
    first, second = World(7).run(), World(7).run()
    assert (first.seen, first.disk, first.epilogues) == (second.seen, second.disk, second.epilogues)


# Each is a method, some of its source, what a careless hand might write there, and what is then reported.
BUGS = {
    "a sync is not confirmed": (
        try_sync,
        " and (yield actions.Confirm())",
        "",
        "stale data was committed",
    ),
    "a rank commits although its sibling failed": (
        try_sync,
        "None if objections else agreement",
        "agreement if is_averaged else None",
        "ranks act differently|is stuck|was lost while it lives",
    ),
    "a failed sync is done again from overwritten gradients": (
        ReplicaMachine._keep_work,
        "if (yield from all_ranks(is_intact)):",
        "if True:",
        "overwritten gradients were sent",
    ),
    "a replica goes on counting the microbatches that it has dropped": (
        ReplicaMachine._keep_work,
        "self._forget_work()",
        "pass",
        "place in the data is wrong",
    ),
    "a heal overwrites a state in place": (
        ReplicaMachine._obey,
        "self.progress.version is None and self._receives_in_place",
        "True",
        "overwrote a state in place",
    ),
    "the oldest version is taken for the newest": (
        Roster._decide,
        "newest = max(",
        "newest = min(",
        "was lost while it lives|does not end",
    ),
    "a new quorum forgets what has been computed": (
        Roster._train,
        "computed=frozenset(",
        "computed=frozenset() and frozenset(",
        "trained on twice",
    ),
    "the lanes change under a replica that has drawn from its own": (
        Roster._train,
        "if not any(question.has_drawn for question in questions):",
        "if True:",
        "trained on twice|place in the data is wrong",
    ),
    "an absent replica's turns are taken for done": (
        Place.after,
        "if lane in readings else 0",
        "if lane in readings else 1",
        "place in the data is wrong",
    ),
    "a joiner makes the updates that its state has": (
        ReplicaMachine._begin_turn,
        ", updates=progress.updates",
        "",
        "twice|not of its own|steps other",
    ),
    "a meeting waits for a replica that waits for the roster": (
        Roster._asked,
        "self._orders += self._meetings.excuse(entry.replica)",
        "pass",
        "is stuck",
    ),
    "the smallest camp is believed": (
        drift.judge,
        "-votes(camp)",
        "votes(camp)",
        "majority was not believed",
    ),
    "replicas end without comparing their whole states": (
        Agreement.compares_all,
        "has_difference or is_copied",
        "has_difference",
        "ended with different models",
    ),
    "a slow replica's lanes each count all of its turns": (
        Place.after,
        "_turns_of(lanes, drawn)",
        "[drawn[lane] for lane in lanes]",
        "place in the data is wrong|trained on twice",
    ),
    "a snapshot is written over the last whole one": (
        SlotTurns.decide,
        "1 - self.whole.slot",
        "self.whole.slot",
        "no whole snapshot",
    ),
    "a snapshot that one rank has missed passes for whole": (
        SlotTurns.decide,
        "if not votes.has_missed:",
        "if True:",
        "no whole snapshot",
    ),
    "snapshots outlast a quorum of several": (
        outdated_before,
        "participants=[_, _, *_]",
        "participants=None",
        "from before a comparison",
    ),
    "a death dissolves no quorum": (Membership._remove, "self._dissolve()", "pass", "is stuck"),
    "the last holder is ended unsaved": (
        Roster._rescue,
        "if not entry.is_rescuing:",
        "if False:",
        "ended as the last holder",
    ),
    "replica 0 is not brought back for its epilogue": (
        Roster.needs,
        "replica == 0 and self._is_epilogue_owed",
        "False",
        "failed needlessly: replica 0 did not finish",
    ),
    "a new controller keeps a quorum that not all were told of": (
        ResumableRoster._recall_last_quorum,
        "is_whole=is_whole",
        "is_whole=True",
        "is stuck",
    ),
    "a failed last save passes for made": (
        Roster.unfinished,
        "if must_save and",
        "if False and",
        "status 0, but step|not the final model",
    ),
}


# This one needs a bit that flips in the last few steps, which takes thousands of schedules to come about.
SLOW_TO_SHOW = ["replicas end without comparing their whole states"]


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=[pytest.mark.thorough] * (bug in SLOW_TO_SHOW)) for bug in BUGS]
)
@pytest.mark.long
def test_a_seeded_bug_is_caught(monkeypatch, bug):
    method, right, wrong, report = BUGS[bug]
    source = textwrap.dedent(inspect.getsource(method))
    assert source.count(right) == 1
    module = sys.modules[method.__module__]
    changed = {}
    exec(source.replace(right, wrong), vars(module), changed)
    owner, _, name = method.__qualname__.rpartition(".")
    monkeypatch.setattr(getattr(module, owner, module), name, changed[name])
    # Small jobs show a bug sooner, and take only a few thousand events.
    monkeypatch.setattr("tests.simulation.world._MOST_EVENTS", 30_000)
    with pytest.raises(Violation, match=report):
        for world in map(World, range(2 * SCHEDULES)):
            if world.shape.replicas * world.shape.ranks <= 6:
                world.run()
