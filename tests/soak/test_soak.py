import random

import pytest

from otptorch.training.control.faults import KINDS
from tests.soak import episode
from tests.support import needs_namespaces


def test_every_kind_of_fault_is_in_the_soak():
    assert sorted(episode.KINDS) == sorted(KINDS)


@pytest.mark.long
@pytest.mark.parametrize("seed", [4, pytest.param(5, marks=pytest.mark.thorough)])
def test_a_short_soak(otptorch, seed):
    needs_namespaces()
    episode.Episode(otptorch, random.Random(seed), hang=4).play(15)


@pytest.mark.thorough
def test_a_soak_that_shrinks_to_one_replica_ends_bit_equal(otptorch):
    needs_namespaces()
    soak = episode.Episode(otptorch, random.Random(4), hang=4)
    assert soak.sync == episode.EXACT and soak.ranks == 2
    soak.settle()
    soak.strike_alone()
    soak.play(8)
