"""Single rules of the two rosters, event by event."""

import pytest

from otptorch.journal.causes import LostState, NoProgress
from otptorch.journal.events import CheckpointRestored, QuorumWaiting, StepCommitted
from otptorch.training import Checkpoints
from otptorch.training.protocol import messages
from otptorch.training.protocol.membership import (
    AttemptOver,
    AttemptStarted,
    FailAttempt,
    GatheringOver,
    Heard,
    Note,
    Resized,
    TellRanks,
)
from otptorch.training.protocol.progress import Version
from otptorch.training.protocol.resumable_roster import ResumableRoster
from otptorch.training.protocol.roster import Roster
from otptorch.training.protocol.script_roster import ScriptRoster
from otptorch.training.protocol.takeover import TookOver


def join(roster, replica, ranks=1):
    roster.handle(AttemptStarted(replica))
    for rank in range(ranks):
        roster.handle(Heard(replica, rank, messages.Joining(f"id{replica}", 1)))


def started(replicas, min_replicas=1, ranks=1):
    roster = ScriptRoster(replicas, min_replicas, ranks)
    for replica in range(replicas):
        join(roster, replica, ranks)
    return roster


def propose(roster, replicas, number=1, step=0):
    """The orders that follow when the first of these replicas shows a proposal of them all."""
    digest = messages.digest_of(f"id{replica}" for replica in replicas)
    return roster.handle(Heard(replicas[0], 0, messages.Ratify(number, digest, step)))


def verdict(orders):
    (told,) = [order.message for order in orders if isinstance(order, TellRanks)]
    return told


def test_a_proposal_that_leaves_out_a_live_replica_is_refused():
    roster = started(3)
    assert verdict(propose(roster, [0, 2])) == messages.Verdict()
    assert verdict(propose(roster, [0, 1, 2])) == messages.Verdict(1, (0, 1, 2))
    assert verdict(propose(roster, [1, 0, 2])) == messages.Verdict(1, (0, 1, 2))


def test_a_death_dissolves_the_quorum_and_too_few_wait_without_an_answer():
    roster = started(2, min_replicas=2)
    propose(roster, [0, 1])
    assert TellRanks([0], messages.Dissolve(1), None) in roster.handle(AttemptOver(1))
    assert propose(roster, [0], number=2) == [Note(QuorumWaiting([0], 2))]


@pytest.mark.parametrize("restored", [0, 3])
def test_a_script_that_comes_back_behind_has_lost_the_state_or_rolled_back(restored):
    roster = started(1)
    propose(roster, [0])
    roster.handle(Heard(0, 0, StepCommitted(5, 5)))
    roster.handle(AttemptOver(0))
    join(roster, 0)
    first, *_ = propose(roster, [0], number=2, step=restored)
    assert first == (Note(CheckpointRestored(3, 2)) if restored else FailAttempt(0, 0, LostState(5)))


@pytest.mark.parametrize("ranks", [1, 5, 8])
def test_a_replica_fails_at_its_fifth_broken_sync_however_many_of_its_ranks_report_each(ranks):
    roster = started(2, ranks=ranks)
    failed = []
    for number in range(1, 6):
        quorum = verdict(propose(roster, [0, 1], number)).quorum
        for rank in range(ranks):
            orders = roster.handle(Heard(1, rank, messages.Broken(quorum, "no memory", own=True)))
            failed += [(number, order) for order in orders if isinstance(order, FailAttempt)]
    assert failed == [(5, FailAttempt(1, 0, NoProgress("its syncs keep failing, last with no memory")))]


def test_a_joiner_that_copied_the_state_before_the_data_was_dealt_anew_is_told_of_that_dealing():
    roster = Roster(3, 1, has_rounds=True, has_epilogue=False, can_rescue=False)
    roster.handle(GatheringOver())

    def quorum_of(replicas, has_drawn):
        for replica in set(replicas) - roster.entries.keys():
            roster.handle(AttemptStarted(replica))
            roster.handle(Heard(replica, 0, messages.Join(f"id{replica}")))
        questions = {each: messages.Ask(Version(1, 5), has_drawn=each in has_drawn) for each in replicas}
        heard = [Heard(each, 0, questions[each]) for each in reversed(replicas)]  # The newcomer is first.
        heard.append(Heard(0, 0, messages.Proposed(messages.digest_of(f"id{each}" for each in replicas))))
        told = [
            order.message for each in heard for order in roster.handle(each) if isinstance(order, TellRanks)
        ]
        return next(message for message in told if isinstance(message, messages.Train))

    assert quorum_of([0, 1], has_drawn=[]).dealing == ((0, 1), (2,))
    assert quorum_of([0, 1, 2], has_drawn=[1]).dealing == ((0, 1), (2,))
    assert quorum_of([0, 1, 2], has_drawn=[]).dealing == ((0, 1, 2), ())


