from otptorch.tree.budget import Budget


def test_the_failure_after_the_allowed_ones_is_one_too_many():
    budget = Budget(allowed=2)
    assert [budget.spend() for _ in range(4)] == [True, True, False, False]
    assert not Budget(allowed=0).spend()


def test_a_success_refills_it():
    budget = Budget(allowed=1)
    assert budget.spend()
    budget.refill()
    assert [budget.spend(), budget.spend()] == [True, False]


def test_only_failures_within_the_window_count():
    budget = Budget(allowed=1, within=10)
    assert [budget.spend(now) for now in (0, 11, 21, 32)] == [True, True, False, True]
