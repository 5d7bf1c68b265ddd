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