def test_training_may_begin_at_an_earlier_sync_but_the_code_after_the_loop_may_not():
    training, finished = (messages.Found(Version(1, 0), 6, ending) for ending in (None, "finished"))
    assert training.can_begin_at(4) and finished.can_begin_at(6) and not finished.can_begin_at(4)


def told(orders, kind):
    """The messages of that kind, by replica."""
    tells = [order for order in orders if isinstance(order, TellRanks) and isinstance(order.message, kind)]
    return {replica: order.message for order in tells for replica in order.replicas}


def training(replicas, checkpoints=None):
    """A roster whose replicas have all got the founder's state, and the heals that ran side by side."""
    roster = Roster(replicas, 1, has_rounds=False, has_epilogue=False, can_rescue=True)
    for replica in range(replicas):
        roster.handle(AttemptStarted(replica))
        roster.handle(Heard(replica, 0, messages.Join(f"id{replica}", checkpoints=checkpoints)))
        orders = roster.handle(Heard(replica, 0, messages.Ask(None)))
    has_state = messages.Ask(told(orders, messages.Found)[0].version)
    waves, arriving = [], [0]
    while arriving:
        orders = [order for replica in arriving for order in roster.handle(Heard(replica, 0, has_state))]
        waves.append(told(orders, messages.Heal))
        arriving = list(waves[-1])
    digest = messages.digest_of(f"id{replica}" for replica in range(replicas))
    assert len(told(roster.handle(Heard(0, 0, messages.Proposed(digest))), messages.Train)) == replicas
    return roster, has_state.version, waves[:-1]


def test_a_new_state_spreads_as_a_tree():
    _, _, waves = training(16)
    assert [len({heal.donor for heal in wave.values()}) for wave in waves] == [1, 2, 4, 8]


def test_survivors_get_their_next_quorum_without_the_lighthouse():
    roster, version, _ = training(3)
    roster.handle(AttemptOver(1))
    roster.handle(Heard(0, 0, messages.Ask(version)))
    assert told(roster.handle(Heard(2, 0, messages.Ask(version))), messages.Train).keys() == {0, 2}


@pytest.mark.parametrize("report", [messages.Ask, messages.Holds])
def test_a_step_whose_commit_was_never_heard_is_known_to_be_lost_with_its_last_holder(report):
    roster, version, _ = training(2)
    roster.handle(AttemptOver(1))
    roster.handle(Heard(0, 0, report(Version(version.quorum + 1, 1), 4)))
    roster.handle(AttemptOver(0))
    roster.handle(AttemptStarted(0))
    roster.handle(Heard(0, 0, messages.Join("again")))
    assert told(roster.handle(Heard(0, 0, messages.Ask(None))), messages.Found)[0].committed_step == 4


@pytest.mark.parametrize("ending", ["finished", "stopped"])
def test_a_job_may_end_before_a_step_that_only_a_dead_replica_had_committed(ending):
    roster, version, _ = training(2, Checkpoints("saves", every=10))
    roster.handle(Heard(1, 0, messages.Committed(Version(version.quorum + 1, 1), 3, 1)))
    roster.handle(AttemptOver(1))
    has_ended = messages.Ask(Version(version.quorum + 2, 1), 2, ending)
    assert told(roster.handle(Heard(0, 0, has_ended)), messages.SaveLast)
    roster.handle(Heard(0, 0, messages.Saved(2, "saves", 0, is_rescue=False)))
    assert told(roster.handle(Heard(0, 0, has_ended)), messages.Release)
    assert (roster.step, roster.unfinished()) == (2, None)

    successor = ResumableRoster(2, 1, has_rounds=False, has_epilogue=False, can_rescue=True)
    successor.handle(TookOver(1, {}, roster.milestones, step=3))
    assert (successor.step, successor.unfinished()) == (2, None)


def test_work_that_has_killed_one_replica_goes_to_the_next_who_saves_first_if_it_is_the_last_holder():
    roster, version, _ = training(2)
    once = messages.Attend(messages.MeetingName(1, "once", 0), version, parts=1)
    assert told(roster.handle(Heard(0, 0, once)), messages.DoPart) == {0: messages.DoPart(0, False)}
    assert roster.handle(Heard(1, 0, once)) == []
    assert told(roster.handle(AttemptOver(0)), messages.DoPart) == {1: messages.DoPart(0, True)}
    done = messages.Adjourned((b"done",))
    assert told(roster.handle(Heard(1, 0, messages.PartDone(b"done"))), messages.Adjourned) == {1: done}
    roster.handle(AttemptStarted(0))
    assert told(roster.handle(Heard(0, 0, once)), messages.Adjourned) == {0: done}


