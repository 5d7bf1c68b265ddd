import random

import pytest

from otptorch.controller.control import CONTROLLER_FAULTS
from otptorch.training.control.faults import KINDS
from tests.soak import episode
from tests.support import needs_namespaces


def test_every_kind_of_fault_is_in_the_soak():
    assert sorted(episode.KINDS) == sorted(KINDS)
    assert sorted(episode.CONTROLLER_KINDS) == sorted(CONTROLLER_FAULTS)


@pytest.mark.long
@pytest.mark.parametrize("seed", [4, pytest.param(5, marks=pytest.mark.thorough)])
def test_a_short_soak(otptorch, seed):
    needs_namespaces()
    episode.Episode(otptorch, random.Random(seed), hang=4, is_detached=seed % 2 == 0).play(15)


@pytest.mark.thorough
def test_a_soak_that_shrinks_to_one_replica_ends_bit_equal(otptorch):
    needs_namespaces()
    soak = episode.Episode(otptorch, random.Random(4), hang=4, is_detached=True)
    assert soak.sync == episode.EXACT and soak.ranks == 2
    soak.settle()
    soak.strike()  # The first fault of a detached run is a takeover.
    soak.strike_alone()
    soak.play(8)
