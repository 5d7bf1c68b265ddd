"""When samples are blamed for deaths, and when they are not."""

from otptorch.journal import causes
from otptorch.training.protocol.messages import Computing
from otptorch.training.protocol.suspects import Blame, SuspectList

KILLED = causes.Signalled("SIGKILL")


def blames(deaths, *, replicas=3, suspects=None, **work):
    """Each death is a replica, the position of its samples, and the cause."""
    suspects = suspects or SuspectList(skips=False)
    work = {"step": 5, **work}
    return [suspects.died(who, Computing((-1, at), **work), cause, replicas) for who, at, cause in deaths]


def test_the_third_death_on_the_same_samples_condemns_them():
    assert blames([(n, 8, KILLED) for n in range(3)]) == [Blame.NONE, Blame.AGAIN, Blame.CONDEMNED]
    assert blames([(0, 8, KILLED)] * 3, replicas=1)[-1] is Blame.CONDEMNED


def test_deaths_on_other_samples_or_in_other_ways_condemn_nothing():
    assert set(blames([(n % 3, 8 * n, KILLED) for n in range(500)])) == {Blame.NONE}
    ways = [KILLED, causes.Exited(1), causes.Signalled("SIGSEGV"), KILLED]
    assert set(blames([(n % 3, 8, way) for n, way in enumerate(ways)])) == {Blame.NONE}
    assert set(blames([(n % 3, 8, causes.LostHost("")) for n in range(5)])) == {Blame.NONE}


def test_samples_that_someone_has_got_through_start_afresh():
    suspects = SuspectList(skips=False)
    for _ in range(3):
        assert blames([(0, 8, KILLED), (1, 8, KILLED)], suspects=suspects)[-1] is Blame.AGAIN
        assert suspects.clear((-1, 8)) and not suspects.notice.names


def test_code_that_has_never_worked_and_a_host_that_always_fails_are_not_the_samples_fault():
    assert set(blames([(n % 3, 0, KILLED) for n in range(9)], step=1)) == {Blame.NONE}
    assert set(blames([(1, 8, KILLED)] * 9)) == {Blame.NONE}
    assert blames([(1, 8, KILLED)] * 3, has_computed_others=True)[-1] is Blame.CONDEMNED


def test_a_batch_that_kills_even_as_it_is_skipped_is_told_apart():
    suspects = SuspectList(skips=True)
    blames([(n, 8, KILLED) for n in range(3)], suspects=suspects)
    assert suspects.notice.condemned == {(-1, 8)}
    assert blames([(0, 8, KILLED)], suspects=suspects, is_skipping=True) == [Blame.UNSKIPPABLE]


def test_skipping_ends_when_nothing_else_is_trained_either():
    def condemn(at):
        return blames([(n, at, KILLED) for n in range(3)], suspects=suspects)[-1]

    suspects = SuspectList(skips=True)
    assert {condemn(at) for at in range(8)} == {Blame.CONDEMNED}
    suspects.trained()
    assert [condemn(at) for at in range(8, 17)] == [Blame.CONDEMNED] * 8 + [Blame.ENDLESS]