def test_a_replica_that_has_raised_in_some_work_does_not_count_as_a_holder_when_the_next_one_tries():
    roster, version, _ = training(2)
    once = messages.Attend(messages.MeetingName(1, "once", 0), version, parts=1)
    roster.handle(Heard(0, 0, once))
    roster.handle(Heard(1, 0, once))
    orders = roster.handle(Heard(0, 0, messages.PartDone(None)))
    assert told(orders, messages.DoPart) == {1: messages.DoPart(0, True)}


def test_a_loop_that_awaits_its_replicas_gets_no_quorum_without_one_unless_that_has_gone_for_good():
    roster, version, _ = training(3)
    roster.handle(AttemptOver(2))
    roster.handle(Heard(0, 0, messages.Ask(version, awaits=3)))
    assert told(roster.handle(Heard(1, 0, messages.Ask(version))), messages.Train) == {}
    assert told(roster.handle(Resized(2)), messages.Train).keys() == {0, 1}


def test_a_mean_waits_for_a_replica_in_the_sync_before_it_but_not_for_one_in_the_sync_after():
    roster, version, _ = training(2)
    later = Version(version.quorum + 1, 1)
    mean = messages.Attend(messages.MeetingName(1, "mean", 0), later, value=b"1")
    assert roster.handle(Heard(0, 0, mean)) + roster.handle(Heard(1, 0, messages.AtSync(version))) == []
    assert told(roster.handle(Heard(1, 0, messages.AtSync(later))), messages.Adjourned)[0].results == (b"1",)


def test_a_commit_costs_no_pass_over_the_job_while_others_wait_for_a_quorum(monkeypatch):
    roster, version, _ = training(4)
    roster.handle(AttemptOver(3))
    roster.handle(Heard(0, 0, messages.Ask(version)))
    passes = []
    monkeypatch.setattr(roster, "_advance", lambda: passes.append(1))
    roster.handle(Heard(1, 0, messages.Committed(version, 1, 1)))
    assert passes == []


def taken_over(transcripts):
    """A script's roster that is rebuilt from these, and all that it tells, as (replica, rank, message)."""
    roster = ScriptRoster(2, 1, ranks=2)
    for replica in transcripts:
        roster.handle(AttemptStarted(replica))
    orders = [each for each in roster.handle(TookOver(1, transcripts)) if isinstance(each, TellRanks)]
    return roster, [(replica, each.rank, each.message) for each in orders for replica in each.replicas]


def script_rank(replica, *later):
    return [messages.Joining(f"id{replica}", 1), messages.Admitted(), *later]


PROPOSAL = messages.Ratify(7, messages.digest_of(["id0", "id1"]), 0)
VERDICT = messages.Verdict(3, (0, 1))


def test_a_new_controller_tells_a_script_that_trains_nothing():
    training = [PROPOSAL, VERDICT, StepCommitted(9, 9)]
    roster, told = taken_over({replica: [script_rank(replica, *training)] * 2 for replica in (0, 1)})
    assert (told, roster.members, roster.step) == ([], {0, 1}, 9)


def test_a_rank_that_missed_a_verdict_gets_the_same_one_from_a_new_controller():
    ranks = {replica: [script_rank(replica, PROPOSAL, VERDICT)] * 2 for replica in (0, 1)}
    ranks[1] = [ranks[1][0], script_rank(1, PROPOSAL)]
    assert taken_over(ranks)[1] == [(1, 1, VERDICT)]


def test_a_new_controller_dissolves_a_scripts_quorum_that_has_lost_a_member_and_reuses_no_number():
    roster, told = taken_over({0: [script_rank(0, PROPOSAL, VERDICT)] * 2})
    assert told == [(0, None, messages.Dissolve(3))]
    assert verdict(propose(roster, [0], number=8)).quorum > 1000


def test_a_new_controller_admits_the_ranks_that_the_last_had_not_told():
    ranks = {0: [script_rank(0), script_rank(0)[:1]], 1: [script_rank(1)[:1]] * 2}
    assert taken_over(ranks)[1] == [(0, 1, messages.Admitted()), (1, None, messages.Admitted())]
